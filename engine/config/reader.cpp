#include "engine/config/reader.h"

#include <algorithm>
#include <map>

#include "engine/config/schema.h"

namespace shardline::config {
namespace {

using Kind = Value::Kind;

// Returns "zero: {stage: 3}" for the name "zero.stage" and the value "3".
std::string format_nested_yaml(std::string_view name, std::string_view value) {
  const std::size_t dot = name.find('.');
  if (dot == std::string_view::npos) return fmt::format("{}: {}", name, value);
  return fmt::format("{}: {{{}}}", name.substr(0, dot),
                     format_nested_yaml(name.substr(dot + 1), value));
}

class Reader {
 public:
  explicit Reader(const Origin& origin) : origin_(origin) {}
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  ParsedConfig read(const Value& root) {
    read_section(root, "");
    if (config_.optimizer.type == OptimizerType::kAdam &&
        !explicit_values_.contains("optimizer.weight_decay")) {
      config_.optimizer.defaults.weight_decay = 0;
    }
    for (const Key& key : bind_keys(config_)) validate_key(key);
    for (const Value& entry : root.items) {
      if (entry.kind != Kind::kNull) config_.given.push_back(entry.key);
    }
    return config_;
  }

 private:
  void read_section(const Value& section, const std::string& prefix) {
    if (section.kind == Kind::kNull) return;
    const std::vector<std::string_view> names = get_child_names(prefix);
    explicit_values_[prefix] = &section;
    if (section.kind != Kind::kMap) {
      const Key* first_key = find_key(prefix + std::string(names.front()));
      if (first_key == nullptr || !first_key->is_shorthand()) {
        throw_invalid_section_error(section, prefix);
      }
      return read_key(*first_key, section);
    }
    for (const Value& entry : section.items) {
      if (std::count(names.begin(), names.end(), entry.key) == 0) {
        throw_unknown_key_error(entry, prefix);
      }
      if (const Key* key = find_key(prefix + entry.key)) {
        read_key(*key, entry);
      } else {
        read_section(entry, prefix + entry.key + '.');
      }
    }
  }

  void read_key(const Key& key, const Value& value) {
    if (value.kind == Kind::kNull) return;
    explicit_values_[std::string(key.get_name())] = &value;
    try {
      key.read_value(value);
    } catch (const InvalidValueError& error) {
      throw_config_error(value.line, key.get_name(), describe_value(value), error.what());
    }
  }

  void validate_key(const Key& key) const {
    const Value* value = find_explicit_value(key.get_name());
    const std::string& reason = key.get_validation_error(value != nullptr);
    if (reason.empty()) return;
    if (value != nullptr) {
      throw_config_error(value->line, key.get_name(), describe_value(*value), reason);
    }
    const Value* section = find_explicit_value(get_key_prefix(key.get_name()));
    throw_config_error(section != nullptr ? section->line : 0, key.get_name(),
                       key.get_formatted_value() + " by default", reason);
  }

  [[noreturn]] void throw_config_error(int line, std::string_view name, std::string_view value,
                                       std::string_view reason) const {
    throw ConfigError("{}: {} is {}, but {}", origin_.format_location(line), name, value, reason);
  }

  [[noreturn]] void throw_invalid_section_error(const Value& value,
                                                const std::string& prefix) const {
    const std::vector<std::string_view> names = get_child_names(prefix);
    std::string hint;
    if (value.text.find(':') != std::string::npos) hint = " Put a space after the colon.";
    if (const Key* key = find_key(prefix + std::string(names.front()))) {
      try {
        key->read_value(value);
        hint = fmt::format(" Did you mean {}?",
                           format_nested_yaml(key->get_name(), describe_value(value)));
      } catch (const InvalidValueError&) {  // NOLINT(bugprone-empty-catch): no suggestion.
      }
    }
    throw_config_error(value.line,
                       prefix.empty() ? "the config" : prefix.substr(0, prefix.size() - 1),
                       describe_value(value),
                       fmt::format("must be a map with keys among {}.{}",
                                   join_with_conjunction(names, "and"), hint));
  }

  [[noreturn]] void throw_unknown_key_error(const Value& entry, const std::string& prefix) const {
    throw ConfigError("{}: {} is {}, but there is no such key. {}",
                      origin_.format_location(entry.line), quote_string(prefix + entry.key),
                      describe_value(entry), suggest_key(entry.key, prefix));
  }

  // Prefers a correct name in the wrong section to a typo, and a typo to a combination of both.
  std::string suggest_key(std::string_view name, const std::string& prefix) const {
    if (name.find(':') != std::string_view::npos) return "Put a space after the colon.";
    const std::vector<std::string_view> siblings = get_child_names(prefix);
    std::vector<std::string_view> all_names = get_child_names("");
    for (const Key& key : keys_) all_names.push_back(get_leaf_name(key.get_name()));

    const auto sibling_match = find_closest_match(name, siblings);
    const auto global_match = find_closest_match(get_leaf_name(name), all_names);
    if (sibling_match && global_match != get_leaf_name(name)) {
      return fmt::format("Did you mean {}{}?", prefix, *sibling_match);
    }
    if (global_match) return suggest_key_location(*global_match, get_key_prefix(name));
    return fmt::format("The keys here are {}.", join_with_conjunction(siblings, "and"));
  }

  // Lists the section and the keys named `leaf_name`, and shows how to nest the first. If a key
  // with `likely_prefix` exists, lists only that key.
  std::string suggest_key_location(std::string_view leaf_name,
                                   std::string_view likely_prefix) const {
    std::vector<std::string_view> names;
    if (!get_child_names(fmt::format("{}.", leaf_name)).empty()) names.push_back(leaf_name);
    for (const Key& key : keys_) {
      if (get_leaf_name(key.get_name()) == leaf_name) names.push_back(key.get_name());
    }
    if (const Key* key = find_key(fmt::format("{}{}", likely_prefix, leaf_name))) {
      names = {key->get_name()};
    }
    return fmt::format("Did you mean {}, as in {} at the top level?",
                       join_with_conjunction(names, "or"),
                       format_nested_yaml(names.front(), "..."));
  }

  // Returns the unqualified names of the keys and sections directly under `prefix`.
  std::vector<std::string_view> get_child_names(std::string_view prefix) const {
    std::vector<std::string_view> names;
    for (const Key& key : keys_) {
      if (!key.get_name().starts_with(prefix)) continue;
      const std::string_view suffix = key.get_name().substr(prefix.size());
      const std::string_view name = suffix.substr(0, suffix.find('.'));
      if (std::count(names.begin(), names.end(), name) == 0) names.push_back(name);
    }
    return names;
  }

  const Key* find_key(std::string_view name) const {
    const auto key = std::find_if(keys_.begin(), keys_.end(), [&](const Key& candidate) {
      return candidate.get_name() == name;
    });
    return key == keys_.end() ? nullptr : &*key;
  }

  const Value* find_explicit_value(std::string_view name) const {
    const auto entry = explicit_values_.find(name);
    return entry == explicit_values_.end() ? nullptr : entry->second;
  }

  const Origin& origin_;
  ParsedConfig config_;
  const std::vector<Key> keys_ = bind_keys(config_);
  // The values that the document sets: keys by name, and sections by prefix.
  std::map<std::string, const Value*, std::less<>> explicit_values_;
};

void clear_line_numbers(Value& value) {
  value.line = 0;
  for (Value& item : value.items) clear_line_numbers(item);
}

// Merges maps recursively. Any other value in `overrides` replaces the one in `base`.
void merge_values(Value& base, const Value& overrides) {
  if (base.kind != Kind::kMap || overrides.kind != Kind::kMap) {
    base = overrides;
    return;
  }
  for (const Value& override_entry : overrides.items) {
    const auto entry = std::find_if(base.items.begin(), base.items.end(), [&](const Value& item) {
      return item.key == override_entry.key;
    });
    entry == base.items.end() ? base.items.push_back(override_entry)
                              : merge_values(*entry, override_entry);
  }
}

// Returns the optimizer keys that are set after `overrides` is applied to a config that sets
// `previous_keys`.
std::vector<std::string> merge_optimizer_keys(const std::vector<std::string>& previous_keys,
                                              const Value& overrides) {
  const Value* section = overrides.find("optimizer");
  if (section == nullptr) return previous_keys;
  if (section->kind == Kind::kNull) return {};
  std::vector<std::string> keys;
  for (const std::string_view key : kOptimizerKeys) {
    const Value* value = section->find(key);
    const bool was_set =
        std::find(previous_keys.begin(), previous_keys.end(), key) != previous_keys.end();
    if (value != nullptr ? value->kind != Kind::kNull : was_set) keys.emplace_back(key);
  }
  return keys;
}

}  // namespace

ParsedConfig read_overrides(const ParsedConfig& base, const Value& overrides,
                            const Origin& origin) {
  Value tree = parse_document(to_yaml(base), origin);
  clear_line_numbers(tree);
  merge_values(tree, overrides);
  ParsedConfig config = read_config(tree, origin);
  config.deepspeed = base.deepspeed;
  config.given_optimizer_keys = merge_optimizer_keys(base.given_optimizer_keys, overrides);
  config.given = base.given;
  for (const Value& override_entry : overrides.items) {
    std::erase(config.given, override_entry.key);
    if (override_entry.kind != Kind::kNull) config.given.push_back(override_entry.key);
  }
  return config;
}

ParsedConfig read_config(const Value& root, const Origin& origin) {
  ParsedConfig config = Reader(origin).read(root);
  config.given_optimizer_keys = merge_optimizer_keys({}, root);
  return config;
}

}  // namespace shardline::config
