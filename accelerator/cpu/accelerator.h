#pragma once

#include <memory>

#include "accelerator/accelerator.h"

namespace shardline::accelerator::cpu {

// Creates the CPU backend, in which device memory is RAM and each stream is a thread.
std::shared_ptr<Accelerator> create_accelerator();

}  // namespace shardline::accelerator::cpu
