#include "comm/checked_group.h"

#include "base/error.h"
#include "base/hash.h"

namespace shardline::comm {
namespace {

// The tag is the hash of the full label. The payload is a prefix of it, for the error message.
CollectiveHeader make_label_header(std::string_view label) {
  CollectiveHeader header = {.tag = compute_hash(label)};
  label.copy(header.payload.data(), header.payload.size() - 1);
  return header;
}

// Does not assume that a payload received from a peer is null-terminated.
std::string_view get_label_prefix(const CollectiveHeader& header) {
  const std::string_view payload(header.payload.data(), header.payload.size() - 1);
  return payload.substr(0, payload.find('\0'));
}

std::optional<std::string> find_label_mismatch(int rank, const CollectiveHeader& local_header,
                                               int peer, const CollectiveHeader& peer_header) {
  if (peer_header.tag == local_header.tag) return std::nullopt;
  return fmt::format(
      "Collective mismatch: rank {} is {}, but rank {} is {}. All ranks must make the same calls "
      "and, at stage 3, run the same units in the same order. If ranks run different submodules, "
      "list their common parent module in zero.units.",
      rank, get_label_prefix(local_header), peer, get_label_prefix(peer_header));
}

}  // namespace

CheckedProcessGroup::CheckedProcessGroup(const std::shared_ptr<ProcessGroup>& group)
    : ProcessGroupWrapper({.group = group}),
      group_(std::dynamic_pointer_cast<PiggybackProcessGroup>(group)) {
  SHARDLINE_CHECK(group_ != nullptr);
}

void CheckedProcessGroup::all_to_all(Stream& stream, std::string label,
                                     std::vector<SendRecvBuffers> buffers_by_rank) {
  const CollectiveHeader header = make_label_header(label);
  group_->all_to_all_with_header(stream, std::move(label), std::move(buffers_by_rank), header,
                                 find_label_mismatch);
}

std::shared_ptr<ProcessGroup> CheckedProcessGroup::create_subgroup(
    const std::vector<int>& members) {
  return std::make_shared<CheckedProcessGroup>(group_->create_subgroup(members));
}

std::shared_ptr<ProcessGroup> CheckedProcessGroup::get_background_group() {
  return std::make_shared<CheckedProcessGroup>(group_->get_background_group());
}

}  // namespace shardline::comm
