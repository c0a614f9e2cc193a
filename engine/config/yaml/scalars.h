#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "base/bytes.h"
#include "base/error.h"
#include "engine/config/config.h"
#include "engine/config/yaml/value.h"

// Parsers from scalars to typed values. Quoting and the locale do not affect the result.
namespace shardline::config {

// Thrown by the parsers below. The message completes "<key> is <value>, but ...".
class InvalidValueError : public Error {
 public:
  using Error::Error;
};

// A finite decimal number: 0.5, 1e-4, 1_000. A leading zero does not mean octal.
double parse_double(const Value& value);

// Any number with an integer value, such as 5e8.
std::int64_t parse_int64(const Value& value);
int parse_int(const Value& value);

// A list of two numbers.
std::array<double, 2> parse_pair(const Value& value);

// true or false, or their equivalents in YAML 1.1 and C: yes, on and 1; no, off and 0.
bool parse_bool(const Value& value);

// Bytes, or a number and a unit: 8GiB, 1.5 gb. Rounds to the nearest byte.
Bytes parse_size(const Value& value);

// A size as for parse_size(), or a percentage: 80%.
MemoryBudget parse_memory_budget(const Value& value);

// Seconds, or a number and a unit: 500ms, 10 min. Rounds to the nearest millisecond.
std::chrono::milliseconds parse_duration(const Value& value);

// Returns the index of `value` in `choices`, ignoring its case. `choices` must be lowercase.
std::size_t parse_choice(const Value& value, std::span<const std::string_view> choices);

// Any non-empty string.
std::string parse_name(const Value& value);
// Like parse_name(), but converts to lowercase and trims whitespace.
std::string parse_lowercase_name(const Value& value);

// Expands a leading ~ to the home directory.
std::filesystem::path parse_path(const Value& value);

}  // namespace shardline::config
