#include "engine/checkpoint/format/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include <fmt/ranges.h>

#include "engine/checkpoint/format/json.h"

namespace shardline::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little);

using HeaderLength = std::uint64_t;
constexpr const char* kMetadataKey = "__metadata__";

struct DTypeInfo {
  std::string_view name;
  std::string_view torch_name;
  int element_size;
};

constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"BOOL", "bool", 1},
    {"U8", "uint8", 1},
    {"I8", "int8", 1},
    {"F8_E4M3", "float8_e4m3fn", 1},
    {"F8_E5M2", "float8_e5m2", 1},
    {"I16", "int16", 2},
    {"U16", "uint16", 2},
    {"F16", "float16", 2},
    {"BF16", "bfloat16", 2},
    {"I32", "int32", 4},
    {"U32", "uint32", 4},
    {"F32", "float32", 4},
    {"I64", "int64", 8},
    {"U64", "uint64", 8},
    {"F64", "float64", 8},
    {"C64", "complex64", 8},
});

SafetensorsHeader parse_header(const Json& document) {
  SafetensorsHeader header;
  for (const auto& [name, entry] : document.get_ref<const Json::object_t&>()) {
    if (name == kMetadataKey) {
      entry.get_to(header.metadata);
      continue;
    }
    const std::vector range = parse_counts(entry.at("data_offsets"));
    TensorInfo tensor = {name, entry.at("dtype").get<std::string>(),
                         parse_counts(entry.at("shape"))};
    if (range.size() != 2 || Bytes(range[1] - range[0]) != tensor.size()) {
      throw CheckpointError("the shape of {} does not match its data_offsets", quote_string(name));
    }
    tensor.offset = Bytes(range[0]);
    header.tensors.push_back(std::move(tensor));
  }
  return header;
}

}  // namespace

Bytes TensorInfo::get_element_size() const {
  const auto* found = std::ranges::find(kDTypes, dtype, &DTypeInfo::name);
  if (found == kDTypes.end()) {
    throw CheckpointError("{} has the unknown dtype {}", quote_string(name), quote_string(dtype));
  }
  return Bytes(found->element_size);
}

Bytes TensorInfo::size() const {
  std::int64_t size = get_element_size().value();
  for (const std::int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(size, extent, &size) || size > std::int64_t{1} << 60) {
      throw CheckpointError("{} has the invalid shape {}", quote_string(name), shape);
    }
  }
  return Bytes(size);
}

std::string SafetensorsHeader::serialize() const {
  std::string text(sizeof(HeaderLength), '\0');
  text += fmt::format(R"({{"{}":{})", kMetadataKey, Json(metadata).dump());
  for (const TensorInfo& tensor : tensors) {
    fmt::format_to(std::back_inserter(text),
                   R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                   Json(tensor.name).dump(), tensor.dtype, fmt::join(tensor.shape, ","),
                   tensor.offset.value(), (tensor.offset + tensor.size()).value());
  }
  text += '}';
  text.resize(round_up(std::ssize(text), kDiskAlignment.value()), ' ');
  if (Bytes(std::ssize(text)) > kMaxHeaderSize) {
    throw CheckpointError("The safetensors header for {} tensors exceeds the limit of {} bytes.",
                          tensors.size(), kMaxHeaderSize.value());
  }
  const HeaderLength length = text.size() - sizeof(HeaderLength);
  std::memcpy(text.data(), &length, sizeof length);
  return text;
}

SafetensorsHeader SafetensorsHeader::parse(std::string_view bytes, Bytes data_size) {
  HeaderLength length = 0;
  bytes.copy(reinterpret_cast<char*>(&length), sizeof length);
  if (bytes.size() < sizeof length || length != bytes.size() - sizeof length) {
    throw CheckpointError(
        "its header's length field ({}) does not match the header size ({} bytes)", length,
        bytes.size());
  }
  SafetensorsHeader header = with_parsed_json(bytes.substr(sizeof length), parse_header);
  std::ranges::sort(header.tensors, {}, [](const TensorInfo& tensor) {
    return std::pair(tensor.offset, tensor.size());
  });
  Bytes end;
  for (const TensorInfo& tensor : header.tensors) {
    if (tensor.offset != end) {
      throw CheckpointError("{} follows a gap or an overlap", quote_string(tensor.name));
    }
    end += tensor.size();
  }
  if (end != data_size) {
    throw CheckpointError("its tensors have {} bytes, but its data section has {}", end.value(),
                          data_size.value());
  }
  return header;
}

std::string to_safetensors_name(DType dtype) {
  return dtype == DType::kFloat32 ? "F32" : dtype == DType::kBFloat16 ? "BF16" : "F16";
}

std::optional<std::string_view> find_safetensors_name(std::string_view torch_name) {
  const auto* found = std::ranges::find(kDTypes, torch_name, &DTypeInfo::torch_name);
  if (found == kDTypes.end()) return std::nullopt;
  return found->name;
}

std::optional<DType> parse_safetensors_dtype(std::string_view name) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    if (to_safetensors_name(dtype) == name) return dtype;
  }
  return std::nullopt;
}

}  // namespace shardline::checkpoint
