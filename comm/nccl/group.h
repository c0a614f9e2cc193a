#pragma once

#include <memory>

#include "accelerator/cuda/accelerator.h"
#include "comm/communicator.h"
#include "comm/rendezvous/store.h"

namespace shardline::comm::nccl {

// Creates a group for device memory, with one GPU for each rank of `host`.
//
// Each collective is ordered after all work on the current stream, including the caller's
// collectives. On an error or a timeout, a watchdog thread aborts NCCL, which terminates the
// kernels that wait for a peer, and sets the sticky error of `gpu`.
std::shared_ptr<ProcessGroup> create_process_group(
    const GroupStream& host, const std::shared_ptr<accelerator::cuda::Accelerator>& gpu,
    Timeout timeout);

}  // namespace shardline::comm::nccl
