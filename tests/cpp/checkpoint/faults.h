#pragma once

#include <cstdint>
#include <string>

namespace shardline::tests {

enum class Fault : std::uint8_t {
  kIoError,        // EIO
  kNoSpace,        // ENOSPC
  kShortTransfer,  // A read or a write transfers half of its bytes. Other calls are not counted.
  kKill,           // The process receives SIGKILL before the call.
};

// During its lifetime, counts the process's calls of open, close, pread, pwrite, fallocate,
// ftruncate, fsync, rename, unlink, mkdir, link and symlink on files and directories, and injects
// `fault` into the call at `call_index`.
class ScopedFaultInjector {
 public:
  ScopedFaultInjector(int call_index, Fault fault);
  ScopedFaultInjector(const ScopedFaultInjector&) = delete;
  ScopedFaultInjector& operator=(const ScopedFaultInjector&) = delete;
  ~ScopedFaultInjector() { disable(); }

  // Returns the name of the function that received the fault, or an empty string if there were too
  // few calls.
  std::string disable();
};

// If `is_supported` is false, link and symlink fail with EPERM, as on a file system without links.
void set_links_supported(bool is_supported);

}  // namespace shardline::tests
