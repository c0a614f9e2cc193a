// The stub of the CUDA backend for a build without CUDA.
#include "accelerator/cuda/accelerator.h"
#include "base/error.h"

namespace shardline::accelerator::cuda {

int get_device_count() {
  return 0;
}

std::shared_ptr<Accelerator> create_accelerator(int /*device_index*/) {
  throw ConfigError(
      "Shardline was built without CUDA. Rebuild it with nvcc on the PATH, or set device to cpu.");
}

}  // namespace shardline::accelerator::cuda
