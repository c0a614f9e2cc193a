#pragma once

#include <memory>

#include "comm/communicator.h"

namespace shardline::comm {

// Creates a group for device memory that stages the data in pinned memory and sends it over `host`.
// Each collective blocks. It is used if ranks share a GPU, which NCCL does not support, or if the
// world size is 1.
std::shared_ptr<ProcessGroup> create_staged_group(
    GroupStream host, std::shared_ptr<accelerator::Accelerator> accelerator);

}  // namespace shardline::comm
