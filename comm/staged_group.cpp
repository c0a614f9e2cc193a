#include "comm/staged_group.h"

#include "comm/process_group_wrapper.h"

namespace shardline::comm {
namespace {

class StagedGroup final : public ProcessGroupWrapper {
 public:
  StagedGroup(GroupStream host, std::shared_ptr<accelerator::Accelerator> accelerator)
      : ProcessGroupWrapper(std::move(host)), accelerator_(std::move(accelerator)) {}

  void all_to_all(Stream& stream, std::string label,
                  std::vector<SendRecvBuffers> buffers_by_rank) override {
    SHARDLINE_CHECK(std::ssize(buffers_by_rank) == get_world_size());
    if (get_world_size() == 1) return;
    buffers_by_rank[get_rank()] = {};
    Bytes required_size;
    for (const auto& [send, receive] : buffers_by_rank) {
      required_size += Bytes(std::ssize(send) + std::ssize(receive));
    }
    if (staging_.size() < required_size) {
      staging_ = accelerator_->allocate_pinned(required_size, kDiskAlignment);
    }

    ByteSpan unused_staging = staging_.get_bytes();
    const auto allocate_staging = [&](std::size_t size) {
      return std::exchange(unused_staging, unused_staging.subspan(size)).first(size);
    };
    std::vector<SendRecvBuffers> staged_buffers;
    for (const auto& [send, receive] : buffers_by_rank) {
      const ByteSpan staged_send = allocate_staging(send.size());
      stream.copy(send, staged_send);
      staged_buffers.push_back({staged_send, allocate_staging(receive.size())});
    }
    stream.synchronize();
    get_host().group->all_to_all(*get_host().stream, std::move(label), staged_buffers);
    get_host().stream->synchronize();
    for (int peer = 0; peer < get_world_size(); ++peer) {
      stream.copy(staged_buffers[peer].receive, buffers_by_rank[peer].receive);
    }
    stream.synchronize();
  }

  std::shared_ptr<ProcessGroup> create_subgroup(const std::vector<int>& members) override {
    return create_staged_group(create_host_subgroup(members), accelerator_);
  }

 private:
  std::shared_ptr<accelerator::Accelerator> accelerator_;
  accelerator::Buffer staging_;
};

}  // namespace

std::shared_ptr<ProcessGroup> create_staged_group(
    GroupStream host, std::shared_ptr<accelerator::Accelerator> accelerator) {
  return std::make_shared<StagedGroup>(std::move(host), std::move(accelerator));
}

}  // namespace shardline::comm
