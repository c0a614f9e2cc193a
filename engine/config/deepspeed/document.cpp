#include "engine/config/deepspeed/document.h"

#include "base/strings.h"

namespace shardline::config::deepspeed {
namespace {

// Returns a typical key of `block`. `requested_key` may belong to an unsupported feature.
std::string_view get_example_key(std::string_view block, std::string_view requested_key) {
  if (block == "zero_optimization") return "stage";
  if (block.starts_with("zero_optimization.offload")) return "device";
  return block.ends_with("16") ? "enabled" : requested_key;
}

}  // namespace

bool is_auto(const Value& value) {
  return to_lowercase(value.text) == "auto";
}

const Value* Document::find_value(std::string_view path) const {
  const std::size_t dot = path.rfind('.');
  const Value* section = dot == std::string_view::npos ? &root_ : find_value(path.substr(0, dot));
  if (section == nullptr) return nullptr;
  const std::string_view name = path.substr(dot + 1);
  if (section->kind != Value::Kind::kMap) {
    const std::string_view block = path.substr(0, dot);
    throw_config_error(
        block, fmt::format("must be a map, as in {{\"{}\": ...}}.", get_example_key(block, name)));
  }
  const Value* value = section->find(name);
  return value == nullptr || value->kind == Value::Kind::kNull ? nullptr : value;
}

const Value* Document::consume_value(std::string_view path) {
  consumed_paths_.emplace(path);
  return find_value(path);
}

std::string Document::format_unresolved_auto_error(std::string_view path,
                                                   std::string_view member_name) const {
  return format_error(path,
                      fmt::format("no trainer supplies its value. Write the value in the file, "
                                  "or load the file with TrainerValues({}=...).",
                                  member_name));
}

void Document::throw_config_error(std::string_view path, std::string_view reason) const {
  throw ConfigError("{}", format_error(path, reason));
}

std::string Document::format_error(std::string_view path, std::string_view reason) const {
  const Value* value = find_value(path);
  return fmt::format(
      "{}: {} is {}, but {}", origin_.format_location(value != nullptr ? value->line : 0),
      escape_string(path), value != nullptr ? describe_value(*value) : "not set", reason);
}

std::vector<std::string> Document::get_notes() const {
  std::vector<std::string> notes = notes_;
  if (!resolved_auto_values_.empty()) {
    notes.insert(notes.begin(), fmt::format("Resolved \"auto\" values: {}.",
                                            fmt::join(resolved_auto_values_, ", ")));
  }
  return notes;
}

std::vector<std::string_view> Document::get_consumed_children(std::string_view prefix) const {
  std::vector<std::string_view> names;
  for (const std::string_view path : consumed_paths_) {
    if (!path.starts_with(prefix)) continue;
    const std::string_view suffix = path.substr(prefix.size());
    const std::string_view name = suffix.substr(0, suffix.find('.'));
    if (names.empty() || names.back() != name) names.push_back(name);
  }
  return names;
}

double parse_non_negative(const Value& value) {
  const double number = parse_double(value);
  if (number < 0) throw InvalidValueError("must be 0 or more.");
  return number;
}

double parse_ratio(const Value& value) {
  const double number = parse_double(value);
  if (number < 0 || number > 1) throw InvalidValueError("must be from 0 to 1.");
  return number;
}

std::int64_t parse_count(const Value& value) {
  const std::int64_t count = parse_int64(value);
  if (count < 0) throw InvalidValueError("must be 0 or more.");
  return count;
}

std::int64_t parse_positive_count(const Value& value) {
  const std::int64_t count = parse_int64(value);
  if (count < 1) throw InvalidValueError("must be 1 or more.");
  return count;
}

}  // namespace shardline::config::deepspeed
