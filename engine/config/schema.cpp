#include "engine/config/schema.h"

#include <cmath>

namespace shardline::config {
namespace {

using namespace std::chrono_literals;

constexpr auto kDeviceNames = std::to_array<EnumName<Device>>({
    {"auto", Device::kAuto},
    {"cpu", Device::kCpu},
    {"cuda", Device::kCuda},
});
constexpr auto kPrecisionNames = std::to_array<EnumName<std::optional<DType>>>({
    {"auto", std::nullopt},
    {"bf16", DType::kBFloat16},
    {"fp16", DType::kFloat16},
    {"fp32", DType::kFloat32},
});
constexpr auto kOptimizerNames = std::to_array<EnumName<OptimizerType>>({
    {"adamw", OptimizerType::kAdamW},
    {"adam", OptimizerType::kAdam},
});
constexpr auto kMomentsNames = std::to_array<EnumName<Moments>>({
    {"fp32", Moments::kFloat32},
    {"int8", Moments::kInt8},
});
constexpr auto kHookNames = std::to_array<EnumName<HookType>>({
    {"all_reduce", HookType::kAllReduce},
    {"noop", HookType::kNoop},
    {"fp16", HookType::kFloat16},
    {"bf16", HookType::kBFloat16},
    {"powersgd", HookType::kPowerSgd},
    {"batched_powersgd", HookType::kBatchedPowerSgd},
    {"int8_per_tensor", HookType::kInt8PerTensor},
    {"int8_per_channel", HookType::kInt8PerChannel},
});
constexpr auto kScheduleNames = std::to_array<EnumName<ScheduleType>>({
    {"constant", ScheduleType::kConstant},
    {"linear", ScheduleType::kLinear},
    {"cosine", ScheduleType::kCosine},
});
constexpr auto kWarmupShapeNames = std::to_array<EnumName<WarmupShape>>({
    {"linear", WarmupShape::kLinear},
    {"log", WarmupShape::kLog},
});
constexpr auto kConventionNames = std::to_array<EnumName<Convention>>({
    {"transformers", Convention::kTransformers},
    {"deepspeed", Convention::kDeepSpeed},
});
constexpr auto kLossScaleNames = std::to_array<EnumName<LossScaleType>>({
    {"auto", LossScaleType::kAuto},
    {"dynamic", LossScaleType::kDynamic},
    {"fixed", LossScaleType::kFixed},
    {"none", LossScaleType::kNone},
});
constexpr auto kTierNames = std::to_array<EnumName<Tier>>({
    {"none", Tier::kDevice},
    {"cpu", Tier::kRam},
    {"nvme", Tier::kNvme},
});
constexpr auto kIoBackendNames = std::to_array<EnumName<IoBackendKind>>({
    {"auto", IoBackendKind::kAuto},
    {"io_uring", IoBackendKind::kIoUring},
    {"libaio", IoBackendKind::kLibaio},
    {"threads", IoBackendKind::kThreads},
});

// Returns a parser for a list of the values that `parse` accepts. A single item needs no brackets.
template <class T>
auto make_list_parser(T (*parse)(const Value&)) {
  return [parse](const Value& value) {
    if (value.kind != Value::Kind::kList) return std::vector<T>{parse(value)};
    std::vector<T> list;
    list.reserve(value.items.size());
    for (const Value& item : value.items) list.push_back(parse(item));
    return list;
  };
}

// Returns a parser that maps `keyword` to std::nullopt, and passes other values to `parse`.
template <class T>
auto make_optional_parser(T (*parse)(const Value&), std::string_view keyword) {
  return [parse, keyword](const Value& value) -> std::optional<T> {
    if (to_lowercase(value.text) == keyword) return std::nullopt;
    try {
      return parse(value);
    } catch (const InvalidValueError& error) {
      throw InvalidValueError("{} It may also be {}.", error.what(), keyword);
    }
  };
}

// A config built in code can contain NaN or infinity, although a file cannot.
bool is_positive(double value) {
  return std::isfinite(value) && value > 0;
}

Key make_non_negative_key(std::string_view name, double& field) {
  return Key(name, field, parse_double)
      .add_constraint(field == 0 || is_positive(field), "must be a finite number, 0 or more.");
}

template <class List>
bool has_no_empty_item(const List& list) {
  return std::none_of(list.begin(), list.end(), [](const auto& item) { return item.empty(); });
}

std::vector<Key> bind_keys(Zero& zero) {
  return {
      Key("zero.stage", zero.stage, parse_int)
          .add_constraint(zero.stage >= 0 && zero.stage <= 3, "must be 0, 1, 2 or 3."),
      Key("zero.units", zero.units, make_list_parser(parse_name))
          .add_constraint(has_no_empty_item(zero.units), "a name must not be empty."),
  };
}

std::vector<Key> bind_keys(Schedule& schedule) {
  const bool is_constant = schedule.type == ScheduleType::kConstant;
  constexpr std::string_view kNoDecayReason =
      "a constant schedule does not decay. Remove it, or set schedule.type to linear or cosine.";
  // DeepSpeed always has a warm-up, and allows total_steps to be less than warmup_steps.
  const bool uses_deepspeed_convention = schedule.convention == Convention::kDeepSpeed;
  const bool has_no_warmup = schedule.warmup_steps == 0 && !uses_deepspeed_convention;
  constexpr std::string_view kNoWarmupReason =
      "there is no warm-up. Remove it, or set schedule.warmup_steps.";
  const std::string total_steps_bound =
      uses_deepspeed_convention ? "0"
                                : fmt::format("schedule.warmup_steps ({})", schedule.warmup_steps);
  return {
      Key("schedule.type", schedule.type, kScheduleNames),
      Key("schedule.warmup_steps", schedule.warmup_steps, parse_int64)
          .add_constraint(schedule.warmup_steps >= 0, "must be 0 or more."),
      Key("schedule.total_steps", schedule.total_steps, parse_int64)
          .mark_unused_if(is_constant, kNoDecayReason)
          .add_constraint(
              is_constant ||
                  schedule.total_steps > (uses_deepspeed_convention ? 0 : schedule.warmup_steps),
              fmt::format("a {} schedule requires a value above {}. Set it to the number of "
                          "updates in the run, including warm-up.",
                          get_enum_name(schedule.type, kScheduleNames), total_steps_bound)),
      Key("schedule.min_lr_ratio", schedule.min_lr_ratio, parse_double)
          .mark_unused_if(is_constant, kNoDecayReason)
          .add_constraint(schedule.min_lr_ratio >= 0 && schedule.min_lr_ratio <= 1,
                          "must be from 0 to 1."),
      Key("schedule.warmup_min_ratio", schedule.warmup_min_ratio, parse_double)
          .mark_unused_if(has_no_warmup, kNoWarmupReason)
          .add_constraint(schedule.warmup_min_ratio >= 0 && schedule.warmup_min_ratio <= 1,
                          "must be from 0 to 1."),
      Key("schedule.warmup_shape", schedule.warmup_shape, kWarmupShapeNames)
          .mark_unused_if(has_no_warmup, kNoWarmupReason),
      Key("schedule.convention", schedule.convention, kConventionNames),
  };
}

std::vector<Key> bind_keys(LossScale& scale, std::optional<DType> precision) {
  const bool is_fixed = scale.type == LossScaleType::kFixed;
  const bool is_disabled =
      scale.type == LossScaleType::kNone ||
      (scale.type == LossScaleType::kAuto && precision && precision != DType::kFloat16);
  const std::string unused_reason = fmt::format(
      "loss_scale.type {} does not use it{}. Remove it, or set loss_scale.type to dynamic.",
      get_enum_name(scale.type, kLossScaleNames),
      scale.type == LossScaleType::kAuto ? " without fp16 parameters" : "");
  return {
      Key("loss_scale.type", scale.type, kLossScaleNames),
      Key("loss_scale.initial", scale.initial, parse_double)
          .mark_unused_if(is_disabled, unused_reason)
          .add_constraint(is_positive(scale.initial), "must be a finite number above 0."),
      Key("loss_scale.growth_interval", scale.growth_interval, parse_int64)
          .mark_unused_if(is_disabled || is_fixed, unused_reason)
          .add_constraint(scale.growth_interval > 0, "must be 1 or more."),
      Key("loss_scale.minimum", scale.minimum, parse_double)
          .mark_unused_if(is_disabled || is_fixed, unused_reason)
          .add_constraint(is_positive(scale.minimum), "must be a finite number above 0.")
          .add_constraint(is_fixed || scale.minimum <= scale.initial,
                          fmt::format("must not be above loss_scale.initial ({}).", scale.initial)),
      Key("loss_scale.growth_delay", scale.growth_delay, parse_int64)
          .mark_unused_if(is_disabled || is_fixed, unused_reason)
          .add_constraint(scale.growth_delay >= 0, "must be 0 or more."),
      Key("loss_scale.hysteresis", scale.hysteresis, parse_int)
          .mark_unused_if(is_disabled || is_fixed, unused_reason)
          .add_constraint(scale.hysteresis >= 1, "must be 1 or more."),
      Key("loss_scale.consecutive_hysteresis", scale.consecutive_hysteresis, parse_bool)
          .mark_unused_if(is_disabled || is_fixed, unused_reason),
      Key("loss_scale.stop_at_minimum", scale.stop_at_minimum, parse_bool)
          .mark_unused_if(is_disabled || is_fixed, unused_reason),
  };
}

// Keys such as offload.io are accepted for every tier, so that switching tiers changes one line.
std::vector<Key> bind_keys(Offload& offload, int stage) {
  const auto is_fraction = [](std::optional<double> value) {
    return !value || (*value >= 0 && *value <= 1);
  };
  const auto bind_budget = [&](std::string_view name, std::optional<MemoryBudget>& budget) -> Key {
    return Key(name, budget, parse_memory_budget)
        .mark_unused_if(!offload.uses_tier(Tier::kRam) && !offload.uses_tier(Tier::kNvme),
                        "nothing is offloaded. Remove it, or set offload.optimizer to cpu or nvme.")
        .add_constraint(!budget || is_fraction(budget->fraction),
                        "a percentage must be from 0% to 100%.")
        .add_constraint(!budget || budget->size >= Bytes(0), "must not be negative.");
  };
  return {
      Key("offload.optimizer", offload.optimizer, kTierNames),
      Key("offload.parameters", offload.parameters, kTierNames)
          .add_constraint(offload.parameters == Tier::kDevice || stage == 3,
                          "only sharded weights can be offloaded. Set zero.stage to 3."),
      Key("offload.paths", offload.paths, make_list_parser(parse_path))
          .add_constraint(has_no_empty_item(offload.paths), "a path must not be empty.")
          .add_constraint(
              !offload.uses_tier(Tier::kNvme) || !offload.paths.empty(),
              "offloading to nvme requires a directory for swap files. List one directory for "
              "each drive, as in paths: [/mnt/nvme]."),
      bind_budget("offload.host_memory", offload.host_memory)
          .add_constraint(!offload.host_memory || offload.host_memory->get_size(kGiB) > Bytes(0),
                          "must be above 0."),
      bind_budget("offload.device_memory", offload.device_memory),
      Key("offload.device_update_fraction", offload.device_update_fraction, parse_double)
          .add_constraint(is_fraction(offload.device_update_fraction), "must be from 0 to 1."),
      Key("offload.io", offload.io, kIoBackendNames),
      Key("offload.overlap", offload.overlap, parse_bool),
      Key("offload.gradient_log", offload.gradient_log, parse_bool),
      Key("offload.pin_memory", offload.pin_memory, parse_bool),
  };
}

std::vector<Key> bind_keys(Hook& hook) {
  const std::string unused_reason =
      fmt::format("the {} hook does not use it. Remove it, or set reducer.hook.type to powersgd.",
                  get_enum_name(hook.type, kHookNames));
  std::vector<Key> keys = {
      Key("reducer.hook.rank", hook.rank, parse_int)
          .add_constraint(hook.rank >= 1 && hook.rank <= 256, "must be from 1 to 256."),
      Key("reducer.hook.start_step", hook.start_step, parse_int64)
          .add_constraint(hook.start_step >= 0, "must be 0 or more."),
      make_non_negative_key("reducer.hook.min_compression_rate", hook.min_compression_rate),
      Key("reducer.hook.error_feedback", hook.error_feedback, parse_bool),
      Key("reducer.hook.warm_start", hook.warm_start, parse_bool),
  };
  for (Key& key : keys) key.mark_unused_if(!hook.is_low_rank(), unused_reason);
  keys.insert(keys.begin(), Key("reducer.hook.type", hook.type, kHookNames).allow_shorthand());
  return keys;
}

std::vector<Key> bind_keys(Experts& experts) {
  return {
      Key("experts.parallel_size", experts.parallel_size, parse_int)
          .add_constraint(experts.parallel_size >= 1, "must be 1 or more."),
      Key("experts.local_parameters", experts.local_parameters, make_list_parser(parse_name))
          .add_constraint(has_no_empty_item(experts.local_parameters),
                          "a pattern must not be empty."),
  };
}

}  // namespace

std::vector<Key> bind_keys(Hyperparameters& values) {
  const auto is_valid_beta = [](double beta) { return beta >= 0 && beta < 1; };
  return {
      make_non_negative_key("optimizer.lr", values.lr),
      Key("optimizer.betas", values.betas, parse_pair)
          .add_constraint(is_valid_beta(values.betas[0]) && is_valid_beta(values.betas[1]),
                          "each must be at least 0 and below 1."),
      make_non_negative_key("optimizer.eps", values.eps),
      make_non_negative_key("optimizer.weight_decay", values.weight_decay),
  };
}

std::vector<Key> bind_keys(Config& config) {
  const std::vector<std::vector<Key>> groups = {
      {Key("device", config.device, kDeviceNames),
       Key("precision", config.precision, kPrecisionNames)},
      {Key("keep_in_fp32_modules", config.keep_in_fp32_modules, make_list_parser(parse_name))
           .add_constraint(has_no_empty_item(config.keep_in_fp32_modules),
                           "a pattern must not be empty.")},
      bind_keys(config.zero),
      {Key("optimizer.type", config.optimizer.type, kOptimizerNames)},
      bind_keys(config.optimizer.defaults),
      {Key("optimizer.moments", config.optimizer.moments, kMomentsNames)},
      bind_keys(config.schedule),
      {Key("max_grad_norm", config.max_grad_norm, make_optional_parser(parse_double, "none"))
           .add_constraint(is_positive(config.max_grad_norm.value_or(1)),
                           "must be a finite number above 0. To disable clipping, omit the key.")},
      bind_keys(config.loss_scale, config.precision),
      bind_keys(config.offload, config.zero.stage),
      {Key("reducer.bucket_size", config.reducer.bucket_size, parse_size)
           .add_constraint(config.reducer.bucket_size >= kKiB,
                           "must be at least 1 KiB. A number without a unit is in bytes.")},
      bind_keys(config.reducer.hook),
      bind_keys(config.experts),
      {Key("graphs", config.graphs, parse_bool)},
      {Key("trace", config.trace, make_optional_parser(parse_path, "none"))
           .add_constraint(!config.trace || !config.trace->empty(), "a path must not be empty.")},
      {Key("threads", config.threads, make_optional_parser(parse_int, "auto"))
           .add_constraint(config.threads.value_or(1) > 0, "must be auto, or 1 or more.")},
      // The upper bound keeps the timeout in milliseconds within the int that system calls accept.
      {Key("timeout", config.timeout, parse_duration)
           .add_constraint(config.timeout >= 1ms && config.timeout <= 500h,
                           "must be from 1ms to 500h.")},
  };
  std::vector<Key> keys;
  for (const std::vector<Key>& group : groups) keys.insert(keys.end(), group.begin(), group.end());
  return keys;
}

std::string_view to_string(IoBackendKind backend) {
  return get_enum_name(backend, kIoBackendNames);
}

std::string_view to_string(Device device) {
  return get_enum_name(device, kDeviceNames);
}

}  // namespace shardline::config
