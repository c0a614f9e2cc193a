#include "comm/gloo/group.h"

#include <algorithm>
#include <numeric>
#include <set>

#include <fmt/ranges.h>

#include "accelerator/cpu/stream.h"
#include "base/error.h"
#include "comm/checked_group.h"
#include "comm/gloo/transport.h"

namespace shardline::comm {
namespace {

class GlooGroup final : public PiggybackProcessGroup {
 public:
  GlooGroup(std::shared_ptr<GlooTransport> transport, std::vector<int> global_ranks, int rank,
            GlooTransport::Channel channel = GlooTransport::kForeground)
      : transport_(std::move(transport)),
        global_ranks_(std::make_shared<std::vector<int>>(std::move(global_ranks))),
        rank_(rank),
        channel_(channel) {}

  int get_rank() const override { return rank_; }
  int get_world_size() const override { return static_cast<int>(global_ranks_->size()); }
  int get_local_world_size() const override { return transport_->get_local_world_size(); }
  int get_local_rank() const override { return transport_->get_local_rank(); }

  void all_to_all_with_header(Stream& stream, std::string label,
                              std::vector<SendRecvBuffers> buffers_by_rank,
                              const CollectiveHeader& header,
                              HeaderVerifier verify_header) override {
    SHARDLINE_CHECK(buffers_by_rank.size() == global_ranks_->size());
    if (get_world_size() == 1) return;
    stream.launch_host_function([transport = transport_, global_ranks = global_ranks_,
                                 channel = channel_, label = std::move(label),
                                 buffers_by_rank = std::move(buffers_by_rank), header,
                                 verify_header] {
      transport->all_to_all(channel, *global_ranks, label, buffers_by_rank, header, verify_header);
    });
  }

  std::shared_ptr<ProcessGroup> create_subgroup(const std::vector<int>& members) override {
    const std::set<int> unique_members(members.begin(), members.end());
    if (!unique_members.contains(rank_) || unique_members.size() != members.size() ||
        *unique_members.begin() < 0 || *unique_members.rbegin() >= get_world_size()) {
      throw UsageError(
          "create_subgroup: members must be distinct ranks in [0, {}) that include this rank "
          "({}), but is {}.",
          get_world_size(), rank_, members);
    }
    std::vector<int> global_ranks(members.size());
    std::ranges::transform(members, global_ranks.begin(),
                           [&](int rank) { return (*global_ranks_)[rank]; });
    return std::make_shared<GlooGroup>(transport_, std::move(global_ranks),
                                       std::ranges::find(members, rank_) - members.begin(),
                                       channel_);
  }

  std::shared_ptr<ProcessGroup> get_background_group() override {
    return std::make_shared<GlooGroup>(transport_, *global_ranks_, rank_,
                                       GlooTransport::kBackground);
  }

  void abort(std::string_view cause) noexcept override { transport_->abort(cause); }
  Bytes get_bytes_sent() const override { return transport_->get_bytes_sent(); }

 private:
  std::shared_ptr<GlooTransport> transport_;
  std::shared_ptr<const std::vector<int>> global_ranks_;  // Indexed by group rank.
  int rank_;
  GlooTransport::Channel channel_;
};

}  // namespace

std::shared_ptr<ProcessGroup> create_gloo_group(Store& store, int rank, int world_size,
                                                Timeout timeout, TransportMode mode) {
  std::vector<int> global_ranks(world_size);
  std::iota(global_ranks.begin(), global_ranks.end(), 0);
  auto transport = std::make_shared<GlooTransport>(store, rank, world_size, timeout, mode);
  auto group = std::make_shared<CheckedProcessGroup>(
      std::make_shared<GlooGroup>(std::move(transport), std::move(global_ranks), rank));
  // After this barrier no rank reads `store`.
  group->all_to_all(*accelerator::cpu::create_inline_stream(), "connecting",
                    std::vector<SendRecvBuffers>(world_size));
  return group;
}

std::shared_ptr<ProcessGroup> create_single_rank_group() {
  return std::make_shared<GlooGroup>(std::make_shared<GlooTransport>(), std::vector<int>{0}, 0);
}

}  // namespace shardline::comm
