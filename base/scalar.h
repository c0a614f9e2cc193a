#pragma once

#include <bit>
#include <cstdint>

// Scalar conversions between fp32 and the 16-bit formats. Narrowing rounds to nearest even.
namespace shardline {

constexpr float bf16_to_float(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

constexpr std::uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (value != value) return 0x7fc0;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

constexpr float fp16_to_float(std::uint16_t bits) {
  const std::uint32_t sign = std::uint32_t{bits & 0x8000U} << 16;
  const std::uint32_t magnitude = bits & 0x7fffU;
  std::uint32_t fp32_bits = (magnitude << 13) + ((127 - 15) << 23);
  if (magnitude >= 0x7c00) fp32_bits |= 0x7f800000;
  if (magnitude < 0x0400) {
    fp32_bits = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  }
  return std::bit_cast<float>(sign | fp32_bits);
}

constexpr std::uint16_t float_to_fp16(float value) {
  const std::uint32_t sign = (std::bit_cast<std::uint32_t>(value) >> 16) & 0x8000U;
  const std::uint32_t bits = std::bit_cast<std::uint32_t>(value) & 0x7fffffffU;
  const auto magnitude = std::bit_cast<float>(bits);
  if (value != value) return sign | 0x7e00;
  if (magnitude >= 0x1p16F) return sign | 0x7c00;
  // Floats near 0.5 are 2^-24 apart, as fp16's subnormals are, so this addition does the rounding.
  if (magnitude < 0x1p-14F) return sign | (std::bit_cast<std::uint32_t>(magnitude + 0.5F) & 0x7ff);
  return sign | ((bits - ((127 - 15) << 23) + 0xfff + ((bits >> 13) & 1)) >> 13);
}

}  // namespace shardline
