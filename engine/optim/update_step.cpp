#include "engine/optim/update_step.h"

#include <algorithm>

namespace shardline::optim {

std::optional<offload::BufferAccess> UpdateStep::get_buffer_access(
    std::span<const plan::Slice> slices) const {
  const auto is_active = [&](const plan::Slice& slice) {
    return scalars[slice.parameter].is_active;
  };
  const auto has_state = [&](const plan::Slice& slice) {
    return parameter_step_counts[slice.parameter] > 0;
  };
  const auto needs_master = [&](const plan::Slice& slice) { return has_master[slice.parameter]; };
  if (grad_norm_result.found_inf || std::ranges::none_of(slices, is_active)) return std::nullopt;
  plan::BufferKindSet loads = kUpdateInputs;
  if (std::ranges::any_of(slices, has_state)) loads = loads | plan::kOptimizerStateKinds;
  if (std::ranges::any_of(slices, needs_master))
    loads = loads | plan::BufferKindSet{plan::BufferKind::kMaster};
  return offload::BufferAccess{.loads = loads, .stores = kUpdateOutputs};
}

}  // namespace shardline::optim
