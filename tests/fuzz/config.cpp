// Every input either throws ConfigError or yields a config that round-trips through to_yaml().
#include "engine/config/parsed_config.h"

#include "tests/fuzz/target.h"

void fuzz_one_input(std::string_view input) {
  using namespace shardline;
  using config::deepspeed::TrainerValues;
  // accelerate's deepspeed_config_file would make the parser open a path that the fuzzer generated.
  if (input.find("_config_file") != std::string_view::npos) return;
  const TrainerValues values = {2, 4, DType::kFloat16, 1.0, 1e-4, {{0.9, 0.999}}, 1e-8, 0.0, 5, 50};
  for (const auto& trainer : {std::optional<TrainerValues>(), std::optional(values)}) {
    config::ParsedConfig parsed;
    try {
      parsed = config::parse(input, "config", trainer);
    } catch (const ConfigError&) {
      continue;
    }
    config::validate(parsed);
    const std::string yaml = config::to_yaml(parsed);
    SHARDLINE_CHECK(config::to_yaml(config::parse(yaml)) == yaml);
  }
}
