// Loops over ranges of any length, a vector at a time. Highway includes this once for each target.
#if defined(SHARDLINE_OPS_CPU_VECTOR_LOOP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLINE_OPS_CPU_VECTOR_LOOP_INL_H
#undef SHARDLINE_OPS_CPU_VECTOR_LOOP_INL_H
#else
#define SHARDLINE_OPS_CPU_VECTOR_LOOP_INL_H
#endif

#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardline::ops::cpu::HWY_NAMESPACE {

// Load and store the lanes of a vector that are inside a range: all, or the first `lane_count`.
struct FullVector {
  template <class Format = Float32>
  HWY_INLINE Floats load(const typename Format::Element* source) const {
    return Format::load(source);
  }
  template <class Format = Float32>
  HWY_INLINE void store(Floats values, typename Format::Element* destination) const {
    Format::store(values, destination);
  }
};

struct PartialVector {
  Elements lane_count;

  // The other lanes are zero.
  template <class Format = Float32>
  HWY_INLINE Floats load(const typename Format::Element* source) const {
    return Format::load(
        PaddedBuffer<typename Format::Element, kLaneCount>(source, lane_count).values);
  }
  template <class Format = Float32>
  HWY_INLINE void store(Floats values, typename Format::Element* destination) const {
    typename Format::Element all_lanes[kLaneCount];
    Format::store(values, all_lanes);
    std::copy_n(all_lanes, lane_count, destination);
  }
};

// Calls body(index, lanes) for each vector of [begin, end).
template <class Body>
HWY_INLINE void for_each_vector(Elements begin, Elements end, const Body& body) {
  for (; begin + kLaneCount <= end; begin += kLaneCount) body(begin, FullVector());
  if (begin < end) body(begin, PartialVector{end - begin});
}

}  // namespace shardline::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
