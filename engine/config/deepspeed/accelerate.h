#pragma once

#include <optional>

#include "engine/config/parsed_config.h"
#include "engine/config/yaml/value.h"

// The YAML that `accelerate config` writes.
namespace shardline::config::deepspeed {

bool is_accelerate_config(const Value& root);

// Also reads the file that deepspeed_config_file refers to, if that is set. Throws ConfigError.
ParsedConfig import_accelerate_config(const Value& root, const Origin& origin,
                                      const std::optional<TrainerValues>& trainer);

}  // namespace shardline::config::deepspeed
