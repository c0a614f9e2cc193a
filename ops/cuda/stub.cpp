// Replaces the CUDA kernels in a build without CUDA.
#include "base/error.h"
#include "ops/compression.h"
#include "ops/cuda/kernels.h"

namespace shardline::ops::cuda {
namespace {

[[noreturn]] void throw_cuda_unavailable() {
  throw ConfigError("Shardline was built without CUDA. Rebuild it with nvcc on the PATH.");
}

}  // namespace

std::unique_ptr<Kernels> create_kernels() {
  throw_cuda_unavailable();
}

std::unique_ptr<CompressionKernels> create_compression() {
  throw_cuda_unavailable();
}

}  // namespace shardline::ops::cuda
