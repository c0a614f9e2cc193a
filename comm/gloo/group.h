#pragma once

#include <memory>

#include "comm/process_group.h"
#include "comm/rendezvous/store.h"

namespace shardline::comm {

// Whether ranks on one host may transfer large messages by cross-memory attach (kAuto).
enum class TransportMode : std::uint8_t { kAuto, kSocketsOnly };

// Creates a group for host memory over TCP, wrapped in a CheckedProcessGroup. If all ranks are on
// one host they use loopback; otherwise each uses the address of its host name. GLOO_SOCKET_IFNAME
// overrides the interface. After this call returns, no rank uses `store`.
std::shared_ptr<ProcessGroup> create_gloo_group(Store& store, int rank, int world_size,
                                                Timeout timeout,
                                                TransportMode mode = TransportMode::kAuto);

// Creates a group with a world size of 1, which needs no rendezvous.
std::shared_ptr<ProcessGroup> create_single_rank_group();

}  // namespace shardline::comm
