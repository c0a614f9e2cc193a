#include "engine/swap/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

namespace shardline::swap {

bool File::preallocate() const {
  const std::int64_t size = std::max(size_, kDiskAlignment).value();
  int result = 0;
  do {
    result = fallocate(descriptor_, 0, 0, size);
  } while (result != 0 && errno == EINTR);
  // If the file system does not support fallocate(), a full disk causes a write to fail later.
  return result == 0 || (errno == EOPNOTSUPP && ftruncate(descriptor_, size) == 0);
}

// Few file systems report their required alignment, so this tests a read at kDiskAlignment.
void File::try_enable_direct_io() {
  const int flags = fcntl(descriptor_, F_GETFL);
  if (fcntl(descriptor_, F_SETFL, flags | O_DIRECT) != 0) return;
  alignas(kDiskAlignment.value()) char page[kDiskAlignment.value()];
  uses_direct_io_ = pread(descriptor_, page, sizeof page, 0) >= 0;
  if (!uses_direct_io_) fcntl(descriptor_, F_SETFL, flags);
}

bool File::close() {
  return descriptor_ < 0 || ::close(std::exchange(descriptor_, -1)) == 0;
}

}  // namespace shardline::swap
