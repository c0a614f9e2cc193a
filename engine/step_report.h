#pragma once

#include <memory>

namespace shardline {

namespace optim {
class StepResult;
}

// The outcome of one Engine::step().
//
// Ownership: copies share their state, and may outlive the engine.
// Threads:   the thread that calls the engine.
// Failure:   grad_norm() and skipped() wait for the device, and rethrow its error if it has failed.
class StepReport {
 public:
  explicit StepReport(std::shared_ptr<optim::StepResult> result) : result_(std::move(result)) {}

  // The learning rate of parameter group 0, with the schedule applied.
  double lr() const;
  // The loss scale of this step's gradients.
  double loss_scale() const;
  // The global L2 norm of the unscaled gradient, before clipping.
  double grad_norm() const;
  // Whether the update was skipped because a gradient was not finite.
  bool skipped() const;

 private:
  std::shared_ptr<optim::StepResult> result_;
};

}  // namespace shardline
