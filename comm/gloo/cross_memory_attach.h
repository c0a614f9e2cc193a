#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "base/bytes.h"
#include "comm/rendezvous/store.h"

namespace shardline::comm {

// Reads the memory of other ranks on this host with process_vm_readv(), which takes one copy where
// a socket takes two. A peer is accessible only if each of the two ranks can read the other's
// memory. Many systems restrict that to debuggers; then no peer is accessible.
class CrossMemoryAttach {
 public:
  CrossMemoryAttach() = default;
  // Every rank in `local_peers` must also call this, with `rank` in its `local_peers`.
  CrossMemoryAttach(Store& store, int rank, int world_size, const std::vector<int>& local_peers,
                    Timeout timeout);

  bool can_access_peer(int peer) const { return !peer_pids_.empty() && peer_pids_[peer] != 0; }

  // Copies from `address` in the process of `peer`. Throws std::system_error on failure.
  void read_peer_memory(int peer, std::uintptr_t address, ByteSpan destination) const;

 private:
  std::vector<pid_t> peer_pids_;  // Indexed by rank. Zero for an inaccessible peer.
  // A PID may identify a different process in another container, so a peer verifies the PID by
  // reading this random value.
  std::unique_ptr<std::uint64_t> token_;
};

}  // namespace shardline::comm
