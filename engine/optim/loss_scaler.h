#pragma once

#include "engine/config/config.h"
#include "engine/model.h"

namespace shardline::optim {

// Maintains the loss scale, which prevents small fp16 gradients from underflowing.
class LossScaler {
 public:
  using State = config::LossScale::State;

  LossScaler(const config::LossScale& config, const Model& model);

  bool is_enabled() const { return config_.type != config::LossScaleType::kNone; }
  double get_scale() const { return state_.scale; }

  const State& get_state() const { return state_; }
  // Does nothing unless the loss scale is dynamic.
  void restore_state(const State& state);

  // Throws Error if `found_inf` would decrease a scale that is at `config.minimum`, and
  // `config.stop_at_minimum` is set.
  void update_scale(bool found_inf);

 private:
  void decrease_scale();
  void increase_scale();

  config::LossScale config_;
  State state_;
};

}  // namespace shardline::optim
