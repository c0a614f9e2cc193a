#pragma once

#include <bit>

#include "base/scalar.h"
#include "ops/jobs.h"

// The per-thread types of the CUDA kernels: scalars for arithmetic-inl.h, and fragments of elements
// that are loaded and stored 16 bytes at a time.
namespace shardline::ops::cuda {

using Floats = float;
using Ints = std::int32_t;

// NOLINTBEGIN(readability-identifier-naming): the shared arithmetic uses Highway's names.
template <class T>
SHARDLINE_HOST_DEVICE T And(T a, T b) {
  return a & b;
}
template <class T>
SHARDLINE_HOST_DEVICE T IfThenElse(bool condition, T if_true, T if_false) {
  return condition ? if_true : if_false;
}
template <int kBits>
SHARDLINE_HOST_DEVICE Ints ShiftRight(Ints value) {
  return value >> kBits;
}
template <class T>
SHARDLINE_HOST_DEVICE T Max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
SHARDLINE_HOST_DEVICE T Min(T a, T b) {
  return a < b ? a : b;
}
SHARDLINE_HOST_DEVICE Ints Mul(Ints a, Ints b) {
  return static_cast<Ints>(static_cast<std::uint32_t>(a) * static_cast<std::uint32_t>(b));
}
SHARDLINE_HOST_DEVICE Ints Xor(Ints a, Ints b) {
  return a ^ b;
}
SHARDLINE_HOST_DEVICE Floats Sqrt(Floats value) {
  return sqrtf(value);
}
// NOLINTEND(readability-identifier-naming)

template <class T>
SHARDLINE_HOST_DEVICE T splat(T value) {
  return value;
}
SHARDLINE_HOST_DEVICE Floats as_floats(Ints bits) {
  return std::bit_cast<Floats>(bits);
}
SHARDLINE_HOST_DEVICE Ints as_ints(Floats value) {
  return std::bit_cast<Ints>(value);
}
SHARDLINE_HOST_DEVICE Floats to_floats(Ints value) {
  return static_cast<Floats>(value);
}
SHARDLINE_HOST_DEVICE Ints to_ints(Floats value) {
  return static_cast<Ints>(value);
}
SHARDLINE_HOST_DEVICE Floats round_to_fp16(Floats value) {
  return fp16_to_float(float_to_fp16(value));
}

#undef SHARDLINE_VECTOR_INLINE
#define SHARDLINE_VECTOR_INLINE SHARDLINE_HOST_DEVICE
#include "ops/arithmetic-inl.h"

inline constexpr int kThreadsPerBlock = 256;
inline constexpr int kItemsPerThread = 8;

// One thread's elements. Loops over a fragment have a fixed trip count, so that they unroll and the
// fragment stays in registers.
template <class T, int kCount = kItemsPerThread>
struct Fragment {
  T values[kCount];
};

struct alignas(16) Packet {
  std::uint32_t words[4];
};

SHARDLINE_HOST_DEVICE bool is_packet_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % sizeof(Packet) == 0;
}

// `Memory` has read(pointer) and write(pointer, value), which lets the simulator check every
// access. Elements at index `numel` and above are zero.
template <class Memory, class T, int kCount = kItemsPerThread>
SHARDLINE_HOST_DEVICE Fragment<T, kCount> load_fragment(const T* source, Elements numel) {
  constexpr int kPacketCount = sizeof(T) * kCount / sizeof(Packet);
  if (numel >= kCount && is_packet_aligned(source)) {
    Fragment<Packet, kPacketCount> packets;
    for (int i = 0; i < kPacketCount; ++i) {
      packets.values[i] = Memory::read(reinterpret_cast<const Packet*>(source) + i);
    }
    return std::bit_cast<Fragment<T, kCount>>(packets);
  }
  Fragment<T, kCount> fragment;
  for (int i = 0; i < kCount; ++i) fragment.values[i] = i < numel ? Memory::read(source + i) : T();
  return fragment;
}

template <class Memory, class T, int kCount>
SHARDLINE_HOST_DEVICE void store_fragment(const Fragment<T, kCount>& fragment, T* destination,
                                          Elements numel) {
  constexpr int kPacketCount = sizeof(fragment) / sizeof(Packet);
  if (numel >= kCount && is_packet_aligned(destination)) {
    const auto packets = std::bit_cast<Fragment<Packet, kPacketCount>>(fragment);
    for (int i = 0; i < kPacketCount; ++i) {
      Memory::write(reinterpret_cast<Packet*>(destination) + i, packets.values[i]);
    }
    return;
  }
  for (int i = 0; i < kCount; ++i) {
    if (i < numel) Memory::write(destination + i, fragment.values[i]);
  }
}

// Loads the fragment that starts at element `offset` of `array`, and converts it to fp32.
template <class Memory>
SHARDLINE_HOST_DEVICE Fragment<float> load_floats(DType dtype, const void* array, Elements offset,
                                                  Elements numel) {
  if (dtype == DType::kFloat32) {
    return load_fragment<Memory>(static_cast<const float*>(array) + offset, numel);
  }
  const auto half_bits =
      load_fragment<Memory>(static_cast<const std::uint16_t*>(array) + offset, numel);
  Fragment<float> fragment;
  for (int i = 0; i < kItemsPerThread; ++i) {
    fragment.values[i] = dtype == DType::kBFloat16 ? bf16_to_float(half_bits.values[i])
                                                   : fp16_to_float(half_bits.values[i]);
  }
  return fragment;
}

// Returns the stored values, after rounding to `dtype`.
template <class Memory>
SHARDLINE_HOST_DEVICE Fragment<float> store_floats(Fragment<float> fragment, DType dtype,
                                                   void* array, Elements offset, Elements numel) {
  if (dtype == DType::kFloat32) {
    store_fragment<Memory>(fragment, static_cast<float*>(array) + offset, numel);
    return fragment;
  }
  Fragment<std::uint16_t> half_bits;
  for (int i = 0; i < kItemsPerThread; ++i) {
    if (dtype == DType::kBFloat16) {
      fragment.values[i] = round_to_bf16(fragment.values[i]);
      half_bits.values[i] = static_cast<std::uint16_t>(as_ints(fragment.values[i]) >> 16);
    } else {
      half_bits.values[i] = float_to_fp16(fragment.values[i]);
      fragment.values[i] = fp16_to_float(half_bits.values[i]);
    }
  }
  store_fragment<Memory>(half_bits, static_cast<std::uint16_t*>(array) + offset, numel);
  return fragment;
}

}  // namespace shardline::ops::cuda
