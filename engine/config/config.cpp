#include "engine/config/config.h"

#include "base/error.h"
#include "engine/config/deepspeed/accelerate.h"
#include "engine/config/deepspeed/import.h"
#include "engine/config/reader.h"
#include "engine/config/schema.h"

namespace shardline::config {
namespace {

ParsedConfig parse_any_format(std::string_view text, const Origin& origin,
                              const std::optional<deepspeed::TrainerValues>& trainer) {
  const Value root = parse_document(text, origin);
  if (deepspeed::is_accelerate_config(root)) {
    return deepspeed::import_accelerate_config(root, origin, trainer);
  }
  if (deepspeed::is_deepspeed_config(root)) return deepspeed::import_config(root, origin, trainer);
  return read_config(root, origin);
}

Origin make_origin(std::string_view yaml, std::string_view name) {
  return {.name = std::string(name),
          .has_line_numbers = yaml.find('\n') < yaml.find_last_not_of("\r\n")};
}

template <class T>
T parse_scalar(std::string_view name, std::string_view text, T (*parse_value)(const Value&)) {
  const Value value = {.kind = Value::Kind::kScalar, .text = std::string(text)};
  try {
    return parse_value(value);
  } catch (const InvalidValueError& error) {
    throw ConfigError("{} is {}, but {}", name, describe_value(value), error.what());
  }
}

}  // namespace

Config load(const std::filesystem::path& file) {
  return parse_file(file);
}

ParsedConfig parse_file(const std::filesystem::path& file,
                        const std::optional<deepspeed::TrainerValues>& trainer) {
  return parse_any_format(read_file(file), {.name = file.string()}, trainer);
}

ParsedConfig parse(std::string_view yaml, std::string_view origin,
                   const std::optional<deepspeed::TrainerValues>& trainer) {
  return parse_any_format(yaml, make_origin(yaml, origin), trainer);
}

ParsedConfig apply_overrides(const ParsedConfig& config, std::string_view yaml,
                             std::string_view origin) {
  const Origin source = make_origin(yaml, origin);
  return read_overrides(config, parse_document(yaml, source), source);
}

MemoryBudget parse_device_memory(std::string_view text) {
  return parse_scalar("offload.device_memory", text, parse_memory_budget);
}

Bytes parse_size_option(std::string_view name, std::string_view text) {
  return parse_scalar(name, text, parse_size);
}

void validate(const Config& config) {
  Config copy = config;
  Config default_config;
  const std::vector<Key> keys = bind_keys(copy);
  const std::vector<Key> default_keys = bind_keys(default_config);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    // In code, a key counts as set when it differs from its default.
    const std::string& reason = keys[i].get_validation_error(keys[i].get_formatted_value() !=
                                                             default_keys[i].get_formatted_value());
    if (reason.empty()) continue;
    throw ConfigError("{} is {}, but {}", keys[i].get_name(), keys[i].get_formatted_value(),
                      reason);
  }
}

void validate(const Hyperparameters& values, std::string_view owner) {
  Hyperparameters copy = values;
  for (const Key& key : bind_keys(copy)) {
    const std::string& reason = key.get_validation_error(/*is_set=*/true);
    if (reason.empty()) continue;
    throw ConfigError("{}: {} is {}, but {}", owner, get_leaf_name(key.get_name()),
                      key.get_formatted_value(), reason);
  }
}

}  // namespace shardline::config
