#include "engine/runtime/backward_executor.h"

#include <algorithm>

namespace shardline::runtime {

BackwardExecutor::BackwardExecutor(RuntimeContext& context, Components& components)
    : context_(context),
      components_(components),
      has_gradient_(context.plan.model.parameters.size()) {}

void BackwardExecutor::register_comm_hook(std::shared_ptr<CommHook> hook) {
  if (context_.get_state() == EngineState::kInBackward || backward_count_ > 0) {
    throw UsageError("This step has gradients already. Register a comm hook before backward.");
  }
  components_.reducer.set_hook(std::move(hook));
  notify_comm_hook();
}

void BackwardExecutor::set_sync(bool sync) {
  context_.check_not_in_backward("set_sync()");
  components_.reducer.set_deferred(!sync);
  components_.gradient_accumulator.set_expects_more_backward(!sync);
}

void BackwardExecutor::add_gradient(int parameter, const Gradient& gradient) {
  components_.reducer.validate_gradient(parameter, gradient);
  context_.check_gradients_complete();
  if (context_.get_state() == EngineState::kIdle) {
    context_.set_state(EngineState::kInBackward);
    components_.optimizer.prefetch_state();
  }
  has_gradient_[parameter] = 1;
  components_.reducer.add_gradient(parameter, gradient);
}

void BackwardExecutor::end_backward() {
  context_.check_gradients_complete();
  const auto span = context_.profiler.start_span("end backward");
  components_.reducer.end_backward();
  components_.parameter_coordinator.end_pass();
  context_.communicator.order_collectives_before(context_.accelerator->get_current_stream());
  context_.set_state(EngineState::kIdle);
  ++backward_count_;
}

void BackwardExecutor::abort_backward() {
  components_.reducer.abort_backward();
  components_.parameter_coordinator.end_pass();
  if (context_.get_state() == EngineState::kInBackward) {
    context_.set_state(EngineState::kBackwardAborted);
  }
}

void BackwardExecutor::discard_gradients() {
  clear_gradients();
  notify_comm_hook();
}

void BackwardExecutor::clear_gradients() {
  components_.reducer.discard_gradients();
  components_.gradient_accumulator.clear();
  std::ranges::fill(has_gradient_, 0);
  backward_count_ = 0;
  context_.set_state(EngineState::kIdle);
}

void BackwardExecutor::notify_comm_hook(std::span<const std::uint8_t> applied) {
  CommHook& hook = components_.reducer.get_hook();
  if (!hook.keeps_state()) return;
  hook.settle(
      {applied, components_.optimizer.get_update_count(), components_.optimizer.get_loss_scale()});
}

// No step can apply the gradients if a backward pass was aborted on any rank, or if the ranks were
// interrupted after different numbers of passes. Then the result is empty.
checkpoint::GradientState BackwardExecutor::get_gradient_state() {
  const comm::Communicator& communicator = context_.communicator;
  const bool is_aborted = context_.get_state() == EngineState::kBackwardAborted;
  const std::vector counts =
      communicator.all_gather("counting backward calls", is_aborted ? 0 : backward_count_);
  if (counts[0] == 0 || std::ranges::count(counts, counts[0]) != std::ssize(counts)) return {};

  const std::string label = "listing the gradients to save";
  std::vector<std::uint8_t> has_local_sum(context_.plan.bucket_groups.size());
  for (int group = 0; group < std::ssize(has_local_sum); ++group) {
    has_local_sum[group] = components_.reducer.has_local_sum(group) ? 1 : 0;
  }
  return {backward_count_, context_.all_reduce_parameter_flags(label, has_gradient_),
          components_.gradient_accumulator.get_buffer_kinds(),
          communicator.all_reduce_max(label, has_local_sum)};
}

void BackwardExecutor::restore_gradients(checkpoint::LoadTransaction& load,
                                         const checkpoint::EngineView& view) {
  const double loss_scale = components_.optimizer.get_loss_scale();
  load.read_reduced_gradients(loss_scale);
  for (int bucket = 0; bucket < std::ssize(context_.plan.buckets); ++bucket) {
    if (const auto kind = view.gradients.buffer_kinds[bucket]) {
      components_.gradient_accumulator.restore_bucket(bucket, *kind);
    }
  }
  has_gradient_ = view.gradients.has_gradient;
  backward_count_ = view.gradients.backward_count;
  load.read_unreduced_gradients(loss_scale);
}

}  // namespace shardline::runtime
