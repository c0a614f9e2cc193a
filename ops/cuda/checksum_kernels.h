#pragma once

#include "ops/checksums-inl.h"
#include "ops/cuda/kernel_base.h"

// The kernels of ops/checksums.h.
namespace shardline::ops::cuda {

using PartialChecksums = Fragment<std::uint64_t, kThreadsPerBlock>;

SHARDLINE_HOST_DEVICE std::uint64_t sum_partials(const PartialChecksums& partials) {
  std::uint64_t sum = 0;
  for (const std::uint64_t partial : partials.values) sum += partial;
  return sum;
}

// One block per chunk.
struct ChecksumKernel : JobBatch<ChecksumJob> {
  static constexpr int kPhaseCount = 2;
  using SharedStorage = PartialChecksums;

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& partials) const {
    const ChecksumJob& job = find_job(index.block);
    if (index.phase == 1) {
      if (index.thread == 0) Memory::write(job.sums + index.block, sum_partials(partials));
      return;
    }
    const Elements chunk_size = job.chunk_size.value();
    const Elements begin = index.block * chunk_size;
    const Elements byte_count = Min(static_cast<Elements>(job.bytes.size()) - begin, chunk_size);
    std::uint64_t sum = 0;
    for (Elements offset = index.thread * Elements{16}; offset < byte_count;
         offset += kThreadsPerBlock * 16) {
      const auto words =
          std::bit_cast<Fragment<std::uint64_t, 2>>(load_fragment<Memory, std::byte, 16>(
              job.bytes.data() + begin + offset, byte_count - offset));
      sum += hash_word(words.values[0], offset / 8);
      if (offset + 8 < byte_count) sum += hash_word(words.values[1], offset / 8 + 1);
    }
    partials.values[index.thread] = sum;
  }
};

// One block per job.
struct RecordChecksumKernel : JobBatch<RecordChecksumJob> {
  static constexpr int kPhaseCount = 2;
  using SharedStorage = PartialChecksums;

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& partials) const {
    const RecordChecksumJob& job = jobs[index.block];
    if (index.phase == 1) {
      if (index.thread == 0) record_checksum<Memory>(job, sum_partials(partials));
      return;
    }
    std::uint64_t sum = 0;
    for (std::int64_t i = index.thread; i < job.sum_count; i += kThreadsPerBlock) {
      sum += hash_word(Memory::read(job.sums + i), i);
    }
    partials.values[index.thread] = sum;
  }
};

// Launched with one block.
struct CompareReplicasKernel {
  static constexpr int kPhaseCount = 3;
  // The first mismatch that each thread found.
  using SharedStorage = Fragment<int, kThreadsPerBlock>;

  CompareReplicasJob job;

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& mismatches) const {
    int first_mismatch = job.end;
    if (index.phase == 0) {
      for (int p = job.begin + index.thread; p < job.end; p += kThreadsPerBlock) {
        if (compare_summaries<Memory>(job, p)) first_mismatch = Min(first_mismatch, p);
      }
      mismatches.values[index.thread] = first_mismatch;
    } else if (index.phase == 2) {
      for (int p = job.begin + index.thread; p < job.end; p += kThreadsPerBlock) {
        prepare_update<Memory>(job, p);
      }
    } else if (index.thread == 0) {
      for (const int parameter : mismatches.values) first_mismatch = Min(first_mismatch, parameter);
      report_mismatch<Memory>(job, first_mismatch);
    }
  }
};

}  // namespace shardline::ops::cuda
