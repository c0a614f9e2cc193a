#include "engine/runtime/checkpointer.h"

#include "base/paths.h"
#include "engine/checkpoint/parameter_checksum.h"
#include "engine/checkpoint/save.h"

namespace shardline::runtime {

checkpoint::SaveHandle Checkpointer::save(const std::filesystem::path& directory,
                                          const checkpoint::SaveOptions& options) {
  dependencies_.initializer.check_all_initialized();
  const auto span = context_.profiler.start_span("save");
  checkpoint::EngineView view = create_view("save()");
  view.has_master = dependencies_.write_tracker.find_valid_masters(
      fmt::format("about to save step {}{}", view.counters.step_count,
                  options.blocking ? "" : " asynchronously"));
  view.gradients = dependencies_.backward_executor.get_gradient_state();
  checkpoint::SaveHandle handle = checkpoint::save_checkpoint(
      view, to_local_path(directory), options, checkpoint::SaveScope::kFullState);
  if (!options.blocking) {
    dependencies_.pending_save.set_handle(handle);
    components_.parameter_coordinator.order_after_device_reads();
  }
  return handle;
}

void Checkpointer::export_model(const std::filesystem::path& directory, std::optional<DType> dtype,
                                const checkpoint::SaveOptions& options) {
  dependencies_.initializer.check_all_initialized();
  if (!options.blocking) {
    throw UsageError("export_model() does not support `blocking = false`. Leave it true.");
  }
  const auto span = context_.profiler.start_span("export");
  checkpoint::EngineView view = create_view("export_model()");
  view.has_master = dependencies_.write_tracker.find_valid_masters(
      fmt::format("about to save step {}", view.counters.step_count));
  checkpoint::export_model(view, to_local_path(directory), dtype, options);
}

std::vector<std::uint64_t> Checkpointer::compute_frozen_checksums() {
  dependencies_.initializer.check_all_initialized();
  const auto is_frozen = [&](int p) { return !context_.plan.model.parameters[p].group; };
  return checkpoint::compute_live_checksums(create_view("compute_frozen_checksums()"), is_frozen);
}

checkpoint::LoadReport Checkpointer::load(const std::filesystem::path& directory,
                                          const checkpoint::LoadOptions& options) {
  bool is_overwritten = context_.get_state() == EngineState::kLoadFailed;
  // Only a full load replaces all that a failed one may have overwritten.
  if (is_overwritten && !options.weights_only) context_.set_state(EngineState::kIdle);
  try {
    return context_.run_or_abort([&] {
      const auto span = context_.profiler.start_span("load");
      checkpoint::EngineView view = create_view("load()");
      synchronize_components(context_, components_);
      checkpoint::LoadTransaction load(view, to_local_path(directory), options,
                                       dependencies_.initializer.get_initialized_units());
      is_overwritten = true;
      overwrite_state(load, view, options.weights_only);
      return load.get_report();
    });
  } catch (...) {
    if (is_overwritten) context_.set_state(EngineState::kLoadFailed);
    throw;
  }
}

checkpoint::EngineView Checkpointer::create_view(std::string_view call) {
  context_.check_not_in_backward(call);
  dependencies_.pending_save.finish();
  components_.parameter_coordinator.end_pass();
  context_.accelerator->get_current_stream().synchronize();
  if (components_.reducer.get_hook().keeps_state())
    context_.communicator.device.stream->synchronize();

  optim::Optimizer& optimizer = components_.optimizer;
  checkpoint::EngineView view = {
      .plan = context_.plan,
      .mesh = context_.mesh,
      .accelerator = *context_.accelerator,
      .kernels = *context_.kernels,
      .thread_pool = context_.thread_pool,
      .tile_store = components_.tile_store,
      .shard_accessor = components_.shard_accessor,
      .reducer = components_.reducer,
      .staging = {components_.file_staging.get_bytes(), context_.plan.file_staging.buffer_count,
                  context_.config.offload.io},
      .checksum_buffers = checksum_buffers_,
      .counters = {.step_count = dependencies_.step_executor.get_step_count(),
                   .update_count = optimizer.get_update_count(),
                   .seed = context_.accelerator->get_initial_seed()},
      .parameter_step_counts = optimizer.get_parameter_step_counts()};
  if (optimizer.uses_loss_scaling()) {
    view.counters.loss_scale = optimizer.get_loss_scaler().get_state();
  }
  return view;
}

// `load` writes the restored counters to `view`.
void Checkpointer::overwrite_state(checkpoint::LoadTransaction& load,
                                   const checkpoint::EngineView& view, bool weights_only) {
  auto& [initializer, write_tracker, backward_executor, step_executor, pending_save] =
      dependencies_;
  zero::ParameterCoordinator& coordinator = components_.parameter_coordinator;
  accelerator::Stream& caller_stream = context_.accelerator->get_current_stream();
  for (int unit = 0; unit < std::ssize(context_.plan.units); ++unit) {
    if (!initializer.get_initialized_units()[unit]) initializer.initialize_unit(unit, {});
  }
  backward_executor.discard_gradients();
  write_tracker.clear_marks();
  coordinator.end_pass();
  caller_stream.synchronize();

  load.read_states();
  components_.optimizer.restore_state(view.counters.update_count, view.parameter_step_counts,
                                      view.has_master, view.counters.loss_scale);
  step_executor.restore_step_count(view.counters.step_count);
  if (!weights_only) context_.accelerator->manual_seed(view.counters.seed);
  backward_executor.notify_comm_hook();
  if (load.get_report().backward_count > 0) backward_executor.restore_gradients(load, view);
  coordinator.refresh_unsharded_units(
      context_.communicator.all_reduce_max("finishing a load", coordinator.get_unsharded_flags()),
      zero::ShardChange::kCheckpointLoad);
  context_.communicator.order_collectives_before(caller_stream);
}

}  // namespace shardline::runtime
