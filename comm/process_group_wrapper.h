#pragma once

#include "comm/communicator.h"

namespace shardline::comm {

// The base class of groups that wrap a host-memory group and have the same ranks.
class ProcessGroupWrapper : public ProcessGroup {
 public:
  explicit ProcessGroupWrapper(GroupStream host) : host_(std::move(host)) {}

  int get_rank() const final { return host_.group->get_rank(); }
  int get_world_size() const final { return host_.group->get_world_size(); }
  int get_local_world_size() const final { return host_.group->get_local_world_size(); }
  int get_local_rank() const final { return host_.group->get_local_rank(); }

  std::shared_ptr<ProcessGroup> get_background_group() override {
    return host_.group->get_background_group();
  }

  void abort(std::string_view cause) noexcept override { host_.group->abort(cause); }
  Bytes get_bytes_sent() const override { return host_.group->get_bytes_sent(); }

 protected:
  const GroupStream& get_host() const { return host_; }
  GroupStream create_host_subgroup(const std::vector<int>& members) const {
    return {host_.group->create_subgroup(members), host_.stream};
  }

 private:
  GroupStream host_;
};

}  // namespace shardline::comm
