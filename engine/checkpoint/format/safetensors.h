#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"

namespace shardline::checkpoint {

inline constexpr Bytes kMaxHeaderSize(100'000'000);  // Specified by the safetensors format.

struct TensorInfo {
  std::string name;
  std::string dtype;
  std::vector<std::int64_t> shape;
  Bytes offset;  // From the start of the data.

  // Both throw CheckpointError if `dtype` is unknown, and size() also if `shape` is invalid.
  Bytes get_element_size() const;
  Bytes size() const;
};

// The header of a safetensors file.
struct SafetensorsHeader {
  std::vector<TensorInfo> tensors;
  std::map<std::string, std::string> metadata;

  // Returns the length prefix and the JSON, padded so that the data is aligned for direct I/O.
  std::string serialize() const;
  // The inverse of serialize(). Throws CheckpointError unless the tensors cover exactly
  // `data_size`.
  static SafetensorsHeader parse(std::string_view bytes, Bytes data_size);
};

std::string to_safetensors_name(DType dtype);
// For a dtype as PyTorch names it, such as "bfloat16". Empty if the format does not support it.
std::optional<std::string_view> find_safetensors_name(std::string_view torch_name);
std::optional<DType> parse_safetensors_dtype(std::string_view name);

}  // namespace shardline::checkpoint
