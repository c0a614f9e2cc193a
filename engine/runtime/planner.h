#pragma once

#include "engine/plan/cost.h"

namespace shardline::runtime {

// Calls plan::create_plan() with the OptimizerSpec that `config` selects and the costs of all
// layers.
plan::Plan create_plan(Model model, const config::Config& config, const plan::Machine& machine);

// Returns the memory and traffic of an engine that runs `plan`.
plan::Footprint compute_footprint(const plan::Plan& plan);

}  // namespace shardline::runtime
