#pragma once

#include <memory>

#include "accelerator/accelerator.h"
#include "ops/jobs.h"

namespace shardline::optim {

// The state behind a StepReport. The device computes the gradient norm asynchronously.
class StepResult {
 public:
  // `source` is pinned memory that contains an ops::GradNormResult once `ready` has completed.
  StepResult(double lr, double loss_scale, accelerator::Event ready,
             std::shared_ptr<const accelerator::Buffer> source)
      : lr_(lr), loss_scale_(loss_scale), ready_(std::move(ready)), source_(std::move(source)) {}

  double get_lr() const { return lr_; }
  double get_loss_scale() const { return loss_scale_; }
  // The first call blocks for `ready`, and copies `source`. Optimizer calls it before it reuses
  // `source`.
  const ops::GradNormResult& wait_for_grad_norm();

 private:
  double lr_;
  double loss_scale_;
  accelerator::Event ready_;
  std::shared_ptr<const accelerator::Buffer> source_;
  ops::GradNormResult grad_norm_result_;
};

}  // namespace shardline::optim
