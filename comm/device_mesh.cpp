#include "comm/device_mesh.h"

namespace shardline::comm {
namespace {

// The ranks form a grid, so a group's index is its members' rank along the other dimension.
int get_group_index(ProcessGroupKind kind, int rank, int world_size, int expert_parallel_size) {
  if (kind == ProcessGroupKind::kWorld) return 0;
  const ProcessGroupKind other_kind = kind == ProcessGroupKind::kExpertParallel
                                          ? ProcessGroupKind::kExpertDataParallel
                                          : ProcessGroupKind::kExpertParallel;
  return get_group_info(other_kind, rank, world_size, expert_parallel_size).rank;
}

}  // namespace

std::vector<std::vector<int>> list_groups(ProcessGroupKind kind, int world_size,
                                          int expert_parallel_size) {
  SHARDLINE_CHECK(world_size > 0 && expert_parallel_size > 0 &&
                  world_size % expert_parallel_size == 0);
  const int group_size = get_group_info(kind, 0, world_size, expert_parallel_size).world_size;
  std::vector groups(world_size / group_size, std::vector<int>(group_size));
  for (int rank = 0; rank < world_size; ++rank) {
    const int index = get_group_index(kind, rank, world_size, expert_parallel_size);
    groups[index][get_group_info(kind, rank, world_size, expert_parallel_size).rank] = rank;
  }
  return groups;
}

DeviceMesh::DeviceMesh(const Communicator& world, int expert_parallel_size)
    : communicators_({{ProcessGroupKind::kWorld, world}}) {
  if (expert_parallel_size == 1) return;
  for (const ProcessGroupKind kind :
       {ProcessGroupKind::kExpertParallel, ProcessGroupKind::kExpertDataParallel}) {
    const int index =
        get_group_index(kind, world.get_rank(), world.get_world_size(), expert_parallel_size);
    const std::vector<int> members =
        list_groups(kind, world.get_world_size(), expert_parallel_size)[index];

    Communicator& communicator = communicators_[kind] = world;
    communicator.host.group = world.host.group->create_subgroup(members);
    communicator.device.group = world.device.group->create_subgroup(members);
  }
}

std::function<void(std::string_view)> DeviceMesh::create_abort_callback() const {
  std::vector<std::weak_ptr<ProcessGroup>> groups;
  for (const auto& [kind, communicator] : communicators_) {
    groups.insert(groups.end(), {communicator.host.group, communicator.device.group});
  }
  return [groups](std::string_view cause) {
    for (const std::weak_ptr<ProcessGroup>& group : groups) {
      if (const auto locked_group = group.lock()) locked_group->abort(cause);
    }
  };
}

Bytes DeviceMesh::get_bytes_sent() const {
  Bytes bytes_sent;
  for (const auto& [kind, communicator] : communicators_) {
    // Gloo subgroups share the connections and the byte counter of their parent group.
    if (kind == ProcessGroupKind::kWorld || communicator.has_separate_device_backend) {
      bytes_sent += communicator.device.group->get_bytes_sent();
    }
  }
  return bytes_sent;
}

}  // namespace shardline::comm
