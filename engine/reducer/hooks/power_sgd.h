#pragma once

#include "engine/plan/plan.h"
#include "engine/reducer/comm_hook.h"
#include "ops/cpu/thread_pool.h"

namespace shardline::reducer {

// Creates the PowerSGD hook (Vogels, Karimireddy and Jaggi, 2019), plain or batched. It runs one
// power iteration per backward pass, and sends only the two low-rank factors.
std::unique_ptr<CommHook> create_power_sgd_hook(const plan::Plan& plan,
                                                accelerator::Accelerator& accelerator,
                                                const ops::cpu::ThreadPool& thread_pool);

}  // namespace shardline::reducer
