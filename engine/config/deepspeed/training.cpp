#include "engine/config/deepspeed/training.h"

#include <cmath>

#include "base/strings.h"

namespace shardline::config::deepspeed {
namespace {

int parse_scale_power(const Value& value) {
  const int power = parse_int(value);
  if (power < 0 || power > 100) throw InvalidValueError("must be from 0 to 100.");
  return power;
}

LossScale read_loss_scale(Document& document, int stage) {
  const double fixed_scale = document.get_value("fp16.loss_scale", parse_non_negative).value_or(0);
  const LossScale dynamic_scale{
      .type = LossScaleType::kDynamic,
      .initial =
          std::exp2(document.get_value("fp16.initial_scale_power", parse_scale_power).value_or(16)),
      .growth_interval =
          document.get_value("fp16.loss_scale_window", parse_positive_count).value_or(1000),
      // In DeepSpeed, 0 means no minimum. The scale's inverse must remain a normal fp32 number.
      .minimum = std::max(document.get_value("fp16.min_loss_scale", parse_non_negative).value_or(1),
                          0x1p-100),
      .growth_delay = 1,
      .hysteresis = std::max(document.get_value("fp16.hysteresis", parse_int).value_or(2), 1),
      .consecutive_hysteresis =
          document.get_value("fp16.consecutive_hysteresis", parse_bool).value_or(false),
      .stop_at_minimum = true};
  if (fixed_scale > 0) return {.type = LossScaleType::kFixed, .initial = fixed_scale};
  if (stage > 0) return dynamic_scale;
  // At stage 0, DeepSpeed uses a scaler without hysteresis that does not stop at the minimum.
  return {dynamic_scale.type, dynamic_scale.initial, dynamic_scale.growth_interval,
          dynamic_scale.minimum, dynamic_scale.growth_delay};
}

// `other_flag_path` is the `enabled` key of the other 16-bit dtype. If that is true, "auto"
// resolves to false, unless a binding trainer supplies the precision.
bool is_dtype_enabled(Document& document, const std::string& block, DType dtype,
                      std::string_view other_flag_path, bool treats_absent_as_auto) {
  const TrainerValues& trainer = document.get_trainer_values();
  std::optional<bool> trainer_value;
  if (trainer.precision) trainer_value = trainer.precision == dtype;
  if (document.get_value(other_flag_path, parse_bool).value_or(false) &&
      !(trainer.binding && trainer_value)) {
    trainer_value = false;
  }
  const std::optional<bool> flag =
      document.resolve_value(block + ".enabled", parse_bool, trainer_value, "precision");
  return flag.value_or(treats_absent_as_auto && trainer_value.value_or(false));
}

std::array<double, 2> parse_betas(const Value& value) {
  const std::array<double, 2> betas = parse_pair(value);
  for (const double beta : betas) {
    if (beta < 0 || beta >= 1) throw InvalidValueError("each must be at least 0 and below 1.");
  }
  return betas;
}

double parse_learning_rate(const Value& value) {
  if (value.kind != Value::Kind::kList) return parse_non_negative(value);
  throw InvalidValueError(
      "Shardline does not support a list of learning rates. Give each parameter group its own lr "
      "instead.");
}

// Whether the block `name` is present, non-empty and not replaced. Otherwise consumes it.
bool should_read_block(Document& document, std::string_view name, bool is_replaced) {
  const Value* block = document.find_value(name);
  if (block == nullptr || (block->kind == Value::Kind::kMap && block->items.empty())) {
    document.consume_value(name);
    return false;
  }
  if (!is_replaced) return true;
  document.consume_value(name);
  document.add_note(fmt::format("The {0} that was passed in replaces the {0} block.", name));
  return false;
}

void reject_adam_variants(Document& document) {
  if (!document.get_value("optimizer.params.bias_correction", parse_bool).value_or(true)) {
    document.throw_config_error(
        "optimizer.params.bias_correction",
        "Shardline does not support Adam without bias correction. Remove the key.");
  }
  for (const char* path : {"optimizer.params.amsgrad", "optimizer.params.maximize"}) {
    if (document.get_value(path, parse_bool).value_or(false)) {
      document.throw_config_error(
          path, "Shardline does not support that variant of Adam. Remove the key.");
    }
  }
  if (document.find_value("optimizer.params.max_grad_norm") != nullptr) {
    document.throw_config_error(
        "optimizer.params.max_grad_norm",
        "the optimizer does not clip. Set gradient_clipping at the top level.");
  }
}

// WarmupLR and WarmupDecayLR use absolute learning rates, whereas a native schedule scales
// optimizer.lr.
void read_learning_rates(Document& document, ParsedConfig& config) {
  constexpr std::string_view kMinLrPath = "scheduler.params.warmup_min_lr";
  const bool has_decay = config.schedule.type == ScheduleType::kLinear;
  std::optional<double> peak_lr =
      document.resolve_value("scheduler.params.warmup_max_lr", parse_learning_rate,
                             document.get_trainer_values().lr, "lr");
  if (!peak_lr && has_decay) {
    peak_lr = 1e-3;
    document.add_note(
        "warmup_max_lr is not set, so WarmupDecayLR peaks at 0.001, as in DeepSpeed.");
  }
  double& lr = config.optimizer.defaults.lr;
  lr = peak_lr.value_or(lr);
  const double min_lr = document.get_value(kMinLrPath, parse_learning_rate).value_or(0);
  if (min_lr > lr) {
    document.throw_config_error(kMinLrPath,
                                fmt::format("must not be above the peak learning rate, {}.", lr));
  }

  config.schedule.warmup_min_ratio = min_lr > 0 ? min_lr / lr : 0;
  if (has_decay) config.schedule.min_lr_ratio = config.schedule.warmup_min_ratio;
  if (min_lr > 0) config.deepspeed->group_rates = GroupRates::kMustMatch;
  if (peak_lr) config.deepspeed->group_rates = GroupRates::kReplaced;
}

WarmupShape read_warmup_shape(Document& document) {
  const std::string shape =
      document.get_value("scheduler.params.warmup_type", parse_lowercase_name).value_or("log");
  if (shape == "linear") return WarmupShape::kLinear;
  if (shape != "log") {
    document.add_note(
        fmt::format("warmup_type {} means log, as in DeepSpeed.", quote_string(shape)));
  }
  return WarmupShape::kLog;
}

std::int64_t read_total_steps(Document& document) {
  constexpr std::string_view kPath = "scheduler.params.total_num_steps";
  const std::optional<std::int64_t>& trainer_value = document.get_trainer_values().total_steps;
  const auto total_steps =
      document.resolve_value(kPath, parse_positive_count, trainer_value, "total_steps");
  if (!total_steps && !trainer_value) {
    throw ConfigError("{}", document.format_unresolved_auto_error(kPath, "total_steps"));
  }
  return total_steps ? *total_steps : *trainer_value;
}

std::vector<std::string> parse_patterns(const Value& value) {
  if (value.kind != Value::Kind::kList) {
    throw InvalidValueError("must be \"auto\" or a list of name patterns.");
  }
  std::vector<std::string> patterns;
  patterns.reserve(value.items.size());
  for (const Value& item : value.items) patterns.push_back(parse_name(item));
  return patterns;
}

void read_fp32_modules(Document& document, ParsedConfig& config) {
  constexpr std::string_view kPath = "data_types.keep_in_fp32_modules";
  auto patterns = document.get_value(kPath, parse_patterns);
  // A block with no other key must not be reported as superseded.
  if (document.find_value(kPath) != nullptr &&
      document.find_value("data_types")->items.size() == 1) {
    document.consume_value("data_types");
  }
  if (!patterns) return;
  config.given.emplace_back("keep_in_fp32_modules");
  config.keep_in_fp32_modules = std::move(*patterns);
  document.add_note(
      "keep_in_fp32_modules extends the model's own lists; in DeepSpeed it replaces them.");
}

}  // namespace

void read_precision(Document& document, ParsedConfig& config, bool treats_absent_as_auto) {
  read_fp32_modules(document, config);
  const std::string bf16_block = document.find_value("bfloat16") != nullptr ? "bfloat16" : "bf16";
  if (bf16_block != "bf16" && document.find_value("bf16") != nullptr) {
    document.throw_config_error("bfloat16",
                                "that is the old name of bf16, which is set too. Keep one.");
  }
  const bool fp16 = is_dtype_enabled(document, "fp16", DType::kFloat16, bf16_block + ".enabled",
                                     treats_absent_as_auto);
  const bool bf16 = is_dtype_enabled(document, bf16_block, DType::kBFloat16, "fp16.enabled",
                                     treats_absent_as_auto);
  if (fp16 && bf16) {
    document.throw_config_error("fp16.enabled", "bf16 is enabled too. Keep one of the two.");
  }

  const LossScale scale = read_loss_scale(document, config.zero.stage);
  // accelerate enables auto_cast in the fp16 block that it adds.
  const bool casts_inputs = document.get_value("fp16.auto_cast", parse_bool)
                                .value_or(document.find_value("fp16") == nullptr);
  config.given.emplace_back("precision");
  config.precision = bf16 ? DType::kBFloat16 : DType::kFloat32;
  if (!fp16) return;
  config.given.emplace_back("loss_scale");
  config.precision = DType::kFloat16;
  config.loss_scale = scale;
  config.deepspeed->casts_inputs = casts_inputs;
}

void read_gradient_clipping(Document& document, ParsedConfig& config, bool auto_defaults_to_one) {
  constexpr std::string_view kPath = "gradient_clipping";
  std::optional<double> trainer_value = document.get_trainer_values().max_grad_norm;
  if (!trainer_value && auto_defaults_to_one && !document.get_value(kPath, parse_non_negative)) {
    trainer_value = 1;
  }
  const auto max_grad_norm =
      document.resolve_value(kPath, parse_non_negative, trainer_value, "max_grad_norm");
  if (max_grad_norm) {
    config.given.emplace_back("max_grad_norm");
  } else {
    document.add_note(
        "gradient_clipping is not set, so it is 1.0, as in current DeepSpeed. Older releases did "
        "not clip; for that, set it to 0.");
  }
  if (max_grad_norm != 0) config.max_grad_norm = max_grad_norm.value_or(1);
}

void read_optimizer(Document& document, ParsedConfig& config) {
  const TrainerValues& trainer = document.get_trainer_values();
  Hyperparameters& values = config.optimizer.defaults;
  if (!should_read_block(document, "optimizer", trainer.replaces_optimizer)) {
    values = {trainer.lr.value_or(values.lr), trainer.betas.value_or(values.betas),
              trainer.eps.value_or(values.eps), trainer.weight_decay.value_or(values.weight_decay)};
    return;
  }
  config.given.emplace_back("optimizer");
  // DeepSpeed's defaults apply to the keys that the block omits.
  config.given_optimizer_keys.assign(kOptimizerKeys.begin(), kOptimizerKeys.end());
  const std::string type = document.get_value("optimizer.type", parse_lowercase_name).value_or("");
  if (type != "adam" && type != "adamw") {
    document.throw_config_error(
        "optimizer.type", type.empty()
                              ? "must be Adam or AdamW."
                              : "Shardline does not support that optimizer. Use Adam or AdamW.");
  }
  reject_adam_variants(document);
  const bool is_decoupled =
      document.get_value("optimizer.params.adam_w_mode", parse_bool).value_or(true) ||
      type == "adamw";
  const bool uses_torch_adam =
      document.get_value("optimizer.params.torch_adam", parse_bool).value_or(false);
  config.optimizer.type = is_decoupled ? OptimizerType::kAdamW : OptimizerType::kAdam;

  values = {document.resolve_value("optimizer.params.lr", parse_non_negative, trainer.lr, "lr")
                .value_or(values.lr),
            document.resolve_value("optimizer.params.betas", parse_betas, trainer.betas, "betas")
                .value_or(values.betas),
            document.resolve_value("optimizer.params.eps", parse_non_negative, trainer.eps, "eps")
                .value_or(values.eps),
            document
                .resolve_value("optimizer.params.weight_decay", parse_non_negative,
                               trainer.weight_decay, "weight_decay")
                .value_or(uses_torch_adam && is_decoupled ? values.weight_decay : 0)};
}

void read_scheduler(Document& document, ParsedConfig& config) {
  const TrainerValues& trainer = document.get_trainer_values();
  if (!should_read_block(document, "scheduler", trainer.replaces_scheduler)) return;
  config.given.emplace_back("schedule");
  Schedule& schedule = config.schedule;
  const std::string type = document.get_value("scheduler.type", parse_lowercase_name).value_or("");
  if (type == "warmupdecaylr") {
    schedule.type = ScheduleType::kLinear;
  } else if (type == "warmupcosinelr") {
    schedule.type = ScheduleType::kCosine;
  } else if (type != "warmuplr") {
    document.throw_config_error(
        "scheduler.type",
        "Shardline does not support that schedule. Use WarmupLR, WarmupDecayLR or WarmupCosineLR, "
        "or drive the optimizer with one of torch's schedulers.");
  }
  if (document.get_value("scheduler.params.last_batch_iteration", parse_int64).value_or(-1) != -1) {
    document.throw_config_error(
        "scheduler.params.last_batch_iteration",
        "a schedule can be resumed only from a checkpoint. Remove the key.");
  }

  schedule.convention = Convention::kDeepSpeed;
  schedule.warmup_shape = read_warmup_shape(document);
  schedule.warmup_steps = document
                              .resolve_value("scheduler.params.warmup_num_steps", parse_count,
                                             trainer.warmup_steps, "warmup_steps")
                              .value_or(1000);
  if (schedule.type != ScheduleType::kConstant) schedule.total_steps = read_total_steps(document);
  if (schedule.type != ScheduleType::kCosine) return read_learning_rates(document, config);
  schedule.warmup_min_ratio =
      document.get_value("scheduler.params.warmup_min_ratio", parse_ratio).value_or(0);
  schedule.min_lr_ratio =
      document.get_value("scheduler.params.cos_min_ratio", parse_ratio).value_or(1e-4);
}

}  // namespace shardline::config::deepspeed
