// The encodings of Adam's state, a vector at a time. Highway includes this once for each target.
#if defined(SHARDLINE_OPS_CPU_STATE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLINE_OPS_CPU_STATE_INL_H
#undef SHARDLINE_OPS_CPU_STATE_INL_H
#else
#define SHARDLINE_OPS_CPU_STATE_INL_H
#endif

#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardline::ops::cpu::HWY_NAMESPACE {

// A view of one block of `array`. A full block is accessed in place. A partial block is a
// zero-padded copy, which the destructor writes back unless T is const. If `array` is null, the
// view is scratch storage.
template <class T>
class PaddedBlockView {
 public:
  HWY_INLINE PaddedBlockView(T* array, Elements offset, Elements numel)
      : source_(array != nullptr ? array + offset : nullptr), numel_(numel) {
    if (numel == kBlockNumel) return;
    std::fill_n(padded_copy_, kBlockNumel, 0);
    if (source_ != nullptr) std::copy_n(source_, numel, padded_copy_);
  }
  PaddedBlockView(const PaddedBlockView&) = delete;
  PaddedBlockView& operator=(const PaddedBlockView&) = delete;
  HWY_INLINE ~PaddedBlockView() {
    if constexpr (!std::is_const_v<T>) {
      if (numel_ < kBlockNumel && source_ != nullptr) std::copy_n(padded_copy_, numel_, source_);
    }
  }

  HWY_INLINE T* data() {
    return numel_ == kBlockNumel && source_ != nullptr ? source_ : padded_copy_;
  }

 private:
  T* source_;
  Elements numel_;
  alignas(64) std::remove_const_t<T> padded_copy_[kBlockNumel];
};

// The three encodings of AdamJob's master. kHasBuffer is whether the `master` buffer exists.
template <class Format>
struct MasterCodec;

template <>
struct MasterCodec<Float32> {
  using Element = float;
  static constexpr bool kHasBuffer = false;

  static HWY_INLINE Floats load(const float* weight, const float* /*master*/) {
    return Float32::load(weight);
  }
  static HWY_INLINE void store(Floats values, float* weight, float* /*master*/) {
    Float32::store(values, weight);
  }
};

template <>
struct MasterCodec<BFloat16> {
  using Element = std::int16_t;
  static constexpr bool kHasBuffer = true;

  static HWY_INLINE Floats load(const std::int16_t* weight, const std::int16_t* remainder) {
    return reconstruct_bf16_master(BFloat16::load(weight), load_int16(remainder));
  }
  static HWY_INLINE void store(Floats values, std::int16_t* weight, std::int16_t* remainder) {
    store_int16(compute_bf16_remainder(values, BFloat16::store(values, weight)), remainder);
  }
};

template <>
struct MasterCodec<Float16> {
  using Element = float;
  static constexpr bool kHasBuffer = true;

  static HWY_INLINE Floats load(const std::uint16_t* weight, const float* master) {
    return reconstruct_fp16_master(Float16::load(weight), Float32::load(master));
  }
  static HWY_INLINE void store(Floats values, std::uint16_t* weight, float* master) {
    Float16::store(Float32::store(values, master), weight);
  }
};

template <Moment kMoment>
using Code = std::conditional_t<kMoment == Moment::kFirst, std::int8_t, std::uint8_t>;

template <Moment kMoment>
HWY_INLINE Ints load_codes(const std::uint8_t* codes) {
  const hn::Rebind<Code<kMoment>, F32> code_tag;
  return hn::PromoteTo(I32(), hn::LoadU(code_tag, reinterpret_cast<const Code<kMoment>*>(codes)));
}

// `values` must hold kBlockNumel elements.
template <Moment kMoment>
HWY_INLINE void dequantize_block(const MomentBlock& block, float* values) {
  for (Elements i = 0; i < kBlockNumel; i += kLaneCount) {
    Float32::store(dequantize_moment<kMoment>(load_codes<kMoment>(block.codes + i), block.scale),
                   values + i);
  }
}

// Overwrites `values`, which must hold kBlockNumel elements.
template <Moment kMoment>
HWY_INLINE void quantize_block(float* values, std::int32_t seed, MomentBlock& block) {
  Floats absmax = splat(0.0F);
  for (Elements i = 0; i < kBlockNumel; i += kLaneCount) {
    const Floats level =
        Float32::store(compute_moment_level<kMoment>(Float32::load(values + i)), values + i);
    absmax = Max(absmax, compute_abs(level));
  }
  block.scale = hn::GetLane(hn::MaxOfLanes(F32(), absmax));
  const float inverse_scale = compute_inverse_scale(block.scale);
  const hn::Rebind<Code<kMoment>, F32> code_tag;
  // As in update_elements(), each stage runs over many vectors, so that the CPU can pipeline them.
  alignas(64) float squares[kBlockNumel];
  alignas(64) float roots[kBlockNumel];
  for (Elements i = 0; i < kBlockNumel; i += kLaneCount) {
    const Floats square = compute_squared_code<kMoment>(Float32::load(values + i), inverse_scale);
    Float32::store(Sqrt(Float32::store(square, squares + i)), roots + i);
  }
  Ints indices = hn::Iota(I32(), 0);
  for (Elements i = 0; i < kBlockNumel;
       i += kLaneCount, indices += splat(std::int32_t{kLaneCount})) {
    const Floats dither = generate_dither(Float32::load(values + i), seed, indices);
    Float32::store(
        round_stochastically(Float32::load(squares + i), Float32::load(roots + i), dither),
        roots + i);
  }
  for (Elements i = 0; i < kBlockNumel; i += kLaneCount) {
    const Ints codes = finalize_code<kMoment>(Float32::load(roots + i), Float32::load(values + i));
    hn::StoreU(hn::DemoteTo(code_tag, codes), code_tag,
               reinterpret_cast<Code<kMoment>*>(block.codes + i));
  }
}

}  // namespace shardline::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
