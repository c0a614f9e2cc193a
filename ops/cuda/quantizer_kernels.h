#pragma once

#include "ops/compression_jobs.h"
#include "ops/cuda/core_kernels.h"

// The kernels of 8-bit compression, in the form that kernel_base.h describes. get_block_count()
// returns the number of blocks for a job.
namespace shardline::ops::cuda {

// One warp per channel. Magnitudes are compared as integers, which preserves their order and makes
// NaN the largest.
struct AbsmaxKernel : JobBatch<AbsmaxJob> {
  static constexpr int kPhaseCount = 2;
  static constexpr int kWarpSize = 32;
  using SharedStorage = Fragment<Ints, kThreadsPerBlock>;

  static Elements get_block_count(const AbsmaxJob& job) {
    return ceil_div(job.channels.count_channels(job.values.numel), kThreadsPerBlock / kWarpSize);
  }

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& partials) const {
    const AbsmaxJob& job = find_job(index.block);
    const int lane = index.thread % kWarpSize;
    const Elements channel = (Elements{index.block} * kThreadsPerBlock + index.thread) / kWarpSize;
    const Elements begin = job.channels.get_channel_begin(channel);
    const Elements end =
        std::min(job.channels.get_channel_begin(channel + 1), Elements{job.values.numel});
    if (begin >= end) return;

    Ints absmax = 0;
    if (index.phase == 1) {
      if (lane > 0) return;
      for (int i = 0; i < kWarpSize; ++i) absmax = Max(absmax, partials.values[index.thread + i]);
      return Memory::write(job.absmax + channel, as_floats(absmax));
    }
    for (Elements offset = begin + lane * kItemsPerThread; offset < end;
         offset += kWarpSize * kItemsPerThread) {
      const Fragment<float> fragment =
          load_floats<Memory>(job.values.dtype, job.values.data, offset, end - offset);
      for (const float value : fragment.values) absmax = Max(absmax, as_ints(value) & 0x7fffffff);
    }
    partials.values[index.thread] = absmax;
  }
};

inline constexpr int kCodesPerThread = sizeof(Packet);

// Calls body(i, scale) for each of a thread's elements, which begin at `offset` in `channel`. Only
// the first `numel` are valid. `get_scale` converts their channel's absmax to `scale`.
template <class Memory, class GetScale, class Body>
SHARDLINE_HOST_DEVICE void for_each_code(ChannelLayout channels, Elements channel,
                                         const float* absmax, Elements offset, Elements numel,
                                         GetScale get_scale, Body body) {
  float scale = get_scale(Memory::read(absmax + channel));
  Elements next_channel_begin = channels.get_channel_begin(channel + 1) - offset;
#if defined(__CUDA_ARCH__)
#pragma unroll
#endif
  for (int i = 0; i < kCodesPerThread; ++i) {
    if (i == next_channel_begin && i < numel) {
      scale = get_scale(Memory::read(absmax + ++channel));
      next_channel_begin += channels.channel_numel;
    }
    body(i, scale);
  }
}

struct QuantizeKernel : JobBatch<QuantizeJob> {
  static constexpr int kPhaseCount = 1;
  using SharedStorage = EmptySharedStorage;

  static Elements get_block_count(const QuantizeJob& job) {
    return ceil_div(job.values.numel, kThreadsPerBlock * kCodesPerThread);
  }

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& /*shared*/) const {
    const QuantizeJob& job = find_job(index.block);
    const Elements offset =
        (Elements{index.block} * kThreadsPerBlock + index.thread) * kCodesPerThread;
    const Elements numel = job.values.numel - offset;
    if (numel <= 0) return;

    Fragment<Fragment<float>, kCodesPerThread / kItemsPerThread> values;
    for (int i = 0; i < kCodesPerThread; i += kItemsPerThread) {
      values.values[i / kItemsPerThread] =
          load_floats<Memory>(job.values.dtype, job.values.data, offset + i, numel - i);
    }
    Fragment<std::int8_t, kCodesPerThread> codes;
    for_each_code<Memory>(
        job.channels, job.channels.get_channel_index(offset), job.absmax, offset, numel,
        [](float absmax) { return get_inverse_quantization_scale(absmax); },
        [&](int i, float scale) {
          const float rounded =
              values.values[i / kItemsPerThread].values[i % kItemsPerThread] * scale +
              kRoundingBias;
          codes.values[i] = static_cast<std::int8_t>(as_ints(rounded));
        });
    store_fragment<Memory>(codes, job.codes + offset, numel);
  }
};

struct DequantizeKernel : JobBatch<DequantizeJob> {
  static constexpr int kPhaseCount = 1;
  using SharedStorage = EmptySharedStorage;

  static Elements get_block_count(const DequantizeJob& job) {
    return ceil_div(job.numel, kThreadsPerBlock * kCodesPerThread);
  }

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& /*shared*/) const {
    const DequantizeJob& job = find_job(index.block);
    const Elements offset =
        (Elements{index.block} * kThreadsPerBlock + index.thread) * kCodesPerThread;
    const Elements numel = job.numel - offset;
    if (numel <= 0) return;

    const Elements channel = job.channels.get_channel_index(offset);
    Fragment<float, kCodesPerThread> sums = {};
    for (int input_index = 0; input_index < job.input_count; ++input_index) {
      const auto codes = load_fragment<Memory, std::int8_t, kCodesPerThread>(
          job.get_codes(input_index) + offset, numel);
      for_each_code<Memory>(
          job.channels, channel, job.get_absmax(input_index), offset, numel,
          [](float absmax) { return get_quantization_scale(absmax); },
          [&](int i, float scale) {
            const float value = static_cast<float>(codes.values[i]) * scale;
            sums.values[i] = input_index == 0 ? value : sums.values[i] + value;
          });
    }
    if (job.input_count > 1) {
      for (float& sum : sums.values) sum /= static_cast<float>(job.input_count);
    }
    store_fragment<Memory>(sums, job.mean + offset, numel);
  }
};

#define SHARDLINE_INSTANTIATE_QUANTIZER_ENTRY_POINTS      \
  template const void* get_entry_point<AbsmaxKernel>();   \
  template const void* get_entry_point<QuantizeKernel>(); \
  template const void* get_entry_point<DequantizeKernel>()

}  // namespace shardline::ops::cuda
