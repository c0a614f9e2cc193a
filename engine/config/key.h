#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/strings.h"
#include "engine/config/yaml/scalars.h"

namespace shardline::config {

// Returns the section of `name` with its trailing dot, such as "zero.". Empty for a top-level key.
inline std::string_view get_key_prefix(std::string_view name) {
  return name.substr(0, name.rfind('.') + 1);
}

inline std::string_view get_leaf_name(std::string_view name) {
  return name.substr(get_key_prefix(name).size());
}

// The name of one enum value in YAML.
template <class T>
struct EnumName {
  std::string_view text;
  T value;
};

template <class T, std::size_t N>
std::string_view get_enum_name(const T& value, const std::array<EnumName<T>, N>& names) {
  const auto entry = std::find_if(names.begin(), names.end(), [&](const EnumName<T>& candidate) {
    return candidate.value == value;
  });
  SHARDLINE_CHECK(entry != names.end());
  return entry->text;
}

// A config key bound to a field of a Config, which must outlive it. The formatted value and the
// validation errors are computed at construction, so bind the key again after read_value().
class Key {
 public:
  // `parse` converts a Value to the type of `field`, or throws InvalidValueError.
  template <class T, class Parser>
  Key(std::string_view name, T& field, Parser parse)
      : name_(name),
        formatted_value_(format_value(field)),
        read_value_([&field, parse](const Value& value) { field = parse(value); }) {}

  template <class T, std::size_t N>
  Key(std::string_view name, T& field, const std::array<EnumName<T>, N>& names)
      : name_(name),
        formatted_value_(get_enum_name(field, names)),
        read_value_([&field, names](const Value& value) {
          std::array<std::string_view, N> texts;
          for (std::size_t i = 0; i < N; ++i) texts[i] = names[i].text;
          field = names[parse_choice(value, texts)].value;
        }) {}

  // Records an error unless `is_satisfied`. `reason` completes "<key> is <value>, but ...".
  Key& add_constraint(bool is_satisfied, std::string_view reason) {
    if (!is_satisfied && constraint_error_.empty()) constraint_error_ = reason;
    return *this;
  }
  // If `is_unused`, setting the key is an error. `reason` is as for add_constraint().
  Key& mark_unused_if(bool is_unused, std::string_view reason) {
    if (is_unused && unused_reason_.empty()) unused_reason_ = reason;
    return *this;
  }

  // Accepts `section: value` as shorthand for `section: {key: value}`.
  Key& allow_shorthand() {
    is_shorthand_ = true;
    return *this;
  }
  bool is_shorthand() const { return is_shorthand_; }

  // The qualified name, such as "zero.stage".
  std::string_view get_name() const { return name_; }
  // The value as YAML, in a form that read_value() accepts.
  const std::string& get_formatted_value() const { return formatted_value_; }

  // Parses `value` into the field. Throws InvalidValueError and leaves the field unchanged if
  // `value` is malformed.
  void read_value(const Value& value) const { read_value_(value); }

  // Returns why the value is invalid, or an empty string. `is_set` is whether the user set the key.
  const std::string& get_validation_error(bool is_set) const {
    return is_set && !unused_reason_.empty() ? unused_reason_ : constraint_error_;
  }

 private:
  template <class T>
  static std::string format_value(const T& number) {
    return fmt::format("{}", number);
  }
  static std::string format_value(const std::string& text) { return to_yaml_string(text); }
  static std::string format_value(const std::filesystem::path& path) {
    return to_yaml_string(path.native());
  }
  static std::string format_value(Bytes size) {
    constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB"};
    std::int64_t amount = size.value();
    std::size_t unit = 0;
    for (; amount != 0 && amount % 1024 == 0 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
    return fmt::format("{}{}", amount, kUnits[unit]);
  }
  static std::string format_value(const MemoryBudget& budget) {
    return budget.fraction ? fmt::format("{:.12g}%", *budget.fraction * 100)
                           : format_value(budget.size);
  }
  static std::string format_value(std::chrono::milliseconds duration) {
    return fmt::format("{}ms", duration.count());
  }
  template <class T>
  static std::string format_value(const std::optional<T>& value) {
    return value ? format_value(*value) : "null";
  }
  template <class T>
  static std::string format_value(const std::array<T, 2>& pair) {
    return format_value(std::vector(pair.begin(), pair.end()));
  }
  template <class T>
  static std::string format_value(const std::vector<T>& list) {
    std::string items;
    for (const T& item : list) items += (items.empty() ? "" : ", ") + format_value(item);
    return fmt::format("[{}]", items);
  }

  std::string_view name_;
  std::string formatted_value_;
  std::function<void(const Value&)> read_value_;
  std::string constraint_error_;
  std::string unused_reason_;
  bool is_shorthand_ = false;
};

}  // namespace shardline::config
