#include <fstream>

#include <fmt/format.h>

#include "tests/cpp/config/expect_error.h"
#include "tests/cpp/support/temporary_directory.h"

namespace shardline::config::deepspeed {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using tests::throws_with_message;

std::string make_config_text(std::string_view entries) {
  return fmt::format("{{train_micro_batch_size_per_gpu: 2, {}}}", entries);
}

ParsedConfig import_entries(std::string_view entries, const TrainerValues& trainer = {}) {
  return parse(make_config_text(entries), "a.json", trainer);
}

std::string join_notes(const ParsedConfig& config) {
  return fmt::format("{}", fmt::join(config.deepspeed->notes, "\n"));
}

constexpr std::string_view kAllAuto = R"({
  "train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto",
  "gradient_accumulation_steps": "auto", "gradient_clipping": "auto",
  "fp16": {"enabled": "auto", "loss_scale": 0}, "bf16": {"enabled": "auto"},
  "optimizer": {"type": "AdamW",
                "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
  "scheduler": {"type": "WarmupDecayLR",
                "params": {"warmup_min_lr": "auto", "warmup_max_lr": "auto",
                           "warmup_num_steps": "auto", "total_num_steps": "auto"}},
  "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"}
})";

const TrainerValues kTrainer = {2, 4, DType::kBFloat16, 0.5, 0.25, {{0.5, 0.75}}, 0.125, 0.1,
                                7, 70};

TEST(DeepSpeed, OptimizerBlockSetsAllOptimizerKeys) {
  EXPECT_THAT(import_entries("optimizer: {type: Adam}").given_optimizer_keys,
              ElementsAre("type", "lr", "betas", "eps", "weight_decay"));
  EXPECT_THAT(
      import_entries("optimizer: {type: Adam}", {.replaces_optimizer = true}).given_optimizer_keys,
      ElementsAre());
  EXPECT_THAT(
      import_entries("shardline: {optimizer: {moments: int8, eps: 1}}").given_optimizer_keys,
      ElementsAre("eps"));
}

TEST(DeepSpeed, TranslatesKeepInFp32Modules) {
  const ParsedConfig config =
      import_entries("data_types: {keep_in_fp32_modules: [router, 'h.*.norm']}");
  EXPECT_THAT(config.keep_in_fp32_modules, ElementsAre("router", "h.*.norm"));
  EXPECT_THAT(join_notes(config), AllOf(HasSubstr("extends"), Not(HasSubstr("Superseded"))));
  EXPECT_EQ(apply_overrides(config, "threads: 1").keep_in_fp32_modules,
            config.keep_in_fp32_modules);
  EXPECT_THAT(import_entries("data_types: {keep_in_fp32_modules: auto}").keep_in_fp32_modules,
              ElementsAre());
  expect_config_error(make_config_text("data_types: {keep_in_fp32_modules: router}"),
                      "list of name patterns");
  expect_config_error(make_config_text("keep_in_fp32_modules: [router]"), "native key");
  expect_config_error("keep_in_fp32_modules: ['']", "is not a name");
}

TEST(DeepSpeed, AppliesDeepSpeedDefaults) {
  const ParsedConfig config = import_entries("optimizer: {type: Adam}");
  EXPECT_EQ(to_yaml(config), to_yaml(parse("{precision: fp32, zero: {stage: 0}, max_grad_norm: 1, "
                                           "optimizer: {type: adamw, weight_decay: 0}}")));
  EXPECT_THAT(join_notes(config), HasSubstr("gradient_clipping is not set, so it is 1.0"));
  EXPECT_THAT(config.given, AllOf(Contains("optimizer"), Not(Contains("schedule")),
                                  Not(Contains("max_grad_norm"))));
  EXPECT_EQ(import_entries("gradient_clipping: 0").max_grad_norm, std::nullopt);
}

TEST(DeepSpeed, DecayIsCoupledOnlyForAdamWithoutAdamWMode) {
  const auto import_optimizer = [](std::string_view type, std::string_view params) {
    return import_entries(fmt::format("optimizer: {{type: {}, params: {{{}}}}}", type, params))
        .optimizer;
  };
  EXPECT_EQ(import_optimizer("adam", "adam_w_mode: false").type, OptimizerType::kAdam);
  EXPECT_EQ(import_optimizer("AdamW", "adam_w_mode: false").type, OptimizerType::kAdamW);
  EXPECT_EQ(import_optimizer("' ADAM '", "adam_w_mode: false").type, OptimizerType::kAdam);
  EXPECT_EQ(import_optimizer("AdamW", "torch_adam: true").defaults.weight_decay, 0.01);
  EXPECT_EQ(import_optimizer("Adam", "torch_adam: true, adam_w_mode: false").defaults.weight_decay,
            0);
}

TEST(DeepSpeed, TranslatesStageAndOffloadKeys) {
  const ParsedConfig config = import_entries(R"(zero_optimization: {
      stage: 3, stage3_gather_fp16_weights_on_model_save: true, cpu_offload: true,
      offload_param: {device: nvme, nvme_path: /a, pin_memory: false}},
      shardline: {offload: {host_memory: 1GiB}})");
  EXPECT_EQ(config.offload.optimizer, Tier::kRam);
  EXPECT_EQ(config.offload.parameters, Tier::kNvme);
  EXPECT_THAT(config.offload.paths, ElementsAre("/a"));
  EXPECT_EQ(config.offload.host_memory, kGiB);
  EXPECT_TRUE(config.deepspeed->gathers_on_save);
  EXPECT_FALSE(config.offload.pin_memory);

  EXPECT_THAT(
      join_notes(import_entries("zero_optimization: {stage: 2, offload_param: {device: cpu}}")),
      HasSubstr("no effect below stage 3"));
  EXPECT_THAT(join_notes(import_entries("zero_optimization: {offload_optimizer: {nvme_path: /a}}")),
              HasSubstr("has no device"));
  expect_config_error(make_config_text("zero_optimization: {offload_optimizer: {device: nvme}}"),
                      "nvme_path is not set");
}

TEST(DeepSpeed, LossScaleAppliesOnlyToFp16) {
  const std::string_view block = "initial_scale_power: 8, loss_scale_window: 5, hysteresis: 3";
  const auto import_loss_scale = [&](int stage, std::string_view extra_entries) {
    return import_entries(fmt::format("zero_optimization: {{stage: {}}}, fp16: {{{}, {}}}", stage,
                                      block, extra_entries))
        .loss_scale;
  };
  EXPECT_EQ(import_loss_scale(1, "enabled: true"),
            (LossScale{LossScaleType::kDynamic, 256, 5, 1, 1, 3, false, true}));
  EXPECT_EQ(import_loss_scale(0, "enabled: true"),
            (LossScale{LossScaleType::kDynamic, 256, 5, 1, 1}));
  EXPECT_EQ(import_loss_scale(1, "enabled: true, loss_scale: 64"),
            (LossScale{LossScaleType::kFixed, 64}));
  EXPECT_EQ(import_loss_scale(1, "enabled: false"), LossScale{});
  EXPECT_EQ(import_entries("bfloat16: {enabled: true}").precision, DType::kBFloat16);
  expect_config_error(make_config_text("fp16: {enabled: true}, bf16: {enabled: true}"), "Keep one");
}

TEST(DeepSpeed, ResolvesAutoFromTrainerValues) {
  const ParsedConfig config = parse(kAllAuto, "a.json", kTrainer);
  EXPECT_EQ(to_yaml(config), to_yaml(parse(R"(
precision: bf16
zero: {stage: 3}
optimizer: {lr: 0.25, betas: [0.5, 0.75], eps: 0.125, weight_decay: 0.1}
schedule: {type: linear, warmup_steps: 7, total_steps: 70, warmup_shape: log, convention: deepspeed}
max_grad_norm: 0.5
)")));
  EXPECT_EQ(config.deepspeed->batch(3).total, 24);
  EXPECT_EQ(import_entries("", kTrainer).precision, DType::kBFloat16);
  EXPECT_EQ(import_entries("", kTrainer).deepspeed->batch(1).accumulation, 4);
  EXPECT_EQ(import_entries("", kTrainer).max_grad_norm, 1);
}

TEST(DeepSpeed, UnresolvedAutoErrorNamesTrainerValue) {
  expect_config_error(kAllAuto, "a.yaml:6: optimizer.params.lr is \"auto\"",
                      "TrainerValues(lr=...)");
  expect_config_error(make_config_text("bf16: {enabled: auto}"), "bf16.enabled", "precision=");
  expect_config_error(make_config_text("scheduler: {type: WarmupCosineLR}"),
                      "total_num_steps is not set");
  EXPECT_EQ(
      import_entries("scheduler: {type: WarmupCosineLR}", {.total_steps = 9}).schedule.total_steps,
      9);
  EXPECT_THAT([] { import_entries("gradient_accumulation_steps: auto").deepspeed->batch(1); },
              throws_with_message<ConfigError>("accumulation="));
}

TEST(DeepSpeed, LiteralsMustMatchBindingTrainerValues) {
  TrainerValues non_binding_trainer = kTrainer;
  non_binding_trainer.binding = false;
  for (const char* entry :
       {"gradient_clipping: 1", "gradient_accumulation_steps: 1", "fp16: {enabled: true}",
        "bf16: {enabled: false}", "optimizer: {type: Adam, params: {betas: [0.5, 0.5]}}",
        "scheduler: {type: WarmupLR, params: {warmup_max_lr: 1}}"}) {
    EXPECT_THAT([&] { import_entries(entry, kTrainer); },
                throws_with_message<ConfigError>("the trainer's"))
        << entry;
    EXPECT_NO_THROW(import_entries(entry, non_binding_trainer)) << entry;
  }
}

TEST(DeepSpeed, DerivesOmittedBatchSettings) {
  const auto resolve_batch = [](Batch explicit_batch) {
    const auto [total, micro, accumulation] =
        LoopSettings{.explicit_batch = explicit_batch}.batch(2);
    return std::array{total, micro, accumulation};
  };
  for (const Batch explicit_batch :
       {Batch{24, 3, 4}, Batch{0, 3, 4}, Batch{24, 0, 4}, Batch{24, 3, 0}}) {
    EXPECT_THAT(resolve_batch(explicit_batch), ElementsAre(24, 3, 4));
  }
  EXPECT_THAT(resolve_batch({6, 0, 0}), ElementsAre(6, 3, 1));
  EXPECT_THAT(resolve_batch({0, 3, 0}), ElementsAre(6, 3, 1));
  EXPECT_THAT([&] { resolve_batch({0, 0, 4}); }, throws_with_message<ConfigError>("no batch size"));
  EXPECT_THAT(
      [&] {
        resolve_batch({25, 3, 0});
      },
      throws_with_message<ConfigError>("3 x 4 x 2 = 24"));
  EXPECT_THAT([&] { resolve_batch({1, 0, 0}); }, throws_with_message<ConfigError>("1 x 1 x 2 = 2"));
  EXPECT_THAT(
      [&] {
        resolve_batch({0, 1LL << 40, 1LL << 40});
      },
      throws_with_message<ConfigError>("out of range"));
}

TEST(DeepSpeed, RejectsUnsupportedFeatureOnlyIfEnabled) {
  for (const auto& [pattern, enabled_value, disabled_value, name] :
       std::to_array<std::array<const char*, 4>>({
           {"amp: {{enabled: {}, opt_level: O1}}", "true", "false", "Apex AMP"},
           {"tensor_parallel: {{autotp_size: {}}}", "2", "1", "tensor parallelism"},
           {"compile: {{deepcompile: {}}}", "true", "false", "DeepCompile"},
           {"compression_training: {{a: {{b: {{enabled: {}}}}}}}", "true", "false", "compression"},
           {"bf16: {{bf16_optimizer_states: {}}}", "true", "false", "bf16 optimizer state"},
           {"zero_optimization: {{zero_quantized_weights: {}}}", "true", "false", "ZeRO++"},
           {"zero_optimization: {{zenflow: {}}}", "{}", "null", "ZenFlow"},
           {"zero_optimization: {{offload_optimizer: {{ratio: {}}}}}", "0.5", "1", "partial"},
           {"optimizer: {{type: {}}}", "Lamb", "ADAM", "Lamb"},
           {"optimizer: {{type: Adam, params: {{bias_correction: {}}}}}", "false", "true", "bias"},
           {"scheduler: {{type: {}}}", "OneCycle", "WarmupLR", "OneCycle"},
       })) {
    expect_config_error(make_config_text(fmt::format(fmt::runtime(pattern), enabled_value)),
                        "Shardline does not support", name);
    EXPECT_THAT(join_notes(import_entries(fmt::format(fmt::runtime(pattern), disabled_value))),
                Not(HasSubstr("Unknown")));
  }
  EXPECT_THAT(join_notes(import_entries("optimizer: {type: Lamb}", {.replaces_optimizer = true})),
              HasSubstr("replaces the optimizer block"));
}

TEST(DeepSpeed, ListsEachUnusedKeyOnce) {
  EXPECT_THAT(
      import_entries(R"(gradient_clipping: 1, _comment: x, epochs: 3, schedular: {},
      steps_per_print: .inf, aio: {block_size: 1, use_gds: true}, fp16: {fused_optimizer: false},
      zero_optimization: {stage: 3, stage3_max_live_parameters: 1e9,
                          offload_param: {device: cpu, buffer_count: 1},
                          offload_optimizer: {device: cpu, buffer_count: 2}})")
          .deepspeed->notes,
      ElementsAre(
          HasSubstr("use_gds"), HasSubstr(": aio, buffer_count, stage3_max_live_parameters."),
          HasSubstr(": steps_per_print."),
          HasSubstr(": epochs, fp16.fused_optimizer, schedular (did you mean scheduler?).")));
  EXPECT_THAT(join_notes(parse(make_config_text("gradient_accumulation_steps: 2"))),
              HasSubstr("must be applied by the training loop"));
}

TEST(DeepSpeed, RejectsMisspelledAndMalformedKeys) {
  expect_config_error(make_config_text("zero_optimization: {stgae: 3}"), "Did you mean stage?");
  expect_config_error(make_config_text("optimizer: {type: Adam, params: {momentum: 0.9}}"),
                      "no such key");
  expect_config_error(make_config_text("optimizer: {type: Adam, lr: 0.1}"), "optimizer.lr",
                      "params");
  expect_config_error(make_config_text("optimizer: {type: Adam, params: {max_grad_norm: 1}}"),
                      "gradient_clipping");
  expect_config_error(make_config_text("fp16: true"), "fp16 is \"true\"", "must be a map",
                      "enabled");
  expect_config_error(make_config_text("zero_optimization: true"), "must be a map", "stage");
  expect_config_error("{\"train_batch_size\": 8\n \"gradient_clipping\": 1}", "missing comma");
  expect_config_error(make_config_text("offload: {optimizer: cpu}"), "native key", "\"shardline\"");
  expect_config_error("{zero: {stage: 1}, scheduler: {type: linear}}", "Did you mean schedule?");
}

TEST(Accelerate, TranslatesKeys) {
  const std::string yaml = R"(
distributed_type: DEEPSPEED
num_processes: 8
mixed_precision: bf16
deepspeed_config:
  deepspeed_multinode_launcher: standard
  gradient_accumulation_steps: 4
  offload_optimizer_device: nvme
  offload_optimizer_nvme_path: /a
  offload_param_device: none
)";
  EXPECT_EQ(to_yaml(parse(yaml)),
            to_yaml(parse("{precision: bf16, zero: {stage: 2}, max_grad_norm: 1, "
                          "offload: {optimizer: nvme, paths: /a}}")));
  EXPECT_EQ(parse(yaml, "a", kTrainer).max_grad_norm, 0.5);
  EXPECT_EQ(parse(yaml, "a", kTrainer).deepspeed->batch(1).total, 8);
  EXPECT_EQ(parse(yaml, "a", TrainerValues{.precision = DType::kFloat32}).precision,
            DType::kBFloat16);
  EXPECT_EQ(parse(yaml, "a", TrainerValues{.precision = DType::kFloat16}).precision,
            DType::kFloat16);
  expect_config_error(yaml + "  zero_stgae: 3\n", "a.yaml:11", "zero_stage");
  expect_config_error(yaml + "parallelism_config: {parallelism_config_sp_size: 2}",
                      "sequence parallelism");
  expect_config_error("distributed_type: FSDP", "DEEPSPEED");
  expect_config_error("{distributed_type: DEEPSPEED, mixed_precision: fp8}",
                      "does not support fp8");
}

TEST(Accelerate, ReadsReferencedDeepSpeedConfig) {
  const tests::TemporaryDirectory directory;
  const auto json_path = directory.get_path() / "ds.json";
  const std::string yaml =
      fmt::format("mixed_precision: fp16\ndeepspeed_config:\n  deepspeed_config_file: {}\n",
                  json_path.string());
  expect_config_error(yaml, "a.yaml:3", "No such file");
  std::ofstream(json_path) << R"({"zero_optimization": {"stage": 1}, "fp16": {"enabled": "auto"}})";
  EXPECT_EQ(parse(yaml).zero.stage, 1);
  EXPECT_EQ(parse(yaml).precision, DType::kFloat16);
  expect_config_error(yaml + "  zero_stage: 3", "Set zero_optimization.stage there");
  std::ofstream(json_path) << yaml;
  expect_config_error(yaml, "not a DeepSpeed config");
}

}  // namespace
}  // namespace shardline::config::deepspeed
