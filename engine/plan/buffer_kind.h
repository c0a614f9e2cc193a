#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "ops/jobs.h"

namespace shardline::plan {

// The buffers that a shard can have. On NVMe, the buffers of a tile are stored in this order.
enum class BufferKind : std::uint8_t {
  // The fp32 sum of 16-bit gradients, if it has more than one addend.
  kGradientAccumulator,
  kGradient,  // The gradient sum, rounded to the parameter's dtype.
  kWeight,
  kMaster,  // For bf16, the 16-bit remainder of the fp32 master. For fp16, the fp32 master.
  kState0,  // The state slots of an OptimizerSpec, in their order.
  kState1,
  // The gradients of updates that the state slots on NVMe do not include yet, oldest first.
  kGradientLog0,
  kGradientLog1,
  kGradientLog2,
  // A copy in RAM of weights on a GPU, which saves the CPU update a device-to-host transfer.
  kHostWeightCopy,
};

inline constexpr std::array kBufferKinds = {BufferKind::kGradientAccumulator,
                                            BufferKind::kGradient,
                                            BufferKind::kWeight,
                                            BufferKind::kMaster,
                                            BufferKind::kState0,
                                            BufferKind::kState1,
                                            BufferKind::kGradientLog0,
                                            BufferKind::kGradientLog1,
                                            BufferKind::kGradientLog2,
                                            BufferKind::kHostWeightCopy};
inline constexpr std::array kStateSlotKinds = {BufferKind::kState0, BufferKind::kState1};
inline constexpr std::array<BufferKind, ops::kGradientLogDepth> kGradientLogKinds = {
    BufferKind::kGradientLog0, BufferKind::kGradientLog1, BufferKind::kGradientLog2};

template <class T>
class PerBufferKind {
 public:
  constexpr T& operator[](BufferKind kind) { return values_[static_cast<int>(kind)]; }
  constexpr const T& operator[](BufferKind kind) const { return values_[static_cast<int>(kind)]; }

 private:
  std::array<T, kBufferKinds.size()> values_{};
};

class BufferKindSet {
 public:
  constexpr BufferKindSet() = default;
  constexpr BufferKindSet(std::initializer_list<BufferKind> kinds) {
    for (const BufferKind kind : kinds) bits_ |= 1U << static_cast<int>(kind);
  }

  constexpr bool empty() const { return bits_ == 0; }
  constexpr bool contains(BufferKind kind) const {
    return (bits_ & BufferKindSet{kind}.bits_) != 0;
  }

  friend constexpr BufferKindSet operator|(BufferKindSet a, BufferKindSet b) {
    a.bits_ |= b.bits_;
    return a;
  }

  friend constexpr BufferKindSet operator-(BufferKindSet a, BufferKindSet b) {
    a.bits_ &= ~b.bits_;
    return a;
  }

  bool operator==(const BufferKindSet&) const = default;

 private:
  unsigned bits_ = 0;
};

inline constexpr BufferKindSet kOptimizerStateKinds = {BufferKind::kMaster, BufferKind::kState0,
                                                       BufferKind::kState1};

}  // namespace shardline::plan
