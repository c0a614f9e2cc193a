#include "engine/config/parsed_config.h"

#include <fstream>
#include <limits>
#include <sstream>

#include "engine/config/schema.h"
#include "tests/cpp/config/expect_error.h"

namespace shardline::config {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using tests::throws_with_message;

const std::filesystem::path kSourceDirectory = SHARDLINE_SOURCE_DIR;

std::vector<std::string> get_formatted_values(const Config& config) {
  Config copy = config;
  std::vector<std::string> values;
  for (const Key& key : bind_keys(copy)) values.push_back(key.get_formatted_value());
  return values;
}

TEST(Config, EmptyAndNullValuesSelectDefaults) {
  for (const char* yaml : {"", "{}", "# Only a comment.\n", "---\n", "zero:\noffload:\n",
                           R"({"schedule": {"total_steps": null}, "max_grad_norm": null})",
                           "{max_grad_norm: None, threads: auto, precision: auto}"}) {
    EXPECT_EQ(get_formatted_values(parse(yaml)), get_formatted_values(Config{})) << yaml;
  }
}

TEST(Config, ParsesKeysIntoFields) {
  const ParsedConfig config = parse(R"(
precision: FP16
zero: {stage: 3, units: [Block, "*.mlp"]}
optimizer: {type: Adam, lr: 1e-4, betas: [0.8, 0.95], eps: 1e-6, weight_decay: 0.1}
schedule: {type: cosine, warmup_steps: 010, total_steps: 1e4, min_lr_ratio: 0.25}
max_grad_norm: 2
loss_scale: {type: dynamic, initial: 1024, growth_interval: 50, minimum: 4}
offload: {optimizer: nvme, paths: [a, /b], host_memory: 8GiB, io: libaio}
reducer: {bucket_size: 1KiB}
threads: 6
timeout: 1h
)");
  EXPECT_EQ(config.precision, DType::kFloat16);
  EXPECT_EQ(config.zero.stage, 3);
  EXPECT_THAT(config.zero.units, ElementsAre("Block", "*.mlp"));
  EXPECT_EQ(config.optimizer.type, OptimizerType::kAdam);
  EXPECT_EQ(config.optimizer.defaults.lr, 1e-4);
  EXPECT_THAT(config.optimizer.defaults.betas, ElementsAre(0.8, 0.95));
  EXPECT_EQ(config.optimizer.defaults.eps, 1e-6);
  EXPECT_EQ(config.optimizer.defaults.weight_decay, 0.1);
  EXPECT_EQ(config.schedule.type, ScheduleType::kCosine);
  EXPECT_EQ(config.schedule.warmup_steps, 10);
  EXPECT_EQ(config.schedule.total_steps, 10'000);
  EXPECT_EQ(config.schedule.min_lr_ratio, 0.25);
  EXPECT_EQ(config.max_grad_norm, 2);
  EXPECT_EQ(config.loss_scale.type, LossScaleType::kDynamic);
  EXPECT_EQ(config.loss_scale.initial, 1024);
  EXPECT_EQ(config.loss_scale.growth_interval, 50);
  EXPECT_EQ(config.loss_scale.minimum, 4);
  EXPECT_EQ(config.offload.optimizer, Tier::kNvme);
  EXPECT_THAT(config.offload.paths, ElementsAre("a", "/b"));
  EXPECT_EQ(config.offload.host_memory, kGiB * 8);
  EXPECT_EQ(config.offload.io, IoBackendKind::kLibaio);
  EXPECT_EQ(to_string(config.offload.io), "libaio");
  EXPECT_EQ(config.reducer.bucket_size, kKiB);
  EXPECT_EQ(config.threads, 6);
  EXPECT_EQ(config.timeout, 1h);
  EXPECT_NO_THROW(validate(config));
}

TEST(Config, ParsesCompressionAndExpertKeys) {
  const ParsedConfig config = parse(R"(
optimizer: {moments: INT8}
offload: {gradient_log: off}
reducer:
  hook: {type: powersgd, rank: 8, start_step: 3, min_compression_rate: 1.5, error_feedback: false,
         warm_start: no}
experts: {parallel_size: 4, local_parameters: "*.experts.*"}
)");
  EXPECT_EQ(config.optimizer.moments, Moments::kInt8);
  EXPECT_FALSE(config.offload.gradient_log);
  const Hook& hook = config.reducer.hook;
  EXPECT_EQ(hook.type, HookType::kPowerSgd);
  EXPECT_EQ(hook.rank, 8);
  EXPECT_EQ(hook.start_step, 3);
  EXPECT_EQ(hook.min_compression_rate, 1.5);
  EXPECT_FALSE(hook.error_feedback);
  EXPECT_FALSE(hook.warm_start);
  EXPECT_EQ(config.experts.parallel_size, 4);
  EXPECT_THAT(config.experts.local_parameters, ElementsAre("*.experts.*"));

  expect_config_error("optimizer: {moments: int4}", "fp32 or int8");
  expect_config_error("offload: {gradient_log: 4}", "true or false");
  expect_config_error("reducer: {hook: {type: powersgd, rank: 257}}", "from 1 to 256");
  expect_config_error("reducer: {hook: {type: fp16, rank: 4}}", "the fp16 hook does not use it");
  expect_config_error("experts: {parallel_size: 0}", "1 or more");
}

TEST(Config, AcceptsHookTypeAsShorthand) {
  EXPECT_EQ(parse("reducer: {hook: fp16}").reducer.hook.type, HookType::kFloat16);
  expect_config_error("reducer: {hook: power_sgd}", "reducer.hook.type", "Did you mean powersgd?");
}

TEST(Config, RoundTripsThroughYaml) {
  const ParsedConfig config = parse(R"(
device: cuda
precision: fp16
zero: {stage: 3, units: ["*.a", "b: \"c\" \\ # \t é"]}
optimizer: {type: adam, lr: 0.30000000000000004, betas: [0, 0.5], eps: 1e-30, weight_decay: 0.02,
            moments: int8}
schedule: {type: cosine, warmup_steps: 9, total_steps: 5, min_lr_ratio: 0.1, warmup_min_ratio: 0.2,
           warmup_shape: log, convention: deepspeed}
max_grad_norm: 2
loss_scale: {type: dynamic, initial: 8, growth_interval: 5, minimum: 2, growth_delay: 1,
             hysteresis: 3, consecutive_hysteresis: true, stop_at_minimum: true}
offload: {optimizer: nvme, parameters: cpu, host_memory: 8GB, io: threads, overlap: false,
          device_memory: 12.5 %, device_update_fraction: 0.25,
          paths: /a/path/that/is/longer/than/the/sixty/letters/that/a/message/would/show,
          gradient_log: false, pin_memory: false}
reducer:
  bucket_size: 3MiB
  hook: {type: powersgd, rank: 8, start_step: 3, min_compression_rate: 1, error_feedback: false,
         warm_start: false}
experts: {parallel_size: 4, local_parameters: [x]}
keep_in_fp32_modules: [router]
graphs: true
trace: t.json
threads: 3
timeout: 1.5s
)");
  const std::vector<std::string> defaults = get_formatted_values(Config{});
  EXPECT_THAT(get_formatted_values(config), testing::Pointwise(testing::Ne(), defaults))
      << "Set every key.";

  const ParsedConfig copy = parse(to_yaml(config));
  EXPECT_EQ(get_formatted_values(copy), get_formatted_values(config));
  EXPECT_EQ(copy.zero.units, config.zero.units);
  EXPECT_EQ(copy.offload.paths, config.offload.paths);
  EXPECT_EQ(copy.offload.host_memory, config.offload.host_memory);
  EXPECT_EQ(copy.offload.device_memory.value_or(Bytes()).get_size(kGiB * 8), kGiB);
  EXPECT_EQ(copy.offload.device_update_fraction, 0.25);
  EXPECT_EQ(get_formatted_values(parse(to_yaml(Config{}))), defaults);
  EXPECT_EQ(to_yaml(parse("{optimizer: {type: adam, weight_decay: 0.01}, reducer: {hook: bf16}}")),
            "zero:\n  stage: 2\noptimizer:\n  type: adam\n  weight_decay: 0.01\n"
            "reducer:\n  hook:\n    type: bf16\n");
}

TEST(Config, OverridesMergeSectionsAndNullResets) {
  const ParsedConfig base = parse("{optimizer: {lr: 0.5}, schedule: {warmup_steps: 3}}");
  const ParsedConfig config =
      apply_overrides(base, "{optimizer: {eps: 0.25}, schedule: null, threads: 2}");
  EXPECT_EQ(config.optimizer.defaults.lr, 0.5);
  EXPECT_EQ(config.optimizer.defaults.eps, 0.25);
  EXPECT_EQ(config.schedule.warmup_steps, 0);
  EXPECT_THAT(base.given, ElementsAre("optimizer", "schedule"));
  EXPECT_THAT(config.given, ElementsAre("optimizer", "threads"));
  EXPECT_THAT([&] { apply_overrides(base, "threads: 0"); },
              throws_with_message<ConfigError>("threads"));
}

TEST(Config, ParsesSingleLineJsonFromPythonDict) {
  const ParsedConfig config =
      parse(R"({"optimizer": {"lr": "1e-4"}, "offload": {"paths": "swap"}})");
  EXPECT_EQ(config.optimizer.defaults.lr, 1e-4);
  EXPECT_THAT(config.offload.paths, ElementsAre("swap"));
  expect_config_error(R"({"threads": true})", "a.yaml: threads is \"true\"", "auto");
}

TEST(Config, AdamWeightDecayDefaultsToZero) {
  EXPECT_EQ(parse("optimizer: {type: adamw}").optimizer.defaults.weight_decay, 0.01);
  EXPECT_EQ(parse("optimizer: {type: adam}").optimizer.defaults.weight_decay, 0);
  EXPECT_EQ(parse("optimizer: {weight_decay: 0.01, type: adam}").optimizer.defaults.weight_decay,
            0.01);
}

TEST(Config, InvalidValueErrorNamesLocationAndRemedy) {
  expect_config_error("offload:\n  optimizer: nvm\n",
                      "a.yaml:2: offload.optimizer is \"nvm\", but must be none, cpu or nvme. "
                      "Did you mean nvme?");
  expect_config_error("zero: {stage: 4}", "zero.stage is \"4\"", "0, 1, 2 or 3");
  expect_config_error("zero: {units: [A, {b: c}]}", "zero.units", "a map is not a name");
  expect_config_error("optimizer: {lr: -1}", "optimizer.lr", "0 or more");
  expect_config_error("optimizer: {lr: [1]}", "optimizer.lr is [\"1\"]");
  expect_config_error("optimizer: {betas: [0.9]}", "optimizer.betas", "two numbers");
  expect_config_error("optimizer: {betas: [0.9, 1]}", "optimizer.betas", "below 1");
  expect_config_error("schedule: {warmup_steps: -1}", "schedule.warmup_steps");
  expect_config_error("schedule: {type: linear, total_steps: 9, min_lr_ratio: 2}", "from 0 to 1");
  expect_config_error("max_grad_norm: 0", "omit the key");
  expect_config_error("loss_scale: {initial: 0}", "loss_scale.initial", "above 0");
  expect_config_error("loss_scale: {growth_interval: 0}", "loss_scale.growth_interval");
  expect_config_error("offload: {paths: [~]}", "put ~ in quotes");
  expect_config_error("offload: {optimizer: cpu, host_memory: 0}", "offload.host_memory");
  expect_config_error("reducer: {bucket_size: 32}", "at least 1 KiB");
  expect_config_error("timeout: 0", "from 1ms to 500h");
}

TEST(Config, SuggestsClosestMatchForUnknownKey) {
  expect_config_error("zero:\n  stgae: 3\n", "a.yaml:2: \"zero.stgae\" is \"3\"",
                      "mean zero.stage?");
  expect_config_error("optimiser: {lr: 1}", "Did you mean optimizer?");
  expect_config_error("schedule: {warmup: 5}", "Did you mean schedule.warmup_steps?");
  expect_config_error("lr: 1e-4", "optimizer.lr", "optimizer: {lr: ...}");
  expect_config_error("optimizer: {max_grad_norm: 1}", "max_grad_norm: ... at the top level");
  expect_config_error("zero: {offload: {io: auto}}", "offload: ... at the top level");
  expect_config_error("schedule.type: cosine", "schedule: {type: ...}");
  expect_config_error("optimizer: {nesterov: null}",
                      "type, lr, betas, eps, weight_decay and moments");
  expect_config_error("zero: {stage:3}", "space after the colon");
}

TEST(Config, SuggestsNestedSyntaxForScalarSection) {
  expect_config_error("zero: 3", "zero is \"3\"", "zero: {stage: \"3\"}");
  expect_config_error("offload: cpu", "offload: {optimizer: \"cpu\"}");
  expect_config_error("optimizer: [adam]", "type, lr, betas");
  expect_config_error("train.yaml", "the config is \"train.yaml\"", "must be a map");
}

TEST(Config, RequiresDependentKeys) {
  expect_config_error("threads: 1\noffload:\n  optimizer: nvme\n", "a.yaml:2: offload.paths");
  expect_config_error("schedule: {type: cosine}", "schedule.total_steps", "cosine");
  expect_config_error("schedule: {type: linear, warmup_steps: 5, total_steps: 5}",
                      "warmup_steps (5)");
  expect_config_error("loss_scale: {initial: 0.5}", "loss_scale.minimum is 1 by default", "(0.5)");
  EXPECT_NO_THROW(parse("loss_scale: {type: fixed, initial: 0.5}"));
}

TEST(Config, RejectsUnusedKeysEvenWithDefaultValues) {
  expect_config_error("schedule: {total_steps: 100}", "schedule.total_steps", "linear or cosine");
  expect_config_error("schedule: {min_lr_ratio: 0}", "schedule.min_lr_ratio", "Remove it");
  expect_config_error("schedule: {warmup_shape: log}", "there is no warm-up");
  expect_config_error("loss_scale: {type: fixed, hysteresis: 2}", "loss_scale.hysteresis");
  expect_config_error("loss_scale: {type: none, initial: 65536}", "loss_scale.initial",
                      "Remove it");
  expect_config_error("loss_scale: {type: fixed, minimum: 1}", "loss_scale.minimum", "fixed");
  expect_config_error("loss_scale: {type: fixed, growth_interval: 9}",
                      "loss_scale.growth_interval");
  expect_config_error("{precision: bf16, loss_scale: {initial: 8}}", "without fp16 parameters");
  expect_config_error("offload: {device_memory: 1GiB}", "offload.device_memory", "cpu or nvme");
  expect_config_error("offload: {optimizer: cpu, device_memory: 101%}", "device_memory", "100%");
  expect_config_error("offload: {optimizer: cpu, device_memory: 0.8}", "device_memory", "80%");
  expect_config_error("offload: {optimizer: cpu, host_memory: 0%}", "host_memory", "above 0");
  expect_config_error("offload: {device_update_fraction: 2}", "device_update_fraction", "0 to 1");
  expect_config_error("offload: {host_memory: 1GiB}", "offload.host_memory", "cpu or nvme");
}

TEST(Config, AcceptsOffloadOptionsForEveryTier) {
  for (const char* tier : {"none", "cpu", "nvme"}) {
    EXPECT_NO_THROW(parse(fmt::format("offload: {{optimizer: {}, paths: a, io: threads}}", tier)));
  }
}

TEST(Config, ValidatesValuesSetInCode) {
  EXPECT_NO_THROW(validate(Config{}));
  const auto expect_invalid = [](const Config& config, const char* fragment) {
    EXPECT_THAT([&] { validate(config); }, throws_with_message<ConfigError>(fragment));
  };
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  expect_invalid({.zero = {.stage = -1}}, "zero.stage is -1, but must be 0, 1, 2 or 3.");
  expect_invalid({.schedule = {.total_steps = 9}}, "schedule.total_steps is 9");
  expect_invalid({.max_grad_norm = kNan}, "max_grad_norm is nan");
  expect_invalid({.offload = {.optimizer = Tier::kNvme}}, "offload.paths is []");

  EXPECT_NO_THROW(validate(Hyperparameters{.lr = 0, .betas = {0, 0}, .eps = 0}, "group 1"));
  EXPECT_THAT([] { validate(Hyperparameters{.lr = kNan}, "group 1"); },
              throws_with_message<ConfigError>("group 1: lr is nan"));
}

TEST(Config, LoadsEveryBundledConfig) {
  int file_count = 0;
  for (const auto& file : std::filesystem::directory_iterator(kSourceDirectory / "configs")) {
    EXPECT_NO_THROW(validate(load(file.path()))) << file.path();
    ++file_count;
  }
  EXPECT_GT(file_count, 0);
}

TEST(Config, RecordsGivenOptimizerKeys) {
  EXPECT_THAT(parse("optimizer: {moments: int8, lr: null}").given_optimizer_keys, ElementsAre());
  const ParsedConfig config = parse("optimizer: {eps: 1e-8, type: adam, moments: int8}");
  EXPECT_THAT(config.given_optimizer_keys, ElementsAre("type", "eps"));

  const auto get_keys_after_overrides = [&](std::string_view overrides) {
    return apply_overrides(config, overrides).given_optimizer_keys;
  };
  EXPECT_THAT(get_keys_after_overrides("threads: 1"), ElementsAre("type", "eps"));
  EXPECT_THAT(get_keys_after_overrides("optimizer: {moments: fp32}"), ElementsAre("type", "eps"));
  EXPECT_THAT(get_keys_after_overrides("optimizer: {lr: 1e-3, eps: null}"),
              ElementsAre("type", "lr"));
  EXPECT_THAT(get_keys_after_overrides("optimizer: null"), ElementsAre());
}

TEST(Config, DocumentsEveryKey) {
  std::ostringstream manual;
  manual << std::ifstream(kSourceDirectory / "docs/configuration.md").rdbuf();
  Config config;
  for (const Key& key : bind_keys(config)) {
    EXPECT_NE(manual.str().find(fmt::format("\n| `{}` |", key.get_name())), std::string::npos)
        << key.get_name();
  }
}

}  // namespace
}  // namespace shardline::config
