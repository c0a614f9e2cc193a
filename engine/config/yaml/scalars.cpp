#include "engine/config/yaml/scalars.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <optional>
#include <utility>

#include "base/paths.h"
#include "base/strings.h"

namespace shardline::config {
namespace {

// At and above this magnitude, a double cannot represent every integer.
constexpr double kExactIntegerLimit = 0x1p53;

struct Unit {
  std::string_view name;
  double multiplier;
};

constexpr auto kSizeUnits = std::to_array<Unit>({{"b", 1},
                                                 {"kb", 1e3},
                                                 {"mb", 1e6},
                                                 {"gb", 1e9},
                                                 {"tb", 1e12},
                                                 {"kib", 0x1p10},
                                                 {"mib", 0x1p20},
                                                 {"gib", 0x1p30},
                                                 {"tib", 0x1p40}});
constexpr auto kTimeUnits =
    std::to_array<Unit>({{"", 1e3}, {"ms", 1}, {"s", 1e3}, {"min", 60e3}, {"h", 3600e3}});

struct Quantity {
  double amount = 0;
  std::string unit;  // The text after the number, in lowercase.
};

bool is_digit(char character) {
  return character >= '0' && character <= '9';
}

std::string_view trim_whitespace(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

// Removes what std::from_chars rejects: a leading plus sign, and underscores between digits.
std::string normalize_number(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  std::string normalized;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool is_between_digits =
        i > 0 && i + 1 < text.size() && is_digit(text[i - 1]) && is_digit(text[i + 1]);
    if (text[i] != '_' || !is_between_digits) normalized += text[i];
  }
  return normalized;
}

// Returns std::nullopt unless `value` starts with a finite number.
std::optional<Quantity> parse_quantity(const Value& value) {
  const std::string text = normalize_number(trim_whitespace(value.text));
  double amount = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), amount);
  if (error == std::errc::result_out_of_range) throw InvalidValueError("that is out of range.");
  if (error != std::errc() || !std::isfinite(amount)) return std::nullopt;
  return Quantity{amount,
                  to_lowercase(trim_whitespace(std::string_view(text).substr(end - text.data())))};
}

std::int64_t round_to_int64(double amount) {
  if (std::abs(amount) >= kExactIntegerLimit) throw InvalidValueError("that is out of range.");
  return std::llround(amount);
}

bool is_unitless_integer(const Quantity& quantity) {
  return quantity.unit.empty() && quantity.amount == std::trunc(quantity.amount);
}

// Returns std::nullopt unless the unit of `quantity` is in `units`.
std::optional<std::int64_t> convert_to_base_unit(const Quantity& quantity,
                                                 std::span<const Unit> units) {
  for (const auto& [name, multiplier] : units) {
    if (name == quantity.unit) return round_to_int64(quantity.amount * multiplier);
  }
  return std::nullopt;
}

// A size such as 8G is binary in some tools and decimal in others.
void reject_ambiguous_unit(const Quantity& quantity) {
  constexpr std::string_view kPrefixes = "KMGT";
  for (std::size_t i = 0; i < kPrefixes.size(); ++i) {
    if (quantity.unit != to_lowercase(kPrefixes.substr(i, 1))) continue;
    throw InvalidValueError(
        "that is ambiguous. Write {0}{1}iB (units of 2^{2} bytes) or {0}{1}B (10^{3}).",
        quantity.amount, kPrefixes[i], 10 * (i + 1), 3 * (i + 1));
  }
}

}  // namespace

double parse_double(const Value& value) {
  const auto quantity = parse_quantity(value);
  if (quantity && quantity->unit.empty()) return quantity->amount;
  throw InvalidValueError("must be a finite number, such as 0.5 or 1e-4.");
}

std::int64_t parse_int64(const Value& value) {
  const auto quantity = parse_quantity(value);
  if (quantity && is_unitless_integer(*quantity)) return round_to_int64(quantity->amount);
  throw InvalidValueError("must be an integer.");
}

int parse_int(const Value& value) {
  const std::int64_t number = parse_int64(value);
  if (!std::in_range<int>(number)) throw InvalidValueError("that is out of range.");
  return static_cast<int>(number);
}

std::array<double, 2> parse_pair(const Value& value) {
  if (value.kind != Value::Kind::kList || value.items.size() != 2) {
    throw InvalidValueError("must be a list of two numbers, such as [0.9, 0.999].");
  }
  return {parse_double(value.items[0]), parse_double(value.items[1])};
}

bool parse_bool(const Value& value) {
  const std::string text = to_lowercase(trim_whitespace(value.text));
  if (text == "true" || text == "yes" || text == "on" || text == "1") return true;
  if (text == "false" || text == "no" || text == "off" || text == "0") return false;
  throw InvalidValueError("must be true or false.");
}

Bytes parse_size(const Value& value) {
  if (const auto quantity = parse_quantity(value)) {
    if (is_unitless_integer(*quantity)) return Bytes(round_to_int64(quantity->amount));
    if (const auto bytes = convert_to_base_unit(*quantity, kSizeUnits)) return Bytes(*bytes);
    reject_ambiguous_unit(*quantity);
  }
  throw InvalidValueError(
      "must be a size, such as 512MiB. The units are B, KiB, MiB, GiB, TiB, KB, MB, GB and TB.");
}

MemoryBudget parse_memory_budget(const Value& value) {
  const auto quantity = parse_quantity(value);
  if (quantity && quantity->unit.empty() && quantity->amount > 0 && quantity->amount < 1) {
    throw InvalidValueError("a fraction must be written as a percentage, such as 80%.");
  }
  if (!quantity || quantity->unit != "%") return parse_size(value);
  MemoryBudget budget;
  budget.fraction = quantity->amount / 100;
  return budget;
}

std::chrono::milliseconds parse_duration(const Value& value) {
  if (const auto quantity = parse_quantity(value)) {
    if (const auto duration_ms = convert_to_base_unit(*quantity, kTimeUnits)) {
      return std::chrono::milliseconds(*duration_ms);
    }
  }
  throw InvalidValueError("must be a duration, such as 600s. The units are ms, s, min and h.");
}

std::size_t parse_choice(const Value& value, std::span<const std::string_view> choices) {
  const auto choice =
      std::find(choices.begin(), choices.end(), to_lowercase(trim_whitespace(value.text)));
  if (choice != choices.end()) return choice - choices.begin();
  const auto suggestion = find_closest_match(value.text, choices);
  throw InvalidValueError("must be {}.{}", join_with_conjunction(choices, "or"),
                          suggestion ? fmt::format(" Did you mean {}?", *suggestion) : "");
}

std::string parse_name(const Value& value) {
  if (!value.text.empty() && value.text.find('\0') == std::string::npos) return value.text;
  throw InvalidValueError("{} is not a name.", describe_value(value));
}

std::string parse_lowercase_name(const Value& value) {
  return to_lowercase(trim_whitespace(parse_name(value)));
}

std::filesystem::path parse_path(const Value& value) {
  if (value.kind == Value::Kind::kNull) {
    throw InvalidValueError("null is not a path. For the home directory, put ~ in quotes.");
  }
  const std::string name = parse_name(value);
  if (!name.starts_with('~')) return name;
  if (name != "~" && !name.starts_with("~/")) {
    throw InvalidValueError("only ~ and ~/ are expanded, not ~user. Write the full path.");
  }
  const char* home = std::getenv("HOME");
  if (home == nullptr || *home == '\0') {
    throw InvalidValueError("HOME is not set. Write the full path.");
  }
  return expand_user(name);
}

}  // namespace shardline::config
