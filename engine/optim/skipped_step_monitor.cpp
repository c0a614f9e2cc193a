#include "engine/optim/skipped_step_monitor.h"

#include <iostream>

#include "base/error.h"

namespace shardline::optim {
namespace {

void print_warning(const std::string& message) {
  std::cerr << fmt::format("shardline: warning: {}\n", message);
}

}  // namespace

SkippedStepMonitor::SkippedStepMonitor(const config::LossScale& config, bool uses_loss_scaling,
                                       WarningHandler on_warning)
    : uses_loss_scaling_(uses_loss_scaling),
      on_warning_(on_warning ? std::move(on_warning) : print_warning) {
  if (uses_loss_scaling && config.type != config::LossScaleType::kFixed) {
    minimum_scale_ = config.minimum;
  }
}

void SkippedStepMonitor::record_step(std::int64_t step, std::shared_ptr<StepResult> result) {
  SHARDLINE_CHECK(!pending_result_);
  pending_result_ = std::move(result);
  pending_step_ = step;
}

void SkippedStepMonitor::check_pending_step() {
  const std::shared_ptr<StepResult> result = std::exchange(pending_result_, nullptr);
  if (!result) return;
  const bool can_decrease_scale = minimum_scale_ && result->get_loss_scale() > *minimum_scale_;
  // WeightChecksums throws an error if the replicas differ.
  if (!can_decrease_scale && result->wait_for_grad_norm().replicas_differ) return;
  skip_count_ = !can_decrease_scale && result->wait_for_grad_norm().found_inf ? skip_count_ + 1 : 0;

  if (skip_count_ == 1) {
    on_warning_(fmt::format(
        "Step {} was skipped because its gradient is not finite; {} consecutive skipped steps are "
        "an error. {}",
        pending_step_, kMaxConsecutiveSkips, format_advice()));
  }
  if (skip_count_ >= kMaxConsecutiveSkips) {
    throw SkippedStepsError(
        "{} consecutive steps were skipped because their gradients are not finite. {} The skipped "
        "steps did not change the weights, and the engine can still save or load a checkpoint.",
        skip_count_, format_advice());
  }
}

void SkippedStepMonitor::reset() {
  pending_result_.reset();
  skip_count_ = 0;
}

std::string SkippedStepMonitor::format_advice() const {
  std::string advice =
      "Likely causes are NaN or infinity in the inputs or the loss, and divergence: check the "
      "data, or lower the learning rate.";
  if (minimum_scale_) {
    advice += fmt::format(
        " The loss scale is at loss_scale.minimum ({}): if the model overflows in fp16, use bf16.",
        *minimum_scale_);
  } else if (uses_loss_scaling_) {
    advice += " If the fixed loss scale overflows, set loss_scale.type to dynamic.";
  }
  return advice;
}

}  // namespace shardline::optim
