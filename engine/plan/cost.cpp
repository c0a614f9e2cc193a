#include "engine/plan/cost.h"

namespace shardline::plan {

Bytes compute_ram_overhead(const Plan& plan, std::span<const LayerCost> layers) {
  Bytes size;
  for (const LayerCost& layer : layers) size += layer.compute_ram_overhead(plan);
  return size;
}

Footprint compute_footprint(const Plan& plan, std::span<const LayerCost> layers) {
  Footprint footprint = {.ram = compute_ram_overhead(plan, layers)};
  for (const LayerCost& layer : layers) layer.add_footprint(plan, footprint);
  return footprint;
}

}  // namespace shardline::plan
