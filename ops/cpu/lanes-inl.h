// Loads and stores of fp32 vectors for each dtype. Highway includes this once for each target.
#if defined(SHARDLINE_OPS_CPU_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLINE_OPS_CPU_LANES_INL_H
#undef SHARDLINE_OPS_CPU_LANES_INL_H
#else
#define SHARDLINE_OPS_CPU_LANES_INL_H
#endif

#include <algorithm>

#include <hwy/highway.h>

#include "base/scalar.h"
#include "ops/jobs.h"

HWY_BEFORE_NAMESPACE();
namespace shardline::ops::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using F32 = hn::ScalableTag<float>;
using I32 = hn::Rebind<std::int32_t, F32>;
using I16 = hn::Rebind<std::int16_t, F32>;
using Floats = hn::Vec<F32>;
using Ints = hn::Vec<I32>;

inline constexpr Elements kLaneCount = hn::MaxLanes(F32());

HWY_INLINE Floats splat(float value) {
  return hn::Set(F32(), value);
}
HWY_INLINE Ints splat(std::int32_t value) {
  return hn::Set(I32(), value);
}

HWY_INLINE Floats as_floats(Ints bits) {
  return hn::BitCast(F32(), bits);
}
HWY_INLINE Ints as_ints(Floats values) {
  return hn::BitCast(I32(), values);
}

HWY_INLINE Floats to_floats(Ints values) {
  return hn::ConvertTo(F32(), values);
}
HWY_INLINE Ints to_ints(Floats values) {
  return hn::ConvertTo(I32(), values);
}

HWY_INLINE Ints load_int16(const std::int16_t* source) {
  return hn::PromoteTo(I32(), hn::LoadU(I16(), source));
}
HWY_INLINE void store_int16(Ints values, std::int16_t* destination) {
  hn::StoreU(hn::DemoteTo(I16(), values), I16(), destination);
}

// A format defines its Element type, load(), and store(), which returns the values after rounding.
struct Float32 {
  using Element = float;

  static HWY_INLINE Floats load(const float* source) { return hn::LoadU(F32(), source); }
  static HWY_INLINE Floats store(Floats values, float* destination) {
    hn::StoreU(values, F32(), destination);
    return values;
  }
};

struct Float16 {
  using Element = std::uint16_t;

// Where the CPU cannot convert fp16, Highway's emulation truncates and has no infinity.
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128 || (HWY_ARCH_X86 && HWY_TARGET > HWY_AVX2)
  static HWY_INLINE Floats load(const Element* source) {
    float lanes[kLaneCount];
    for (Elements i = 0; i < kLaneCount; ++i) lanes[i] = fp16_to_float(source[i]);
    return Float32::load(lanes);
  }
  static HWY_INLINE Floats store(Floats values, Element* destination) {
    float lanes[kLaneCount];
    Float32::store(values, lanes);
    for (Elements i = 0; i < kLaneCount; ++i) destination[i] = float_to_fp16(lanes[i]);
    return load(destination);
  }
#else
  using F16 = hn::Rebind<hwy::float16_t, F32>;
  using U16 = hn::Rebind<Element, F32>;

  static HWY_INLINE Floats load(const Element* source) {
    return hn::PromoteTo(F32(), hn::BitCast(F16(), hn::LoadU(U16(), source)));
  }
  static HWY_INLINE Floats store(Floats values, Element* destination) {
    const auto halves = hn::DemoteTo(F16(), values);
    hn::StoreU(hn::BitCast(U16(), halves), U16(), destination);
    return hn::PromoteTo(F32(), halves);
  }
#endif
};

HWY_INLINE Floats round_to_fp16(Floats values) {
  std::uint16_t unused[kLaneCount];
  return Float16::store(values, unused);
}

#undef SHARDLINE_VECTOR_INLINE
#define SHARDLINE_VECTOR_INLINE HWY_INLINE
#include "ops/arithmetic-inl.h"

// Highway's own conversion to bf16 truncates.
struct BFloat16 {
  using Element = std::int16_t;

  static HWY_INLINE Floats load(const Element* source) {
    return as_floats(hn::ShiftLeft<16>(load_int16(source)));
  }
  static HWY_INLINE Floats store(Floats values, Element* destination) {
    const Floats rounded = round_to_bf16(values);
    store_int16(hn::ShiftRight<16>(as_ints(rounded)), destination);
    return rounded;
  }
};

template <class Function>
HWY_INLINE void dispatch_dtype(DType dtype, const Function& function) {
  switch (dtype) {
    case DType::kFloat32:
      return function(Float32());
    case DType::kBFloat16:
      return function(BFloat16());
    case DType::kFloat16:
      return function(Float16());
  }
}

// A zero-padded copy of a short range, so that a tail runs the same code as a full vector or block.
template <class T, Elements kSize>
struct PaddedBuffer {
  PaddedBuffer(const T* source, Elements numel) { std::copy_n(source, numel, values); }
  T values[kSize] = {};
};

}  // namespace shardline::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
