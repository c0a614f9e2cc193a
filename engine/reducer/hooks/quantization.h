#pragma once

#include "engine/plan/plan.h"
#include "engine/reducer/comm_hook.h"
#include "ops/cpu/thread_pool.h"

namespace shardline::reducer {

// Creates a hook that sends gradients to their owners as int8 codes, with one scale per tensor or
// row. At stage 0 the means are all-gathered in the same format.
std::unique_ptr<CommHook> create_quantization_hook(const plan::Plan& plan,
                                                   accelerator::Accelerator& accelerator,
                                                   const ops::cpu::ThreadPool& thread_pool);

}  // namespace shardline::reducer
