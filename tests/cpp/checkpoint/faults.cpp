// The linker's --wrap option redirects the program's calls to these functions.
#include "tests/cpp/checkpoint/faults.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdio>

#include "base/bytes.h"

namespace shardline::tests {
namespace {

std::atomic<int> calls_until_fault = -1;
std::atomic<Fault> injected_fault;
std::atomic<const char*> faulted_function = "";
std::atomic<bool> supports_links = true;

bool trigger_fault(const char* name) {
  if (calls_until_fault < 0 || calls_until_fault-- != 0) return false;
  faulted_function = name;
  if (injected_fault == Fault::kKill) raise(SIGKILL);
  errno = injected_fault == Fault::kIoError ? EIO : ENOSPC;
  return true;
}

bool should_fail(const char* name) {
  return injected_fault != Fault::kShortTransfer && trigger_fault(name);
}

ssize_t run_faulty_transfer(const char* name, size_t size, const auto& transfer) {
  if (!trigger_fault(name)) return transfer(size);
  if (injected_fault != Fault::kShortTransfer) return -1;
  // Direct I/O transfers a multiple of the page size.
  const size_t page_size = kDiskAlignment.value();
  return transfer(size % page_size == 0 ? (size / page_size + 1) / 2 * page_size : (size + 1) / 2);
}

bool is_on_disk(int descriptor) {
  struct stat status {};
  return fstat(descriptor, &status) == 0 && (S_ISREG(status.st_mode) || S_ISDIR(status.st_mode));
}

}  // namespace

ScopedFaultInjector::ScopedFaultInjector(int call_index, Fault fault) {
  faulted_function = "";
  injected_fault = fault;
  calls_until_fault = call_index;
}

std::string ScopedFaultInjector::disable() {
  calls_until_fault = -1;
  return faulted_function.load();
}

void set_links_supported(bool is_supported) {
  supports_links = is_supported;
}

#define SHARDLINE_WRAP(name)                       \
  decltype(name) real_##name asm("__real_" #name); \
  decltype(name) wrapped_##name asm("__wrap_" #name)

SHARDLINE_WRAP(open);
SHARDLINE_WRAP(close);
SHARDLINE_WRAP(pread);
SHARDLINE_WRAP(pwrite);
SHARDLINE_WRAP(fallocate);
SHARDLINE_WRAP(ftruncate);
SHARDLINE_WRAP(fsync);
SHARDLINE_WRAP(rename);
SHARDLINE_WRAP(unlink);
SHARDLINE_WRAP(mkdir);
SHARDLINE_WRAP(link);
SHARDLINE_WRAP(symlink);

int wrapped_open(const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const bool creates_file = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = creates_file ? va_arg(arguments, mode_t) : 0;
  va_end(arguments);
  return should_fail("open") ? -1 : real_open(path, flags, mode);
}

// As on Linux, the descriptor is closed even if the call fails.
int wrapped_close(int descriptor) {
  const bool is_counted = is_on_disk(descriptor);
  const int result = real_close(descriptor);
  return is_counted && should_fail("close") ? -1 : result;
}

ssize_t wrapped_pread(int descriptor, void* destination, size_t size, off_t offset) {
  return run_faulty_transfer("pread", size, [&](size_t byte_count) {
    return real_pread(descriptor, destination, byte_count, offset);
  });
}

ssize_t wrapped_pwrite(int descriptor, const void* source, size_t size, off_t offset) {
  return run_faulty_transfer("pwrite", size, [&](size_t byte_count) {
    return real_pwrite(descriptor, source, byte_count, offset);
  });
}

int wrapped_fallocate(int descriptor, int mode, off_t offset, off_t size) {
  return should_fail("fallocate") ? -1 : real_fallocate(descriptor, mode, offset, size);
}

int wrapped_ftruncate(int descriptor, off_t size) noexcept {
  return should_fail("ftruncate") ? -1 : real_ftruncate(descriptor, size);
}

int wrapped_fsync(int descriptor) {
  return should_fail("fsync") ? -1 : real_fsync(descriptor);
}

int wrapped_rename(const char* source, const char* destination) noexcept {
  return should_fail("rename") ? -1 : real_rename(source, destination);
}

int wrapped_unlink(const char* path) noexcept {
  return should_fail("unlink") ? -1 : real_unlink(path);
}

int wrapped_mkdir(const char* path, mode_t mode) noexcept {
  return should_fail("mkdir") ? -1 : real_mkdir(path, mode);
}

int wrapped_link(const char* source, const char* destination) noexcept {
  if (!supports_links) errno = EPERM;
  return !supports_links || should_fail("link") ? -1 : real_link(source, destination);
}

int wrapped_symlink(const char* target, const char* path) noexcept {
  if (!supports_links) errno = EPERM;
  return !supports_links || should_fail("symlink") ? -1 : real_symlink(target, path);
}

}  // namespace shardline::tests
