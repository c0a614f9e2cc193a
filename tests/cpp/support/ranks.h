#pragma once

#include <functional>
#include <memory>

#include "comm/gloo/group.h"

namespace shardline::tests {

// Runs `body` on `world_size` threads, one for each rank, connected by Gloo over loopback, and
// rethrows the first exception. A rank that throws aborts its group, so that the other ranks do not
// wait for it. `timeout` also applies to the rendezvous.
void run_ranks(int world_size, comm::Timeout timeout,
               const std::function<void(std::shared_ptr<comm::ProcessGroup>)>& body,
               comm::TransportMode transport_mode = comm::TransportMode::kAuto);

}  // namespace shardline::tests
