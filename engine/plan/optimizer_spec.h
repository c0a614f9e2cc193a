#pragma once

#include <string>
#include <vector>

#include "ops/jobs.h"

namespace shardline::plan {

// A buffer of optimizer state, with one value for each element of a parameter.
struct StateSlot {
  // The slot's key in a checkpoint, which is the key in torch's optimizer state.
  std::string name;
  // Selects how a block of values is quantized.
  ops::Moment encoding = ops::Moment::kFirst;
  bool is_quantized = false;  // Whether values are stored as quantized blocks instead of fp32.

  bool operator==(const StateSlot&) const = default;
};

// The description of a parameter group's optimizer on which planning, storage and checkpoints
// depend.
struct OptimizerSpec {
  std::string name;
  std::vector<StateSlot> state_slots;  // At most kStateSlotKinds.size().
  // Whether the state can be advanced from gradients alone. See optim::GradientLog.
  bool supports_gradient_log = false;

  bool operator==(const OptimizerSpec&) const = default;
};

}  // namespace shardline::plan
