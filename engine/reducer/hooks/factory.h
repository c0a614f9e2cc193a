#pragma once

#include <memory>

#include "engine/plan/plan.h"
#include "engine/reducer/comm_hook.h"
#include "ops/cpu/thread_pool.h"

namespace shardline::reducer {

// Creates the built-in hook that `plan.hook` names. The arguments must outlive it.
std::unique_ptr<CommHook> create_hook(const plan::Plan& plan, accelerator::Accelerator& accelerator,
                                      const ops::cpu::ThreadPool& thread_pool);

}  // namespace shardline::reducer
