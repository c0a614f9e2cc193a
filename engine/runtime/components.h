#pragma once

#include "engine/offload/device_cache.h"
#include "engine/optim/gradient_accumulator.h"
#include "engine/optim/optimizer.h"
#include "engine/optim/shard_accessor.h"
#include "engine/reducer/gradient_averager.h"
#include "engine/reducer/reducer.h"
#include "engine/runtime/context.h"
#include "engine/zero/parameter_coordinator.h"
#include "engine/zero/weight_checksums.h"

namespace shardline::runtime {

// The objects of the lower layers, in the order of their dependencies. The classes of this
// directory coordinate them.
struct Components {
  // `io_backend` may be null. See Resources::io.
  Components(RuntimeContext& context, std::shared_ptr<swap::IoBackend> io_backend);

  offload::TileStore tile_store;
  offload::DeviceCache device_cache;
  optim::GradientLog gradient_log;
  optim::CpuUpdate cpu_update;
  optim::ShardAccessor shard_accessor;
  accelerator::Buffer file_staging;  // Pinned. For checkpoints and initialization.
  zero::WeightChecksums weight_checksums;
  zero::ParameterCoordinator parameter_coordinator;
  optim::GradientAccumulator gradient_accumulator;
  reducer::Reducer reducer;
  reducer::GradientAverager gradient_averager;
  optim::Optimizer optimizer;
};

// Blocks until the tile store and the communication streams are idle, and throws their errors.
void synchronize_components(RuntimeContext& context, Components& components);

}  // namespace shardline::runtime
