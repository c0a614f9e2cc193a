#pragma once

#include "engine/config/config.h"
#include "engine/config/deepspeed/loop.h"

namespace shardline::config {

// A Config, plus the keys that its file sets and the settings for the training loop. The engine
// reads only the Config.
struct ParsedConfig : Config {
  std::vector<std::string> given;  // The top-level keys that the file sets, by their native names.
  // The elements of kOptimizerKeys that the file sets, in the order of kOptimizerKeys.
  std::vector<std::string> given_optimizer_keys;
  std::optional<deepspeed::LoopSettings> deepspeed;
};

// Both accept the native, DeepSpeed and accelerate formats. `trainer` resolves "auto" in the last
// two. They throw ConfigError, which names the file, the line, the key and the remedy.
ParsedConfig parse_file(const std::filesystem::path& file,
                        const std::optional<deepspeed::TrainerValues>& trainer = std::nullopt);
// `origin` is the file name in error messages, which omit line numbers if `yaml` is a single line.
ParsedConfig parse(std::string_view yaml, std::string_view origin = "config",
                   const std::optional<deepspeed::TrainerValues>& trainer = std::nullopt);

// Parses a value of `offload.device_memory`, such as "8GiB" or "50%". Throws ConfigError.
MemoryBudget parse_device_memory(std::string_view text);
// Parses a size, such as "24GB". Throws ConfigError, which starts with `name`.
Bytes parse_size_option(std::string_view name, std::string_view text);

// Returns `config` with the native keys in `yaml` overridden. Null resets a key or a section.
ParsedConfig apply_overrides(const ParsedConfig& config, std::string_view yaml,
                             std::string_view origin = "config");

}  // namespace shardline::config
