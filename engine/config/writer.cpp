#include <algorithm>

#include "engine/config/config.h"
#include "engine/config/schema.h"

namespace shardline::config {
namespace {

// Users expect to see zero.stage, and the default of weight_decay depends on optimizer.type.
bool is_always_written(const Key& key) {
  return key.get_name() == "zero.stage" || key.get_name() == "optimizer.weight_decay";
}

std::string get_indentation(std::string_view prefix) {
  std::string spaces(2 * std::count(prefix.begin(), prefix.end(), '.'), ' ');
  return spaces;
}

}  // namespace

// bind_keys() lists the keys of a section contiguously, so each section header is written once.
std::string to_yaml(const Config& config) {
  Config copy = config;
  Config default_config;
  const std::vector<Key> keys = bind_keys(copy);
  const std::vector<Key> default_keys = bind_keys(default_config);

  std::string yaml;
  std::string_view previous_name;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (keys[i].get_formatted_value() == default_keys[i].get_formatted_value() &&
        !is_always_written(keys[i])) {
      continue;
    }
    const std::string_view name = keys[i].get_name();
    for (auto dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
      if (previous_name.starts_with(name.substr(0, dot + 1))) continue;
      const std::string_view section = name.substr(0, dot);
      yaml += fmt::format("{}{}:\n", get_indentation(section), get_leaf_name(section));
    }
    yaml += fmt::format("{}{}: {}\n", get_indentation(name), get_leaf_name(name),
                        keys[i].get_formatted_value());
    previous_name = name;
  }
  return yaml;
}

}  // namespace shardline::config
