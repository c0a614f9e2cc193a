#pragma once

#include <memory>

#include "ops/cpu/thread_pool.h"
#include "ops/kernels.h"

namespace shardline::ops::cpu {

// For the CPU accelerator. `thread_pool` must outlive all enqueued work.
std::unique_ptr<Kernels> create_kernels(const ThreadPool& thread_pool);

}  // namespace shardline::ops::cpu
