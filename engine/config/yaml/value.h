#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"

// A YAML or JSON document as a plain tree, with its aliases and merge keys resolved.
namespace shardline::config {

// A few lines of aliases can expand to billions of values, so the limits also apply to the tree.
inline constexpr Bytes kMaxDocumentSize = kKiB * 256;
inline constexpr int kMaxValues = 10'000;  // Keys count as values.
inline constexpr int kMaxDepth = 32;

struct Value {
  enum class Kind : std::uint8_t { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  int line = 0;              // 1-based. For a map entry, the line of its key.
  std::string key;           // Set only for a map entry. Unique within the map.
  std::string text;          // The text of a scalar, without quotes. Empty for other kinds.
  std::vector<Value> items;  // The items of a list or the entries of a map.

  // Returns the map entry whose key is `name`, or nullptr.
  const Value* find(std::string_view name) const;
};

// The source of a document, for error messages.
struct Origin {
  std::string name;
  bool has_line_numbers = true;

  // Returns a message prefix such as "train.yaml:7". A `line` of 0 is omitted.
  std::string format_location(int line) const;
};

// Returns a null Value for an empty document. Throws ConfigError.
Value parse_document(std::string_view yaml, const Origin& origin);

// Returns the contents of `file`, truncated to kMaxDocumentSize + 1 bytes. Throws ConfigError if it
// is unreadable.
std::string read_file(const std::filesystem::path& file);

// Formats `value` for an error message, truncated and escaped.
std::string describe_value(const Value& value);

}  // namespace shardline::config
