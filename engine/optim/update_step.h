#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/offload/pipeline.h"
#include "ops/jobs.h"

namespace shardline::optim {

// The buffers that every update reads, besides existing optimizer state, and those that it writes.
inline constexpr plan::BufferKindSet kUpdateInputs = {plan::BufferKind::kGradient,
                                                      plan::BufferKind::kWeight};
inline constexpr plan::BufferKindSet kUpdateOutputs =
    plan::kOptimizerStateKinds | plan::BufferKindSet{plan::BufferKind::kWeight};

// The arguments of one update of all parameters. Tile tasks and the GradientLog share ownership of
// it.
struct UpdateStep {
  std::int64_t index = 0;  // The number of earlier updates.
  // The vectors are indexed by parameter, and describe the state before this update.
  std::vector<ops::AdamScalars> scalars;
  std::vector<std::int64_t> parameter_step_counts;
  std::vector<bool> has_master;  // See Optimizer::get_master_flags().
  ops::GradNormResult grad_norm_result;

  // Returns the buffers that the update of `slices` accesses, or nullopt if it changes none of
  // them. State that has never been written is not loaded.
  std::optional<offload::BufferAccess> get_buffer_access(std::span<const plan::Slice> slices) const;
};

}  // namespace shardline::optim
