#pragma once

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"

namespace shardline::checkpoint {

using Json = nlohmann::json;

// Throws CheckpointError if parsing `text` would use too much stack or memory. It leaves syntax
// errors to the parser, whose lexer is several times slower on a header's checksums.
inline void check_json_limits(std::string_view text) {
  constexpr int kMaxDepth = 32;
  constexpr int kMaxValueCount = 4'000'000;
  int depth = 0;
  int value_count = 0;
  for (std::size_t i = 0; i < text.size() && depth >= 0; ++i) {
    const char character = text[i];
    if (character == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) {
        if (text[i] == '\\') ++i;
      }
    }
    const bool is_opening = character == '[' || character == '{';
    if (character == ']' || character == '}') --depth;
    if (is_opening && ++depth > kMaxDepth) {
      throw CheckpointError("its JSON nesting depth exceeds {}", kMaxDepth);
    }
    if ((is_opening || character == ',') && ++value_count > kMaxValueCount) {
      throw CheckpointError("its JSON has more than {} values", kMaxValueCount);
    }
  }
}

// Parses `text` and returns `callback(document)`. Converts a JSON exception from either into a
// CheckpointError.
auto with_parsed_json(std::string_view text, const auto& callback) {
  try {
    check_json_limits(text);
    return callback(Json::parse(text));
  } catch (const Json::exception& error) {
    throw CheckpointError("{}", escape_string(std::string_view(error.what()).substr(0, 300)));
  }
}

// Accepts integers from 0 to 2^60, so that the sum of a few cannot overflow.
inline std::int64_t parse_count(const Json& value) {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() > std::uint64_t{1} << 60) {
    throw CheckpointError("{} is not an integer from 0 to 2^60", quote_string(value.dump()));
  }
  return value.get<std::int64_t>();
}

inline std::vector<std::int64_t> parse_counts(const Json& array) {
  std::vector<std::int64_t> counts;
  for (const Json& value : array.get_ref<const Json::array_t&>()) {
    counts.push_back(parse_count(value));
  }
  return counts;
}

}  // namespace shardline::checkpoint
