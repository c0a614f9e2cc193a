#include "engine/runtime/planner.h"

#include "engine/offload/cost.h"
#include "engine/optim/adam.h"
#include "engine/optim/cost.h"
#include "engine/plan/device_placement.h"
#include "engine/plan/planner.h"
#include "engine/reducer/cost.h"
#include "engine/zero/cost.h"

namespace shardline::runtime {
namespace {

std::array<plan::LayerCost, 4> get_layer_costs() {
  return {offload::kCost, zero::kCost, reducer::kCost, optim::kCost};
}

}  // namespace

plan::Plan create_plan(Model model, const config::Config& config, const plan::Machine& machine) {
  std::vector specs(plan::count_parameter_groups(model), optim::create_adam_spec(config.optimizer));
  return plan::create_plan(std::move(model), config, machine, std::move(specs), get_layer_costs());
}

plan::Footprint compute_footprint(const plan::Plan& plan) {
  plan::Footprint footprint = plan::compute_footprint(plan, get_layer_costs());
  if (!plan.device_cache_size) return footprint;

  // The first step that accumulates gradients changes the cache, and with it the scratch buffers.
  plan::Plan accumulating_plan = plan;
  plan::assign_device_cache(accumulating_plan, /*accumulates_gradients=*/true);
  const plan::Footprint later = plan::compute_footprint(accumulating_plan, get_layer_costs());
  footprint.device_to_accumulate = std::max(
      footprint.device_to_accumulate, later.device + later.device_to_accumulate - footprint.device);
  return footprint;
}

}  // namespace shardline::runtime
