// The stub of the NCCL backend for a build without CUDA.
#include "base/error.h"
#include "comm/nccl/group.h"

namespace shardline::comm::nccl {

std::shared_ptr<ProcessGroup> create_process_group(
    const GroupStream& /*host*/, const std::shared_ptr<accelerator::cuda::Accelerator>& /*gpu*/,
    Timeout /*timeout*/) {
  throw ConfigError("Shardline was built without CUDA. Rebuild it with nvcc on the PATH.");
}

}  // namespace shardline::comm::nccl
