#pragma once

#include "engine/plan/cost.h"

namespace shardline::plan {

// `optimizer_specs` has an entry for each parameter group, and `layers` has the cost of every layer
// that will use the plan. Throws UsageError if `model` is malformed, and ConfigError, which states
// the minimum, if the RAM budget is too small. Whether it throws does not depend on `machine.rank`.
Plan create_plan(Model model, const config::Config& config, const Machine& machine,
                 std::vector<OptimizerSpec> optimizer_specs, std::span<const LayerCost> layers);

// The two phases of create_plan(). compute_layout() assigns parameters to buckets and shards, and
// assign_tiers() assigns buffers to tiers.
void compute_layout(Plan& plan, Bytes bucket_size);
void assign_tiers(Plan& plan, const config::Config& config, std::span<const LayerCost> layers);

}  // namespace shardline::plan
