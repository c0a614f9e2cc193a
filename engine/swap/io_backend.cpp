#include "engine/swap/io_backend.h"

#include "base/error.h"

namespace shardline::swap {

std::unique_ptr<IoBackend> create_backend(IoBackendKind kind) {
  using enum IoBackendKind;
  if (kind == kIoUring) return create_uring_backend();
  if (kind == kLibaio) return create_aio_backend();
  if (kind == kAuto) {
    for (const auto factory : {create_uring_backend, create_aio_backend}) {
      try {
        return factory();
      } catch (const IoError&) {
        continue;  // Containers commonly block these system calls.
      }
    }
  }
  return create_thread_backend();
}

}  // namespace shardline::swap
