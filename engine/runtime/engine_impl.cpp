#include "engine/runtime/engine_impl.h"

#include "engine/plan/device_placement.h"
#include "ops/cpu/simd.h"

namespace shardline::runtime {

EngineImpl::EngineImpl(Model model, Config config, Resources& resources)
    : context(std::move(model), std::move(config), resources),
      components(context, std::move(resources.io)),
      expert_parallel(context, components),
      initializer(context, components, expert_parallel),
      write_tracker(context, components),
      backward_executor(context, components),
      pending_save(context, components),
      step_executor(context, components, backward_executor, write_tracker, pending_save,
                    std::move(resources.on_warning)),
      cache_manager(context, components),
      full_tensor_reader(context, components, write_tracker),
      checkpointer(context, components,
                   {initializer, write_tracker, backward_executor, step_executor, pending_save}) {
  backward_executor.notify_comm_hook();
}

// Asynchronous work refers to the members, so it must end before any of them is destroyed.
EngineImpl::~EngineImpl() {
  pending_save.finish_noexcept();
  context.drain();
  context.accelerator->get_current_stream().synchronize_noexcept();
}

void EngineImpl::check_acquired(int unit) const {
  initializer.check_initialized(unit);
  if (!components.parameter_coordinator.is_acquired(unit)) {
    throw UsageError("Unit '{}' is released. Call acquire() first.",
                     context.plan.model.units[unit]);
  }
}

Stats EngineImpl::collect_stats() {
  const offload::TileStore& tile_store = components.tile_store;
  const Bytes hook_staged_bytes = components.reducer.get_hook().get_staged_bytes();
  Stats stats = {
      .steps = step_executor.get_step_count(),
      .skipped_steps = step_executor.get_step_count() - components.optimizer.get_update_count(),
      .device_memory = context.accelerator->get_peak_device_memory(),
      .ram = context.accelerator->get_peak_host_memory(),
      .disk = tile_store.get_storage().get_disk_size(),
      .device_cache = plan::get_cached_size(context.plan),
      .to_device = Bytes(tile_store.get_traffic().to_device) + hook_staged_bytes,
      .from_device = Bytes(tile_store.get_traffic().from_device) + hook_staged_bytes,
      .sent = context.mesh.get_bytes_sent(),
      .stalled_on_disk = context.profiler.get_stall_time(Stall::kDisk),
      .stalled_on_network = context.profiler.get_stall_time(Stall::kNetwork),
      .stalled_on_update = context.profiler.get_stall_time(Stall::kUpdate),
      .gathered_units = components.parameter_coordinator.count_unsharded_units(),
      .device_update_fraction = components.optimizer.get_streamed_fraction(),
      .threads = context.thread_pool.get_thread_count(),
      .simd = ops::cpu::get_simd_target(),
      .collectives = std::string(context.communicator.backend),
      .direct_io = tile_store.get_storage().uses_direct_io()};
  if (const swap::IoQueue* io_queue = tile_store.get_io_queue()) {
    stats.io = io_queue->get_backend_kind();
    stats.disk_read = io_queue->get_bytes_read();
    stats.disk_written = io_queue->get_bytes_written();
  }
  return stats;
}

}  // namespace shardline::runtime
