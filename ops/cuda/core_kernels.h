#pragma once

#include "ops/cuda/adam.h"
#include "ops/cuda/checksum_kernels.h"

// The kernels of ops::Kernels.
namespace shardline::ops::cuda {

struct AccumulateKernel : JobBatch<AccumulateJob> {
  static constexpr int kPhaseCount = 3;
  static constexpr Elements kItemsPerBlock = kThreadsPerBlock * kItemsPerThread;
  // Blocks of kBlockNumel elements per thread block.
  static constexpr int kElementBlockCount = kItemsPerBlock / kBlockNumel;
  static_assert(kElementBlockCount * kPartialSquareSumCount == kThreadsPerBlock);

  struct SharedStorage {
    Fragment<float> results[kThreadsPerBlock];
    // The odd row length avoids bank conflicts.
    double partials[kElementBlockCount][kPartialSquareSumCount + 1];
  };

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& shared) const {
    const AccumulateJob& job = find_job(index.block);
    const int thread = index.thread;
    if (index.phase == 0) {
      shared.results[thread] =
          accumulate_fragment<Memory>(job, index.block * kItemsPerBlock + thread * kItemsPerThread);
    } else if (job.block_square_sums == nullptr) {
      return;
    } else if (index.phase == 1) {
      const int first =
          thread / kPartialSquareSumCount * kBlockNumel + thread % kPartialSquareSumCount;
      double sum = 0;
      for (int i = first; i < first + kBlockNumel; i += kPartialSquareSumCount) {
        const double value = shared.results[i / kItemsPerThread].values[i % kItemsPerThread];
        sum += value * value;
      }
      shared.partials[thread / kPartialSquareSumCount][thread % kPartialSquareSumCount] = sum;
    } else if (const Elements block = Elements{index.block} * kElementBlockCount + thread;
               thread < kElementBlockCount && block * kBlockNumel < job.result.numel) {
      Memory::write(job.block_square_sums + block,
                    reduce_pairwise<kPartialSquareSumCount>(shared.partials[thread]));
    }
  }

  template <class Memory>
  SHARDLINE_HOST_DEVICE static Fragment<float> accumulate_fragment(const AccumulateJob& job,
                                                                   Elements offset) {
    const Elements numel = job.result.numel - offset;
    Fragment<float> sum = {};
    if (numel <= 0) return sum;

    bool is_first_input = true;
    for (int input_index = 0; input_index < job.inputs.input_count; ++input_index) {
      if (job.inputs[input_index] == nullptr) continue;
      const Fragment<float> input =
          load_floats<Memory>(job.inputs.dtype, job.inputs[input_index], offset, numel);
      for (int i = 0; i < kItemsPerThread; ++i) {
        sum.values[i] = is_first_input ? input.values[i] : sum.values[i] + input.values[i];
      }
      is_first_input = false;
    }
    if (job.inputs.scale != 1) {
      for (float& value : sum.values) value *= job.inputs.scale;
    }
    if (job.previous.numel > 0) {
      const Fragment<float> previous =
          load_floats<Memory>(job.previous.dtype, job.previous.data, offset, numel);
      for (int i = 0; i < kItemsPerThread; ++i) {
        sum.values[i] += previous.values[i] * job.previous_scale;
      }
    }
    if (job.accumulator != nullptr) store_fragment<Memory>(sum, job.accumulator + offset, numel);
    if (job.divisor != 1) {
      for (float& value : sum.values) value /= job.divisor;
    }
    return store_floats<Memory>(sum, job.result.dtype, job.result.data, offset, numel);
  }
};

struct CopyKernel : JobBatch<CopyJob> {
  static constexpr int kPhaseCount = 1;
  static constexpr int kPacketsPerThread = 4;
  static constexpr Elements kItemsPerBlock = kThreadsPerBlock * kPacketsPerThread * sizeof(Packet);
  using SharedStorage = EmptySharedStorage;

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& /*shared*/) const {
    const CopyJob& job = find_job(index.block);
    const auto size = static_cast<Elements>(job.destination.size());
    for (int i = 0; i < kPacketsPerThread; ++i) {
      const Elements offset =
          index.block * kItemsPerBlock + (i * kThreadsPerBlock + index.thread) * Elements{16};
      if (offset + 16 <= size && is_packet_aligned(job.source) &&
          is_packet_aligned(job.destination.data())) {
        Memory::write(reinterpret_cast<Packet*>(job.destination.data() + offset),
                      job.source == nullptr
                          ? Packet{}
                          : Memory::read(reinterpret_cast<const Packet*>(job.source + offset)));
        continue;
      }
      for (Elements j = offset; j < offset + 16 && j < size; ++j) {
        Memory::write(job.destination.data() + j,
                      job.source == nullptr ? std::byte{} : Memory::read(job.source + j));
      }
    }
  }
};

// The grid is small for every size, because `condition` is almost always false.
struct ConditionalCopyKernel {
  static constexpr int kPhaseCount = 2;
  static constexpr int kMaxGridSize = 16;
  struct SharedStorage {
    bool is_enabled;
  };

  CopyCondition condition;
  const std::byte* source;
  std::byte* destination;
  Elements size;
  Elements packet_count;  // The bytes after these packets are copied one by one.
  int grid_size;

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& shared) const {
    if (index.phase == 0) {
      if (index.thread != 0) return;
      bool is_enabled = false;
      for (int i = 0; i < condition.flag_count; ++i)
        is_enabled |= Memory::read(condition.get_flag(i));
      shared.is_enabled = is_enabled;
      return;
    }
    if (!shared.is_enabled) return;
    const Elements first = Elements{index.block} * kThreadsPerBlock + index.thread;
    const Elements stride = Elements{grid_size} * kThreadsPerBlock;
    for (Elements i = first; i < packet_count; i += stride) {
      Memory::write(reinterpret_cast<Packet*>(destination) + i,
                    Memory::read(reinterpret_cast<const Packet*>(source) + i));
    }
    for (Elements i = packet_count * Elements{sizeof(Packet)} + first; i < size; i += stride) {
      Memory::write(destination + i, Memory::read(source + i));
    }
  }
};

// Launched with one block.
struct SumKernel {
  static_assert(kPartialSumCount == kThreadsPerBlock);
  static constexpr int kPhaseCount = 10;  // Partial sums, 8 reduction steps, and the store.
  using SharedStorage = Fragment<double, kThreadsPerBlock>;

  const double* values;
  Elements numel;
  double* total;

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& partials) const {
    const int thread = index.thread;
    const int half = kThreadsPerBlock >> index.phase;
    if (index.phase == 0) {
      double sum = 0;
      for (Elements i = thread; i < numel; i += kThreadsPerBlock) sum += Memory::read(values + i);
      partials.values[thread] = sum;
    } else if (thread < half) {
      partials.values[thread] += partials.values[thread + half];
    } else if (half == 0 && thread == 0) {
      Memory::write(total, partials.values[0]);
    }
  }
};

// Launched with one block, in which only thread 0 is active.
struct ClipCoefficientKernel {
  static constexpr int kPhaseCount = 1;
  using SharedStorage = EmptySharedStorage;

  const double* sum_of_squares;
  const GradScaleOptions* scale_options;
  GradNormResult* grad_norm_result;

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& /*shared*/) const {
    if (index.thread > 0) return;
    Memory::write(grad_norm_result, compute_clip_coefficient(Memory::read(sum_of_squares),
                                                             Memory::read(scale_options)));
  }
};

// Instantiates get_entry_point() for every kernel, in the file that defines it.
#define SHARDLINE_INSTANTIATE_ENTRY_POINTS                                       \
  template const void* get_entry_point<AdamKernel<DType::kFloat32>>();           \
  template const void* get_entry_point<AdamKernel<DType::kBFloat16>>();          \
  template const void* get_entry_point<AdamKernel<DType::kFloat16>>();           \
  template const void* get_entry_point<QuantizedAdamKernel<DType::kFloat32>>();  \
  template const void* get_entry_point<QuantizedAdamKernel<DType::kBFloat16>>(); \
  template const void* get_entry_point<QuantizedAdamKernel<DType::kFloat16>>();  \
  template const void* get_entry_point<AccumulateKernel>();                      \
  template const void* get_entry_point<CopyKernel>();                            \
  template const void* get_entry_point<SumKernel>();                             \
  template const void* get_entry_point<ChecksumKernel>();                        \
  template const void* get_entry_point<RecordChecksumKernel>();                  \
  template const void* get_entry_point<CompareReplicasKernel>();                 \
  template const void* get_entry_point<ConditionalCopyKernel>();                 \
  template const void* get_entry_point<ClipCoefficientKernel>()

}  // namespace shardline::ops::cuda
