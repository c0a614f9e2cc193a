#pragma once

#include <optional>

#include "engine/plan/cost.h"

// The sizes of the reducer's allocations.
namespace shardline::reducer {

// Includes the cost of the built-in hook that `plan.hook` selects.
extern const plan::LayerCost kCost;

// The maximum number of buckets whose reduction is in progress at the same time.
inline constexpr int kMaxPendingReductions = 2;

// Returns the fp32 size of the largest trainable bucket. Any gradient may have to be sent in fp32.
Bytes get_max_bucket_size(const plan::Plan& plan);
// Returns the size of each of ReduceScatter's send and receive buffers.
Bytes get_communication_buffer_size(const plan::Plan& plan);
// Returns the dtype to which `plan.hook` casts gradients, or nullopt if it does not cast them.
std::optional<DType> get_communication_dtype(const plan::Plan& plan);

}  // namespace shardline::reducer
