#include "engine/runtime/components.h"

namespace shardline::runtime {

Components::Components(RuntimeContext& context, std::shared_ptr<swap::IoBackend> io_backend)
    : tile_store(context.plan, {*context.accelerator, *context.kernels, context.profiler},
                 context.config.offload, std::move(io_backend)),
      device_cache(context.plan, *context.accelerator, tile_store),
      gradient_log(context.plan),
      cpu_update(context.plan, tile_store, gradient_log, context.thread_pool),
      shard_accessor(context.plan, tile_store, gradient_log, cpu_update),
      file_staging(
          context.accelerator->allocate_pinned(context.plan.file_staging.size(), kDiskAlignment)),
      weight_checksums(context.plan, *context.accelerator, *context.kernels, context.communicator),
      parameter_coordinator(context.plan, *context.accelerator, *context.kernels, tile_store,
                            weight_checksums, context.mesh, context.profiler),
      gradient_accumulator(context.plan, *context.accelerator, *context.kernels, tile_store,
                           context.communicator),
      reducer(context.plan,
              {*context.accelerator, *context.kernels, context.thread_pool, context.mesh,
               context.profiler},
              std::bind_front(&optim::GradientAccumulator::add, &gradient_accumulator)),
      gradient_averager(context.plan,
                        {*context.accelerator, *context.kernels, context.mesh, context.profiler},
                        context.config.reducer.bucket_size),
      optimizer(context.plan, context.config, *context.accelerator, *context.kernels, tile_store,
                cpu_update, weight_checksums, context.communicator) {
  context.attach_tile_store(tile_store);
}

void synchronize_components(RuntimeContext& context, Components& components) {
  {
    const auto stall = context.profiler.start_stall(Stall::kUpdate, "synchronize");
    components.tile_store.synchronize();
  }
  const auto stall = context.profiler.start_stall(Stall::kNetwork, "synchronize");
  context.communicator.device.stream->synchronize();
  context.communicator.host.stream->synchronize();
}

}  // namespace shardline::runtime
