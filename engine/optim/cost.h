#pragma once

#include "engine/plan/cost.h"

namespace shardline::optim {

// The cost of GradientAccumulator and Optimizer.
extern const plan::LayerCost kCost;

}  // namespace shardline::optim
