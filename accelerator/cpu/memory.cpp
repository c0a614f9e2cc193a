#include "accelerator/cpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>

#include "base/error.h"

namespace shardline::accelerator::cpu {
namespace {

constexpr Bytes kHugePageSize = kMiB * 2;

}  // namespace

Buffer map_memory(Bytes size, Bytes alignment) {
  if (alignment <= Bytes() || !std::has_single_bit(static_cast<std::uint64_t>(alignment.value()))) {
    throw UsageError("alignment must be a power of two, but is {}.", alignment.value());
  }
  if (size == Bytes()) return {};
  if (size >= kHugePageSize) alignment = std::max(alignment, kHugePageSize);

  // The padding before and after the aligned range is never accessed, so it uses no RAM.
  auto mapped_size = static_cast<std::size_t>((size + alignment).value());
  void* base =
      mmap(nullptr, mapped_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) {
    throw OutOfMemoryError(
        "Cannot allocate {} of RAM: {}. Use more ranks, or set offload.optimizer to nvme.",
        to_string(size), format_errno(errno));
  }
  auto unmap_memory = [base, mapped_size, owner_pid = getpid()](std::byte*) {
    // A forked child does not inherit a pinned range, and may have mapped other memory there.
    if (getpid() == owner_pid) munmap(base, mapped_size);
  };
  void* data = base;
  std::align(alignment.value(), size.value(), data, mapped_size);
  if (size >= kHugePageSize) madvise(data, size.value(), MADV_HUGEPAGE);  // Only a hint.
  return {static_cast<std::byte*>(data), size, unmap_memory};
}

Buffer map_pinned_memory(Bytes size, Bytes alignment) {
  Buffer buffer = map_memory(size, alignment);
  const ByteSpan bytes = buffer.get_bytes();
  if (bytes.empty()) return buffer;

  // Direct I/O on copy-on-write pages can corrupt both sides of a fork, and data loaders fork.
  if (madvise(bytes.data(), bytes.size(), MADV_DONTFORK) != 0) {
    throw Error("Cannot exclude I/O buffers from forked processes with MADV_DONTFORK: {}.",
                format_errno(errno));
  }
  // A failure is ignored, because RLIMIT_MEMLOCK is often small. Without the lock the kernel still
  // pins the pages for each transfer.
  mlock2(bytes.data(), bytes.size(), MLOCK_ONFAULT);
  return buffer;
}

void prefault_pages(ByteSpan bytes) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE of Linux 5.14. Only a hint.
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(bytes.data()) % getpagesize();
  if (!bytes.empty()) madvise(bytes.data() - offset, bytes.size() + offset, kPopulateWrite);
}

}  // namespace shardline::accelerator::cpu
