#pragma once

#include <functional>
#include <map>
#include <vector>

#include "comm/communicator.h"
#include "comm/process_group.h"

namespace shardline::comm {

// Returns all process groups of `kind`, each as its members' global ranks in group order. The
// layout is that of get_group_info(). `expert_parallel_size` must divide `world_size`.
std::vector<std::vector<int>> list_groups(ProcessGroupKind kind, int world_size,
                                          int expert_parallel_size);

// This rank's communicator for each ProcessGroupKind. They share their streams, so the collectives
// of all groups are ordered.
class DeviceMesh {
 public:
  // If `expert_parallel_size` is 1, the mesh contains only ProcessGroupKind::kWorld.
  DeviceMesh(const Communicator& world, int expert_parallel_size);

  const Communicator& operator[](ProcessGroupKind kind) const { return communicators_.at(kind); }
  const Communicator& get_world() const { return communicators_.at(ProcessGroupKind::kWorld); }

  // Returns a callback that aborts all groups. It is thread-safe, and may outlive the groups.
  std::function<void(std::string_view cause)> create_abort_callback() const;
  // Returns the bytes that this rank has sent in device collectives.
  Bytes get_bytes_sent() const;

 private:
  std::map<ProcessGroupKind, Communicator> communicators_;
};

}  // namespace shardline::comm
