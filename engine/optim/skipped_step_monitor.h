#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "engine/config/config.h"
#include "engine/optim/step_result.h"

namespace shardline::optim {

// Detects a run that makes no progress because every gradient is non-finite.
//
// A step that is skipped while a dynamic loss scale is above its minimum does not count, because
// the scale may still decrease.
class SkippedStepMonitor {
 public:
  using WarningHandler = std::function<void(const std::string& message)>;

  static constexpr std::int64_t kMaxConsecutiveSkips = 50;

  // An empty `on_warning` prints to stderr.
  SkippedStepMonitor(const config::LossScale& config, bool uses_loss_scaling,
                     WarningHandler on_warning);

  // Does not wait for `result`. check_pending_step() must precede the next call.
  void record_step(std::int64_t step, std::shared_ptr<StepResult> result);

  // Waits for the recorded result, if there is one. Warns if its step is the first of consecutive
  // skipped steps, and throws SkippedStepsError from kMaxConsecutiveSkips on.
  void check_pending_step();

  void reset();

 private:
  std::string format_advice() const;

  bool uses_loss_scaling_;
  std::optional<double> minimum_scale_;  // Set if the loss scale is dynamic.
  WarningHandler on_warning_;

  std::shared_ptr<StepResult> pending_result_;
  std::int64_t pending_step_ = 0;
  std::int64_t skip_count_ = 0;
};

}  // namespace shardline::optim
