#pragma once

#include <cstdint>
#include <string_view>

#include "base/bytes.h"

namespace shardline {

// The element type of a tensor: IEEE 754 binary32, bfloat16 or IEEE 754 binary16.
enum class DType : std::uint8_t { kFloat32, kBFloat16, kFloat16 };

// Returns the size of `numel` contiguous elements of `dtype`.
constexpr Bytes get_size_in_bytes(Elements numel, DType dtype) {
  return Bytes(numel * (dtype == DType::kFloat32 ? 4 : 2));
}

// Returns "fp32", "bf16" or "fp16". The string has static storage duration.
std::string_view to_string(DType dtype);

}  // namespace shardline
