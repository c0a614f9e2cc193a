#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/ranges.h>

#include "engine/config/deepspeed/loop.h"
#include "engine/config/yaml/scalars.h"
#include "engine/config/yaml/value.h"

namespace shardline::config::deepspeed {

bool is_auto(const Value& value);

// A DeepSpeed config, accessed by dotted paths such as "fp16.enabled". It records the consumed
// paths, so that unused keys can be reported. Its methods throw ConfigError.
class Document {
 public:
  template <class T>
  using Parser = T (*)(const Value&);

  // The arguments must outlive the document.
  Document(const Value& root, const Origin& origin, const TrainerValues& trainer)
      : root_(root), origin_(origin), trainer_values_(trainer) {}

  const Value& get_root() const { return root_; }
  const TrainerValues& get_trainer_values() const { return trainer_values_; }

  // Both return nullptr if the key is absent or null. consume_value() also marks `path`, with all
  // keys under it, as consumed.
  const Value* find_value(std::string_view path) const;
  const Value* consume_value(std::string_view path);

  // Consumes and parses a key for which "auto" selects the default. Returns std::nullopt if it is
  // absent or "auto".
  template <class T>
  std::optional<T> get_value(std::string_view path, Parser<T> parse) {
    const Value* value = consume_value(path);
    if (value == nullptr || is_auto(*value)) return std::nullopt;
    try {
      return parse(*value);
    } catch (const InvalidValueError& error) {
      throw_config_error(path, error.what());
    }
  }

  // Consumes and parses a key for which "auto" selects `trainer_value`, the member of TrainerValues
  // named `member_name`. Returns std::nullopt if it is absent.
  template <class T>
  std::optional<T> resolve_value(std::string_view path, Parser<T> parse,
                                 const std::optional<T>& trainer_value,
                                 std::string_view member_name) {
    const std::optional<T> literal = get_value(path, parse);
    if (literal && trainer_value && trainer_values_.binding && *literal != *trainer_value) {
      throw_config_error(
          path, fmt::format("the trainer's {} makes it {}. Make them equal, or write \"auto\".",
                            member_name, *trainer_value));
    }
    if (literal || find_value(path) == nullptr) return literal;
    if (!trainer_value) throw ConfigError("{}", format_unresolved_auto_error(path, member_name));
    resolved_auto_values_.push_back(fmt::format("{} = {}", path, *trainer_value));
    return trainer_value;
  }

  // Returns the error message for an "auto" at `path` whose TrainerValues member is empty.
  std::string format_unresolved_auto_error(std::string_view path,
                                           std::string_view member_name) const;

  // `reason` completes "<path> is <value>, but ...".
  [[noreturn]] void throw_config_error(std::string_view path, std::string_view reason) const;

  void add_note(std::string text) { notes_.push_back(std::move(text)); }
  std::vector<std::string> get_notes() const;

  bool is_consumed(std::string_view path) const { return consumed_paths_.contains(path); }
  // Returns the consumed names directly under `prefix`, including those that the file omits.
  std::vector<std::string_view> get_consumed_children(std::string_view prefix) const;

 private:
  std::string format_error(std::string_view path, std::string_view reason) const;

  const Value& root_;
  const Origin& origin_;
  const TrainerValues& trainer_values_;
  std::set<std::string, std::less<>> consumed_paths_;
  std::vector<std::string> resolved_auto_values_;
  std::vector<std::string> notes_;
};

// Parsers with a range check. They throw InvalidValueError.
double parse_non_negative(const Value& value);
double parse_ratio(const Value& value);
std::int64_t parse_count(const Value& value);
std::int64_t parse_positive_count(const Value& value);

}  // namespace shardline::config::deepspeed
