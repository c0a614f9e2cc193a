#include "engine/swap/swap_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>

#include "base/error.h"

namespace shardline::swap {
namespace {

[[noreturn]] void throw_swap_file_error(const std::filesystem::path& directory, Bytes size) {
  const std::string reason = format_errno(errno);
  throw IoError(
      "Cannot create a swap file of {} in '{}': {}. This path, like each entry of "
      "offload.paths, must be a writable directory with that much free space for every rank that "
      "uses it.",
      to_string(size), directory.string(), reason);
}

int open_temporary_file(const std::filesystem::path& directory, Bytes size) {
  int descriptor = open(directory.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor < 0 && (errno == EOPNOTSUPP || errno == EISDIR)) {
    std::string name = (directory / "shardline-XXXXXX").string();
    descriptor = mkostemp(name.data(), O_CLOEXEC);
    if (descriptor >= 0) unlink(name.c_str());
  }
  if (descriptor < 0) throw_swap_file_error(directory, size);
  return descriptor;
}

}  // namespace

SwapFile::SwapFile(const std::filesystem::path& directory, Bytes size)
    : File(open_temporary_file(directory, size), size,
           fmt::format("the swap file in '{}'", directory.string())) {
  if (!preallocate()) throw_swap_file_error(directory, size);
  try_enable_direct_io();
}

}  // namespace shardline::swap
