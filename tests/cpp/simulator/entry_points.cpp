// Runs the CUDA kernels' source on the CPU, one GPU thread at a time.
#include <cstring>
#include <map>
#include <type_traits>

#include "ops/cpu/denormals.h"
#include "ops/cuda/core_kernels.h"
#include "ops/cuda/low_rank_kernels.h"
#include "ops/cuda/quantizer_kernels.h"
#include "tests/cpp/simulator/kernel_costs.h"
#include "tests/cpp/simulator/memory.h"
#include "tests/cpp/simulator/simulator.h"

namespace shardline::ops::cuda {
namespace {

// Only a kernel that the engine passes pinned memory may access it.
template <bool kAllowsPinnedMemory>
struct BasicCheckedMemory {
  template <class T>
  static void* translate_address(const T* address, bool is_write) {
    if (reinterpret_cast<std::uintptr_t>(address) % alignof(T) != 0 ||
        !(kAllowsPinnedMemory || simulator::MemoryTracker::is_device_address(address))) {
      simulator::report_violation("a kernel uses an address that is misaligned or on the host");
    }
    return simulator::access_memory(address, sizeof(T), is_write);
  }

  template <class T>
  static T read(const T* source) {
    T value;
    std::memcpy(&value, translate_address(source, false), sizeof(T));
    return value;
  }

  template <class T>
  static void write(T* destination, const T& value) {
    std::memcpy(translate_address(destination, true), &value, sizeof(T));
  }
};

using CheckedMemory = BasicCheckedMemory<false>;

template <class Kernel>
void run_kernel(const Kernel& kernel, unsigned block_count) {
  using Memory = BasicCheckedMemory<std::is_same_v<Kernel, ConditionalCopyKernel>>;
  const cpu::FlushDenormalsGuard flush_denormals;  // Matches nvcc's --ftz=true.
  for (unsigned block = 0; block < block_count; ++block) {
    typename Kernel::SharedStorage shared;
    std::memset(static_cast<void*>(&shared), 0xff, sizeof shared);
    for (int phase = 0; phase < Kernel::kPhaseCount; ++phase) {
      for (int thread = 0; thread < kThreadsPerBlock; ++thread) {
        kernel.template run<Memory>({block, thread, phase}, shared);
      }
    }
  }
}

std::uint64_t get_checksum_of_zeros(Elements size) {
  thread_local std::map<Elements, std::uint64_t> cache;
  const auto [entry, inserted] = cache.try_emplace(size, 0);
  if (!inserted) return entry->second;
  for (Elements index = 0; index < ceil_div(size, sizeof(std::uint64_t)); ++index) {
    entry->second += hash_word(0, index);
  }
  return entry->second;
}

// Writes what `kernel` would for an input of zeros, without reading the input.
void write_checksums_of_zeros(const ChecksumKernel& kernel) {
  for (const ChecksumJob& job : std::span(kernel.jobs, kernel.job_count)) {
    const Elements size = std::ssize(job.bytes);
    const Elements chunk_size = job.chunk_size.value();
    for (Elements offset = 0; offset < size; offset += chunk_size) {
      CheckedMemory::write(job.sums + offset / chunk_size,
                           get_checksum_of_zeros(std::min(chunk_size, size - offset)));
    }
  }
}

template <class Kernel>
simulator::Work create_kernel_work(const void* argument, unsigned block_count) {
  const Kernel& kernel = *static_cast<const Kernel*>(argument);
  simulator::Work work = {"a kernel", [kernel, block_count] { run_kernel(kernel, block_count); }};
  if constexpr (requires { simulator::count_memory_bytes(kernel); }) {
    work.cost = {simulator::Resource::kDeviceMemory,
                 static_cast<double>(simulator::count_memory_bytes(kernel).value())};
  }
  // Only these kernels write nonzero output when all tensors are zeros.
  if constexpr (std::is_same_v<Kernel, ClipCoefficientKernel> ||
                std::is_same_v<Kernel, RecordChecksumKernel> ||
                std::is_same_v<Kernel, CompareReplicasKernel>) {
    work.run_timed = work.run;
  }
  if constexpr (std::is_same_v<Kernel, ChecksumKernel>) {
    work.run_timed = [kernel] { write_checksums_of_zeros(kernel); };
  }
  if constexpr (std::is_same_v<Kernel, ConditionalCopyKernel>) {
    work.run_timed = [condition = kernel.condition] {
      for (int index = 0; index < condition.flag_count; ++index) {
        if (CheckedMemory::read(condition.get_flag(index))) {
          simulator::report_violation("timed mode has no cost for a conditional copy that runs");
        }
      }
    };
  }
  if constexpr (std::is_same_v<Kernel, CopyKernel>) {
    for (const CopyJob& job : std::span(kernel.jobs, kernel.job_count)) {
      if (job.source != nullptr) work.device_to_device_bytes += std::ssize(job.destination);
    }
  }
  return work;
}

}  // namespace

template <class Kernel>
const void* get_entry_point() {
  static constexpr simulator::KernelEntryPoint kEntryPoint = create_kernel_work<Kernel>;
  return &kEntryPoint;
}

SHARDLINE_INSTANTIATE_ENTRY_POINTS;
SHARDLINE_INSTANTIATE_LOW_RANK_ENTRY_POINTS;
SHARDLINE_INSTANTIATE_QUANTIZER_ENTRY_POINTS;

}  // namespace shardline::ops::cuda
