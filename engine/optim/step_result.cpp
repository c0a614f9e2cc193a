#include "engine/optim/step_result.h"

#include "engine/step_report.h"

namespace shardline {

const ops::GradNormResult& optim::StepResult::wait_for_grad_norm() {
  if (source_) {
    ready_.synchronize();
    grad_norm_result_ = std::exchange(source_, nullptr)->as<ops::GradNormResult>()[0];
  }
  return grad_norm_result_;
}

double StepReport::lr() const {
  return result_->get_lr();
}

double StepReport::loss_scale() const {
  return result_->get_loss_scale();
}

double StepReport::grad_norm() const {
  return result_->wait_for_grad_norm().norm;
}

bool StepReport::skipped() const {
  return result_->wait_for_grad_norm().found_inf;
}

}  // namespace shardline
