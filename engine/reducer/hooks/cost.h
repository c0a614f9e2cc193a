#pragma once

#include "engine/plan/plan.h"

// The per-rank cost of the built-in hook that `plan.hook` selects. For PowerSGD it is the cost from
// `start_step` on.
namespace shardline::reducer {

// Returns the size of the hook's device state and of the scratch buffers of the pending reductions.
Bytes compute_hook_device_memory(const plan::Plan& plan);
// Returns the size of the hook's pinned state, which is equal on all ranks.
Bytes compute_hook_ram(const plan::Plan& plan);

// Returns the bytes sent to other ranks in one backward pass.
Bytes compute_gradient_traffic(const plan::Plan& plan);
// Returns the bytes of residuals copied to a GPU in one backward pass. The same amount is copied
// back.
Bytes compute_residual_traffic(const plan::Plan& plan);

}  // namespace shardline::reducer
