#include "engine/runtime/step_executor.h"

#include <algorithm>

#include "base/hash.h"

namespace shardline::runtime {

StepExecutor::StepExecutor(RuntimeContext& context, Components& components,
                           BackwardExecutor& backward_executor, WriteTracker& write_tracker,
                           PendingSave& pending_save,
                           optim::SkippedStepMonitor::WarningHandler on_warning)
    : context_(context),
      components_(components),
      backward_executor_(backward_executor),
      write_tracker_(write_tracker),
      pending_save_(pending_save),
      skipped_step_monitor_(context.config.loss_scale, components.optimizer.uses_loss_scaling(),
                            std::move(on_warning)) {}

StepReport StepExecutor::run_step(std::span<const Hyperparameters> groups) {
  context_.check_not_in_backward("step()");
  context_.check_gradients_complete();
  check_skipped_steps();

  const auto span = context_.profiler.start_span("step");
  components_.reducer.flush();
  components_.parameter_coordinator.end_pass();

  StepFlags flags;
  std::shared_ptr<optim::StepResult> result;
  {
    const auto stall = context_.profiler.start_stall(Stall::kNetwork, "norm");
    flags = all_reduce_step_flags(groups);
    result = prepare_update(groups, flags);
  }
  backward_executor_.clear_gradients();
  ++step_count_;
  if (components_.reducer.get_hook().keeps_state()) {
    const bool is_skipped = result->wait_for_grad_norm().found_inf;
    backward_executor_.notify_comm_hook(is_skipped ? std::span<const std::uint8_t>()
                                                   : flags.has_gradient);
  }

  components_.optimizer.enqueue_update();
  components_.parameter_coordinator.refresh_unsharded_units(flags.is_unsharded,
                                                            zero::ShardChange::kStep);
  context_.communicator.order_collectives_before(context_.accelerator->get_current_stream());
  context_.profiler.flush();
  if (!context_.config.offload.overlap) synchronize_components(context_, components_);

  skipped_step_monitor_.record_step(step_count_, result);
  if (flags.waits_for_grad_norm) check_skipped_steps();
  return StepReport(result);
}

void StepExecutor::restore_step_count(std::int64_t step_count) {
  step_count_ = step_count;
  skipped_step_monitor_.reset();
}

// The flags are concatenated so that they take one collective. Its label contains a hash of
// `groups`, so ranks whose hyperparameters differ get a collective mismatch error.
StepExecutor::StepFlags StepExecutor::all_reduce_step_flags(
    std::span<const Hyperparameters> groups) const {
  const std::string label =
      fmt::format("taking step {} after {} backward calls, with lr {} and hyperparameters {:x}",
                  step_count_ + 1, backward_executor_.get_backward_count(),
                  groups.empty() ? 0 : groups[0].lr, compute_hash(std::as_bytes(groups)));
  std::vector<std::uint8_t> message = backward_executor_.get_gradient_flags();
  std::ranges::copy(write_tracker_.get_marks(), std::back_inserter(message));
  std::ranges::copy(components_.parameter_coordinator.get_unsharded_flags(),
                    std::back_inserter(message));
  message.push_back(is_grad_norm_on_host() ? 1 : 0);
  message.push_back(should_wait_for_replica_check() ? 1 : 0);
  message.push_back(pending_save_.has_unreported_error() ? 1 : 0);
  message = context_.all_reduce_parameter_flags(label, message, /*row_count=*/2);

  auto position = message.begin();
  const auto read_flags = [&](std::ptrdiff_t count) {
    position += count;
    return std::vector(position - count, position);
  };
  const std::ptrdiff_t parameter_count = std::ssize(context_.plan.model.parameters);
  return {.has_gradient = read_flags(parameter_count),
          .write_marks = read_flags(parameter_count),
          .is_unsharded = read_flags(std::ssize(context_.plan.units)),
          .waits_for_grad_norm = read_flags(1)[0] != 0,
          .waits_for_replica_check = read_flags(1)[0] != 0,
          .has_failed_save = read_flags(1)[0] != 0};
}

// With a GPU, the host waits for the comparison only if the step synchronizes with the device
// anyway.
bool StepExecutor::should_wait_for_replica_check() const {
  if (context_.communicator.get_world_size() == 1) return false;
  return is_grad_norm_on_host() || context_.config.offload.parameters != Tier::kDevice ||
         components_.weight_checksums.has_known_mismatch();
}

// Computes the gradient norm and compares the replicas. An exception from it leaves the gradients
// unchanged.
std::shared_ptr<optim::StepResult> StepExecutor::prepare_update(
    std::span<const Hyperparameters> groups, const StepFlags& flags) {
  if (flags.has_failed_save) pending_save_.finish();
  write_tracker_.apply_marks(flags.write_marks);
  components_.weight_checksums.check_previous_step();
  if (!context_.plan.shards_weights) components_.parameter_coordinator.record_checksums();
  auto result = components_.optimizer.prepare_update(
      groups, flags.has_gradient, components_.gradient_accumulator.enqueue_sum_of_squares());
  if (flags.waits_for_replica_check) components_.weight_checksums.check_comparison();
  return result;
}

// Whether this rank's step blocks for the gradient norm. Ranks may have different `offload` keys,
// and must throw SkippedStepsError in the same call, so the result is all-reduced.
bool StepExecutor::is_grad_norm_on_host() const {
  const config::Offload& offload = context_.config.offload;
  return context_.accelerator->shares_host_memory() || !offload.overlap ||
         offload.optimizer != Tier::kDevice || components_.reducer.get_hook().keeps_state();
}

// Checks the last recorded step, unless that has been done. SkippedStepsError discards the
// gradients.
void StepExecutor::check_skipped_steps() {
  try {
    const auto stall = context_.profiler.start_stall(Stall::kNetwork, "norm");
    skipped_step_monitor_.check_pending_step();
  } catch (const SkippedStepsError&) {
    backward_executor_.discard_gradients();
    throw;
  }
}

}  // namespace shardline::runtime
