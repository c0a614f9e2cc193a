#pragma once

#include <optional>

#include "engine/config/parsed_config.h"
#include "engine/config/yaml/value.h"

namespace shardline::config::deepspeed {

// Whether `root` has keys that only DeepSpeed uses, and is not a native config with a wrong key.
bool is_deepspeed_config(const Value& root);

// The settings that accelerate adds to a DeepSpeed config. `precision` resolves "auto", and applies
// if the file sets no precision.
struct LauncherValues {
  std::optional<DType> precision;
};

// Translates `root` to a validated config with the same behaviour as DeepSpeed. An empty `trainer`
// means that the caller uses Engine directly, and the notes then list the settings that Engine does
// not apply. Throws ConfigError.
ParsedConfig import_config(const Value& root, const Origin& origin,
                           const std::optional<TrainerValues>& trainer,
                           const std::optional<LauncherValues>& launcher = std::nullopt);

}  // namespace shardline::config::deepspeed
