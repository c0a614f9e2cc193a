#pragma once

#include "engine/config/parsed_config.h"
#include "engine/config/yaml/value.h"

namespace shardline::config {

// Reads and validates the native config in `root`. Null selects the default of a key or a section.
// Throws ConfigError.
ParsedConfig read_config(const Value& root, const Origin& origin);

// Like read_config(), but keys that `overrides` omits keep their values from `base`.
ParsedConfig read_overrides(const ParsedConfig& base, const Value& overrides, const Origin& origin);

}  // namespace shardline::config
