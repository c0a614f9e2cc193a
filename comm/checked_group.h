#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/piggyback_group.h"
#include "comm/process_group_wrapper.h"

namespace shardline::comm {

// A decorator that verifies that all ranks call the same collectives in the same order. It sends
// the label of each collective in a CollectiveHeader, which adds no round trip. If the labels of
// two ranks differ, both get a CommError that quotes the two labels. Its subgroups and its
// background group are checked too.
class CheckedProcessGroup final : public ProcessGroupWrapper {
 public:
  // `group` must be a PiggybackProcessGroup.
  explicit CheckedProcessGroup(const std::shared_ptr<ProcessGroup>& group);

  void all_to_all(Stream& stream, std::string label,
                  std::vector<SendRecvBuffers> buffers_by_rank) override;
  std::shared_ptr<ProcessGroup> create_subgroup(const std::vector<int>& members) override;
  std::shared_ptr<ProcessGroup> get_background_group() override;

 private:
  std::shared_ptr<PiggybackProcessGroup> group_;
};

}  // namespace shardline::comm
