#pragma once

#include <span>

#include "engine/plan/plan.h"

namespace shardline::plan {

// The memory, disk space and traffic of a plan on one rank. Activations and the gradients that
// autograd owns are not included.
struct Footprint {
  Bytes device;
  Bytes ram;
  Bytes disk;
  // Required in addition to `device` and `ram` if a step has several backward passes.
  Bytes device_to_accumulate;
  Bytes ram_to_accumulate;

  // The traffic of a step after the first, with one forward and one backward pass that use every
  // parameter.
  Bytes to_device;
  Bytes from_device;
  Bytes disk_read;
  Bytes disk_written;
  Bytes sent;
};

// The functions through which a layer of the engine reports its cost to the planner. Both are pure.
struct LayerCost {
  // Returns the layer's pinned memory, excluding the buffers of the shards. The result must be
  // equal on all ranks. The planner calls it with candidate tiers and tile sizes.
  Bytes (*compute_ram_overhead)(const Plan& plan);
  // Adds the layer's other costs to `footprint`.
  void (*add_footprint)(const Plan& plan, Footprint& footprint);
};

Bytes compute_ram_overhead(const Plan& plan, std::span<const LayerCost> layers);
Footprint compute_footprint(const Plan& plan, std::span<const LayerCost> layers);

}  // namespace shardline::plan
