#include <algorithm>

#include "ops/cpu/denormals.h"
#include "ops/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/adam.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/state-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardline::ops::cpu::HWY_NAMESPACE {

// One vector's update is a long dependency chain, and the CPU's out-of-order window cannot overlap
// many of them. Each stage therefore runs for several vectors before the next stage.
constexpr int kVectorsPerIteration = 8;
constexpr Elements kStride = kVectorsPerIteration * kLaneCount;
static_assert(kBlockNumel % kStride == 0);

// `numel` must be a multiple of kStride.
template <class Format, class Weight, class State>
void update_elements(const AdamScalars scalars, float gradient_scale, Elements numel,
                     Weight* weight, const Weight* gradient, State* master, float* exp_avg,
                     float* exp_avg_sq) {
  for (Elements offset = 0; offset < numel; offset += kStride) {
    Floats p[kVectorsPerIteration];
    HWY_UNROLL(8)
    for (Elements k = 0, i = offset; k < kVectorsPerIteration; ++k, i += kLaneCount) {
      p[k] = scalars.ignores_master ? Format::load(weight + i)
                                    : MasterCodec<Format>::load(weight + i, master + i);
    }
    HWY_UNROLL(8)
    for (Elements k = 0, i = offset; k < kVectorsPerIteration; ++k, i += kLaneCount) {
      Floats m = scalars.is_first_step ? splat(0.0F) : Float32::load(exp_avg + i);
      Floats v = scalars.is_first_step ? splat(0.0F) : Float32::load(exp_avg_sq + i);
      apply_adam_update(scalars, gradient_scale, Format::load(gradient + i), p[k], m, v);
      Float32::store(m, exp_avg + i);
      Float32::store(v, exp_avg_sq + i);
    }
    HWY_UNROLL(8)
    for (Elements k = 0, i = offset; k < kVectorsPerIteration; ++k, i += kLaneCount) {
      MasterCodec<Format>::store(p[k], weight + i, master + i);
    }
  }
}

// Advances a block's moments by a logged step.
template <class Format>
HWY_INLINE void replay_logged_step(const AdamScalars scalars, float gradient_scale,
                                   const typename Format::Element* gradient, float* exp_avg,
                                   float* exp_avg_sq) {
  HWY_UNROLL(4)
  for (Elements i = 0; i < kBlockNumel; i += kLaneCount) {
    Floats m = scalars.is_first_step ? splat(0.0F) : Float32::load(exp_avg + i);
    Floats v = scalars.is_first_step ? splat(0.0F) : Float32::load(exp_avg_sq + i);
    update_moments(scalars, Format::load(gradient + i) * splat(gradient_scale), m, v);
    Float32::store(m, exp_avg + i);
    Float32::store(v, exp_avg_sq + i);
  }
}

// A block stays in the L1 cache through all stages, so the kernel makes one pass over memory.
template <class Format>
HWY_INLINE void update_block(const LoggedAdamJob& job, Elements offset, Elements numel) {
  using Weight = typename Format::Element;
  using State = typename MasterCodec<Format>::Element;
  const auto cast_to_weight = [](const std::byte* bytes) {
    return reinterpret_cast<const Weight*>(bytes);
  };
  PaddedBlockView m(job.exp_avg, offset, numel), v(job.exp_avg_sq, offset, numel);
  for (const auto& [gradient, scalars, gradient_scale] : job.log) {
    if (scalars == nullptr || !scalars->is_active) continue;
    replay_logged_step<Format>(*scalars, gradient_scale,
                               PaddedBlockView(cast_to_weight(gradient), offset, numel).data(),
                               m.data(), v.data());
  }
  const AdamScalars& scalars = *job.scalars;
  if (!scalars.is_active) return;

  if (job.quantized_exp_avg != nullptr && !scalars.is_first_step) {
    dequantize_block<Moment::kFirst>(job.quantized_exp_avg[offset / kBlockNumel], m.data());
    dequantize_block<Moment::kSecond>(job.quantized_exp_avg_sq[offset / kBlockNumel], v.data());
  }
  PaddedBlockView weight(job.weight.as<Weight>(), offset, numel);
  PaddedBlockView gradient(cast_to_weight(job.gradient), offset, numel);
  PaddedBlockView master(
      MasterCodec<Format>::kHasBuffer ? reinterpret_cast<State*>(job.master) : nullptr, offset,
      numel);
  update_elements<Format>(scalars, job.grad_norm_result->gradient_scale, kBlockNumel, weight.data(),
                          gradient.data(), master.data(), m.data(), v.data());
  if (job.log_destination != nullptr) {
    std::copy_n(gradient.data(), numel, reinterpret_cast<Weight*>(job.log_destination) + offset);
  }
  if (job.quantized_exp_avg != nullptr) {
    quantize_block<Moment::kFirst>(m.data(), scalars.seed,
                                   job.quantized_exp_avg[offset / kBlockNumel]);
    quantize_block<Moment::kSecond>(v.data(), scalars.seed,
                                    job.quantized_exp_avg_sq[offset / kBlockNumel]);
  }
}

void apply_adam(const LoggedAdamJob& job, Elements begin, Elements end) {
  dispatch_dtype(job.weight.dtype, [&]<class Format>(Format) HWY_ATTR {
    for (Elements offset = begin; offset < end; offset += kBlockNumel) {
      update_block<Format>(job, offset, std::min(kBlockNumel, end - offset));
    }
  });
}

std::int64_t get_target_id() {
  return HWY_TARGET;
}

}  // namespace shardline::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardline::ops::cpu {

HWY_EXPORT(apply_adam);
HWY_EXPORT(get_target_id);

void apply_adam(const LoggedAdamJob& job, Elements begin, Elements end) {
  if (job.grad_norm_result->found_inf ||
      (!job.scalars->is_active && job.log[0].scalars == nullptr)) {
    return;
  }
  const FlushDenormalsGuard flush_denormals;
  HWY_DYNAMIC_DISPATCH(apply_adam)(job, begin, end);
}

void apply_adam(const AdamJob& job, Elements begin, Elements end) {
  apply_adam(LoggedAdamJob{job}, begin, end);
}

std::string get_simd_target() {
  return hwy::TargetName(HWY_DYNAMIC_DISPATCH(get_target_id)());
}

}  // namespace shardline::ops::cpu
#endif
