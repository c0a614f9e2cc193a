#include "engine/config/deepspeed/import.h"

#include <algorithm>
#include <array>

#include "base/strings.h"
#include "engine/config/deepspeed/features.h"
#include "engine/config/deepspeed/training.h"
#include "engine/config/reader.h"

namespace shardline::config::deepspeed {
namespace {

// Keys that are unlikely to appear in a native config by mistake.
constexpr auto kDeepSpeedOnlyKeys = std::to_array<std::string_view>(
    {"train_batch_size", "train_micro_batch_size_per_gpu", "zero_optimization", "shardline"});
constexpr auto kLikelyDeepSpeedKeys =
    std::to_array<std::string_view>({"bf16", "bfloat16", "fp16", "gradient_accumulation_steps",
                                     "gradient_clipping", "scheduler", "steps_per_print"});
// The native keys that must not be ignored silently in a DeepSpeed config.
constexpr auto kNativeKeys = std::to_array<std::string_view>(
    {"experts", "keep_in_fp32_modules", "loss_scale", "max_grad_norm", "offload", "precision",
     "reducer", "schedule", "zero"});

const Value* find_any_key(const Value& map, std::span<const std::string_view> names) {
  for (const std::string_view name : names) {
    if (const Value* value = map.find(name)) return value;
  }
  return nullptr;
}

int parse_stage(const Value& value) {
  const int stage = parse_int(value);
  if (stage < 0 || stage > 3) throw InvalidValueError("must be 0, 1, 2 or 3.");
  return stage;
}

Tier parse_tier(const Value& value) {
  constexpr auto kTierNames = std::to_array<std::string_view>({"none", "cpu", "nvme"});
  constexpr std::array kTiers = {Tier::kDevice, Tier::kRam, Tier::kNvme};
  return kTiers[parse_choice(value, kTierNames)];
}

// `legacy_flag_path` is the Boolean key that enabled CPU offload in early DeepSpeed releases.
Tier read_tier(Document& document, ParsedConfig& config, const std::string& block,
               std::string_view legacy_flag_path) {
  const bool has_legacy_flag = document.get_value(legacy_flag_path, parse_bool).value_or(false);
  const Tier tier = document.get_value(block + ".device", parse_tier)
                        .value_or(has_legacy_flag ? Tier::kRam : Tier::kDevice);
  if (!document.get_value(block + ".pin_memory", parse_bool).value_or(true) &&
      tier != Tier::kDevice) {
    config.offload.pin_memory = false;
  }
  if (!has_legacy_flag && document.find_value(block) != nullptr &&
      document.find_value(block + ".device") == nullptr) {
    document.add_note(fmt::format("{} has no device, so it offloads nothing.", block));
  }
  const std::string key = block + ".nvme_path";
  if (document.consume_value(key); tier != Tier::kNvme) return tier;

  const auto path = document.get_value(key, parse_path);
  if (!path) {
    document.throw_config_error(key, "offloading to nvme requires a directory for swap files.");
  }
  std::vector<std::filesystem::path>& paths = config.offload.paths;
  if (std::count(paths.begin(), paths.end(), *path) == 0) paths.push_back(*path);
  if (paths.size() > 1) {
    document.add_note("All offloaded state is distributed across both nvme_path directories.");
  }
  return tier;
}

void read_placement(Document& document, ParsedConfig& config) {
  config.given.emplace_back("zero");
  config.zero.stage = document.get_value("zero_optimization.stage", parse_stage).value_or(0);
  config.offload.optimizer = read_tier(document, config, "zero_optimization.offload_optimizer",
                                       "zero_optimization.cpu_offload");
  const std::string block = "zero_optimization.offload_param";
  constexpr std::string_view kLegacyFlagPath = "zero_optimization.cpu_offload_param";
  if (config.zero.stage == 3) {
    config.offload.parameters = read_tier(document, config, block, kLegacyFlagPath);
  } else {
    const bool has_legacy_flag = document.get_value(kLegacyFlagPath, parse_bool).value_or(false);
    if (document.get_value(block + ".device", parse_tier).value_or(Tier::kDevice) !=
            Tier::kDevice ||
        has_legacy_flag) {
      document.add_note("offload_param has no effect below stage 3, as in DeepSpeed.");
    }
    document.consume_value(block);
  }
  if (config.offload.uses_tier(Tier::kRam) || config.offload.uses_tier(Tier::kNvme)) {
    config.given.emplace_back("offload");
  }
  for (const char* path : {"zero_optimization.gather_16bit_weights_on_model_save",
                           "zero_optimization.stage3_gather_16bit_weights_on_model_save",
                           "zero_optimization.stage3_gather_fp16_weights_on_model_save"}) {
    if (document.get_value(path, parse_bool).value_or(false)) {
      config.deepspeed->gathers_on_save = true;
    }
  }
}

// An unresolved "auto" is not an error yet: the other two batch keys may determine the value, and
// LoopSettings::batch() may never be called.
void read_batch(Document& document, LoopSettings& loop) {
  const TrainerValues& trainer = document.get_trainer_values();
  const auto read_batch_key = [&](std::string_view path,
                                  const std::optional<std::int64_t>& trainer_value,
                                  std::string_view member_name) -> std::int64_t {
    if (trainer_value) {
      return document.resolve_value(path, parse_positive_count, trainer_value, member_name)
          .value_or(trainer.binding ? *trainer_value : 0);
    }
    const auto literal = document.get_value(path, parse_positive_count);
    if (!literal && document.find_value(path) != nullptr) {
      loop.unresolved_auto_error = document.format_unresolved_auto_error(path, member_name);
    }
    return literal.value_or(0);
  };
  loop.explicit_batch = {
      .total = document.get_value("train_batch_size", parse_positive_count).value_or(0),
      .micro = read_batch_key("train_micro_batch_size_per_gpu", trainer.micro_batch, "micro_batch"),
      .accumulation =
          read_batch_key("gradient_accumulation_steps", trainer.accumulation, "accumulation")};
  loop.drops_last = document.get_value("dataloader_drop_last", parse_bool).value_or(false);
}

void add_training_loop_notes(Document& document, const ParsedConfig& config) {
  const Batch& explicit_batch = config.deepspeed->explicit_batch;
  if (explicit_batch.total > 0 || explicit_batch.micro > 0 || explicit_batch.accumulation > 1) {
    document.add_note(
        "Batch sizes and gradient accumulation must be applied by the training loop: Engine "
        "updates on every step() and does not divide the loss. shardline.initialize applies them.");
  }
  if (config.deepspeed->casts_inputs) {
    document.add_note("fp16.auto_cast: Engine does not cast inputs. shardline.initialize does.");
  }
  if (document.find_value("optimizer") == nullptr) {
    document.add_note("There is no optimizer block, so AdamW with torch's defaults is used.");
  }
}

// The trainer's 16-bit precision overrides the launcher's, as in transformers.
void apply_launcher_values(TrainerValues& values, const LauncherValues& launcher) {
  const bool has_16bit_precision =
      values.binding && values.precision && values.precision != DType::kFloat32;
  if (launcher.precision && !has_16bit_precision) values.precision = launcher.precision;
}

}  // namespace

bool is_deepspeed_config(const Value& root) {
  if (find_any_key(root, kDeepSpeedOnlyKeys) != nullptr) return true;
  const Value* optimizer = root.find("optimizer");
  const bool has_params = optimizer != nullptr && optimizer->find("params") != nullptr;
  return (has_params || find_any_key(root, kLikelyDeepSpeedKeys) != nullptr) &&
         find_any_key(root, kNativeKeys) == nullptr;
}

ParsedConfig import_config(const Value& root, const Origin& origin,
                           const std::optional<TrainerValues>& trainer,
                           const std::optional<LauncherValues>& launcher) {
  TrainerValues values = trainer.value_or(TrainerValues{.binding = false});
  if (launcher) apply_launcher_values(values, *launcher);
  Document document(root, origin, values);
  if (const Value* native_entry = find_any_key(root, kNativeKeys)) {
    document.throw_config_error(
        native_entry->key,
        "that is a native key, and the others are DeepSpeed's. Move it into a block "
        "named \"shardline\", or use only native keys.");
  }
  reject_unsupported_features(document);

  ParsedConfig config;
  config.deepspeed = LoopSettings{.origin = origin.format_location(0)};
  read_placement(document, config);
  read_optimizer(document, config);
  read_scheduler(document, config);
  read_precision(document, config, values.binding || (launcher && launcher->precision));
  read_gradient_clipping(document, config, /*auto_defaults_to_one=*/launcher.has_value());
  read_batch(document, *config.deepspeed);
  if (!trainer) add_training_loop_notes(document, config);
  const Value* native_overrides = document.consume_value("shardline");
  report_unused_keys(document);
  config.deepspeed->notes = document.get_notes();

  try {
    validate(config);
  } catch (const ConfigError& error) {
    throw ConfigError("{}: in its native form, {}", origin.format_location(0), error.what());
  }
  return native_overrides != nullptr ? read_overrides(config, *native_overrides, origin) : config;
}

}  // namespace shardline::config::deepspeed
