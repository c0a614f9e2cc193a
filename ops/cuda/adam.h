#pragma once

#include "ops/cuda/kernel_base.h"

namespace shardline::ops::cuda {

// Updates one thread's weights and masters, which start at `offset`, and the moments `m` and `v`.
template <class Memory, DType kDType>
SHARDLINE_HOST_DEVICE void update_fragment(const AdamJob& job, const AdamScalars& scalars,
                                           float gradient_scale, Elements offset,
                                           Fragment<float>& m, Fragment<float>& v) {
  using MasterElement = std::conditional_t<kDType == DType::kBFloat16, std::int16_t, float>;
  MasterElement* const master = reinterpret_cast<MasterElement*>(job.master);
  const Elements numel = job.weight.numel - offset;
  Fragment<float> p = load_floats<Memory>(kDType, job.weight.data, offset, numel);
  const Fragment<float> g = load_floats<Memory>(kDType, job.gradient, offset, numel);
  Fragment<MasterElement> stored_master = {};
  if constexpr (kDType != DType::kFloat32) {
    if (!scalars.ignores_master) stored_master = load_fragment<Memory>(master + offset, numel);
  }

  for (int i = 0; i < kItemsPerThread; ++i) {
    if constexpr (kDType == DType::kBFloat16) {
      p.values[i] = reconstruct_bf16_master(p.values[i], stored_master.values[i]);
    }
    if constexpr (kDType == DType::kFloat16) {
      if (!scalars.ignores_master) {
        p.values[i] = reconstruct_fp16_master(p.values[i], stored_master.values[i]);
      }
    }
    apply_adam_update(scalars, gradient_scale, g.values[i], p.values[i], m.values[i], v.values[i]);
  }

  const Fragment<float> weight = store_floats<Memory>(p, kDType, job.weight.data, offset, numel);
  if constexpr (kDType == DType::kBFloat16) {
    for (int i = 0; i < kItemsPerThread; ++i) {
      stored_master.values[i] =
          MasterElement(compute_bf16_remainder(p.values[i], weight.values[i]));
    }
    store_fragment<Memory>(stored_master, master + offset, numel);
  }
  if constexpr (kDType == DType::kFloat16) store_fragment<Memory>(p, master + offset, numel);
}

// One kernel per dtype, so that each uses only the registers that its dtype needs.
template <DType kDType>
struct AdamKernel : JobBatch<AdamJob> {
  static constexpr int kPhaseCount = 1;
  static constexpr Elements kItemsPerBlock = kThreadsPerBlock * kItemsPerThread;
  using SharedStorage = EmptySharedStorage;

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& /*shared*/) const {
    const AdamJob& job = find_job(index.block);
    const Elements offset = index.block * kItemsPerBlock + index.thread * kItemsPerThread;
    const Elements numel = job.weight.numel - offset;
    if (numel <= 0) return;
    const AdamScalars scalars = Memory::read(job.scalars);
    const GradNormResult norm_result = Memory::read(job.grad_norm_result);
    if (norm_result.found_inf || !scalars.is_active) return;

    Fragment<float> m = {};
    Fragment<float> v = {};
    if (!scalars.is_first_step) {
      m = load_fragment<Memory>(job.exp_avg + offset, numel);
      v = load_fragment<Memory>(job.exp_avg_sq + offset, numel);
    }
    update_fragment<Memory, kDType>(job, scalars, norm_result.gradient_scale, offset, m, v);
    store_fragment<Memory>(m, job.exp_avg + offset, numel);
    store_fragment<Memory>(v, job.exp_avg_sq + offset, numel);
  }
};

// AdamKernel for 8-bit moments. The threads of a MomentBlock synchronize to compute its scale.
template <DType kDType>
struct QuantizedAdamKernel : JobBatch<AdamJob> {
  static constexpr int kPhaseCount = 2;
  static constexpr Elements kItemsPerBlock = kThreadsPerBlock * kItemsPerThread;
  static constexpr int kThreadsPerMomentBlock = kBlockNumel / kItemsPerThread;

  struct Levels {
    float values[kItemsPerThread][kThreadsPerBlock];
    float absmax[kThreadsPerBlock];
  };
  struct SharedStorage {
    Levels exp_avg;
    Levels exp_avg_sq;
  };

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& shared) const {
    const AdamJob& job = find_job(index.block);
    const int thread = index.thread;
    const Elements offset = index.block * kItemsPerBlock + thread * kItemsPerThread;
    if (offset / kBlockNumel * kBlockNumel >= job.weight.numel) return;
    const AdamScalars scalars = Memory::read(job.scalars);
    const GradNormResult norm_result = Memory::read(job.grad_norm_result);
    if (norm_result.found_inf || !scalars.is_active) return;

    MomentBlock* const exp_avg = job.quantized_exp_avg + offset / kBlockNumel;
    MomentBlock* const exp_avg_sq = job.quantized_exp_avg_sq + offset / kBlockNumel;
    if (index.phase == 1) {
      quantize_fragment<Memory, Moment::kFirst>(shared.exp_avg, thread, scalars.seed, exp_avg);
      quantize_fragment<Memory, Moment::kSecond>(shared.exp_avg_sq, thread, scalars.seed,
                                                 exp_avg_sq);
      return;
    }
    Fragment<float> m = {};
    Fragment<float> v = {};
    if (offset < job.weight.numel) {
      if (!scalars.is_first_step) {
        m = dequantize_fragment<Memory, Moment::kFirst>(exp_avg, thread);
        v = dequantize_fragment<Memory, Moment::kSecond>(exp_avg_sq, thread);
      }
      update_fragment<Memory, kDType>(job, scalars, norm_result.gradient_scale, offset, m, v);
    }
    store_levels<Moment::kFirst>(m, thread, shared.exp_avg);
    store_levels<Moment::kSecond>(v, thread, shared.exp_avg_sq);
  }

  // A MomentBlock is only 4-byte aligned, so codes are accessed four at a time.
  SHARDLINE_HOST_DEVICE static std::uint32_t* get_code_words(MomentBlock* block, int thread) {
    return reinterpret_cast<std::uint32_t*>(block->codes +
                                            thread % kThreadsPerMomentBlock * kItemsPerThread);
  }

  template <class Memory, Moment kMoment>
  SHARDLINE_HOST_DEVICE static Fragment<float> dequantize_fragment(MomentBlock* block, int thread) {
    const float scale = Memory::read(&block->scale);
    Fragment<float> fragment;
    for (int w = 0; w < kItemsPerThread / 4; ++w) {
      const std::uint32_t word = Memory::read(get_code_words(block, thread) + w);
      for (int i = 0; i < 4; ++i) {
        const Ints byte = static_cast<Ints>(word >> 8 * i & 0xff);
        const Ints code = kMoment == Moment::kFirst && byte > 127 ? byte - 256 : byte;
        fragment.values[4 * w + i] = dequantize_moment<kMoment>(code, scale);
      }
    }
    return fragment;
  }

  template <Moment kMoment>
  SHARDLINE_HOST_DEVICE static void store_levels(const Fragment<float>& fragment, int thread,
                                                 Levels& levels) {
    float absmax = 0;
    for (int i = 0; i < kItemsPerThread; ++i) {
      const float level = levels.values[i][thread] =
          compute_moment_level<kMoment>(fragment.values[i]);
      absmax = Max(absmax, compute_abs(level));
    }
    levels.absmax[thread] = absmax;
  }

  template <class Memory, Moment kMoment>
  SHARDLINE_HOST_DEVICE static void quantize_fragment(const Levels& levels, int thread,
                                                      std::int32_t seed, MomentBlock* block) {
    float scale = 0;
    for (int i = 0; i < kThreadsPerMomentBlock; ++i) {
      scale =
          Max(scale, levels.absmax[thread / kThreadsPerMomentBlock * kThreadsPerMomentBlock + i]);
    }
    if (thread % kThreadsPerMomentBlock == 0) Memory::write(&block->scale, scale);
    for (int w = 0; w < kItemsPerThread / 4; ++w) {
      std::uint32_t word = 0;
      for (int i = 0; i < 4; ++i) {
        const float level = levels.values[4 * w + i][thread];
        const float square = compute_squared_code<kMoment>(level, compute_inverse_scale(scale));
        const float dither = generate_dither(
            level, seed, thread % kThreadsPerMomentBlock * kItemsPerThread + 4 * w + i);
        const Ints code =
            finalize_code<kMoment>(round_stochastically(square, Sqrt(square), dither), level);
        word |= static_cast<std::uint32_t>(code & 0xff) << 8 * i;
      }
      Memory::write(get_code_words(block, thread) + w, word);
    }
  }
};

}  // namespace shardline::ops::cuda
