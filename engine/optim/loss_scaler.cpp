#include "engine/optim/loss_scaler.h"

#include <algorithm>

#include "base/error.h"

namespace shardline::optim {
namespace {

using enum config::LossScaleType;

config::LossScale resolve_loss_scale_config(config::LossScale config, const Model& model) {
  const auto is_trainable_fp16 = [](const Parameter& parameter) {
    return parameter.group && parameter.dtype == DType::kFloat16;
  };
  if (config.type == kAuto) {
    const bool has_settings = config != config::LossScale{};
    config.type = std::ranges::any_of(model.parameters, is_trainable_fp16) ? kDynamic : kNone;
    if (config.type == kNone && has_settings) {
      throw ConfigError(
          "loss_scale has settings, but its type is auto and no trainable parameter is fp16. "
          "Remove them, or set loss_scale.type to dynamic, as fp16 autocast needs.");
    }
  }
  return config;
}

}  // namespace

LossScaler::LossScaler(const config::LossScale& config, const Model& model)
    : config_(resolve_loss_scale_config(config, model)),
      state_{.scale = is_enabled() ? config.initial : 1} {}

void LossScaler::restore_state(const State& state) {
  if (config_.type == kDynamic) state_ = state;
}

void LossScaler::update_scale(bool found_inf) {
  if (config_.type != kDynamic) return;
  found_inf ? decrease_scale() : increase_scale();
}

void LossScaler::decrease_scale() {
  state_.steps_since_overflow = 0;
  if (state_.overflow_count + 1 < config_.hysteresis) {
    ++state_.overflow_count;
    return;
  }
  if (config_.stop_at_minimum && state_.scale <= config_.minimum) {
    throw Error(
        "The gradients are not finite even at the smallest loss scale, {}. The run has diverged, "
        "or the model overflows in fp16: lower the learning rate, or train in bf16.",
        config_.minimum);
  }
  state_.scale = std::max(state_.scale / 2, config_.minimum);
}

void LossScaler::increase_scale() {
  // All-zero gradients never overflow, so the scale needs a limit at which its inverse is still a
  // normal fp32 number.
  constexpr double kMaxScale = 0x1p100;
  const std::int64_t growth_step_count = ++state_.steps_since_overflow - config_.growth_delay;
  const bool should_grow =
      growth_step_count > 0 && growth_step_count % config_.growth_interval == 0;
  if (should_grow) state_.scale = std::min(state_.scale * 2, kMaxScale);
  if (should_grow || config_.consecutive_hysteresis) state_.overflow_count = 0;
}

}  // namespace shardline::optim
