#pragma once

#include <memory>

#include "ops/kernels.h"

namespace shardline::ops::cuda {

// For any CUDA accelerator.
std::unique_ptr<Kernels> create_kernels();

}  // namespace shardline::ops::cuda
