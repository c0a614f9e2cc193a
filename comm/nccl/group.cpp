#include "comm/nccl/group.h"

#include "accelerator/cuda/stream.h"
#include "comm/nccl/communicator.h"
#include "comm/process_group_wrapper.h"

namespace shardline::comm::nccl {
namespace {

using accelerator::cuda::get_cuda_stream;

// Returns the first error. Calls ncclGroupEnd() even if a send or a receive fails.
ncclResult_t enqueue_send_recv(const Library& nccl, ncclComm_t communicator, int rank,
                               std::span<const SendRecvBuffers> buffers_by_rank,
                               cudaStream_t stream) {
  ncclResult_t result = nccl.group_start();
  if (result != ncclSuccess) return result;
  const auto record_result = [&](ncclResult_t call_result) {
    if (result == ncclSuccess || result == ncclInProgress) result = call_result;
  };
  for (int peer = 0; peer < std::ssize(buffers_by_rank); ++peer) {
    const auto& [send, receive] = buffers_by_rank[peer];
    if (peer == rank) continue;
    if (!send.empty()) {
      record_result(nccl.send(send.data(), send.size(), ncclUint8, peer, communicator, stream));
    }
    if (!receive.empty()) {
      record_result(
          nccl.recv(receive.data(), receive.size(), ncclUint8, peer, communicator, stream));
    }
  }
  record_result(nccl.group_end());
  return result;
}

class NcclGroup final : public ProcessGroupWrapper {
 public:
  NcclGroup(const GroupStream& host, std::shared_ptr<accelerator::cuda::Accelerator> gpu,
            Timeout timeout)
      : ProcessGroupWrapper(host),
        gpu_(std::move(gpu)),
        timeout_(timeout),
        communicator_(host, gpu_, timeout) {
    // NCCL connects two ranks lazily, and allocates device memory for it, at their first transfer
    // of each kind. This warmup does it before the caller's caching allocator can hold all memory.
    constexpr Bytes kWarmupPartitionSize = kKiB * 32;
    const accelerator::Buffer warmup_buffer =
        gpu_->allocate(kWarmupPartitionSize * (get_world_size() + 1));
    const auto stream = gpu_->create_stream("warm-up");
    std::vector<SendRecvBuffers> buffers_by_rank(get_world_size());
    for (int peer = 0; peer < get_world_size(); ++peer) {
      buffers_by_rank[peer] = {
          warmup_buffer.get_bytes().last(kWarmupPartitionSize.value()),
          subspan(warmup_buffer.get_bytes(), kWarmupPartitionSize * peer, kWarmupPartitionSize)};
    }
    NcclGroup::all_to_all(*stream, "warming up NCCL", std::move(buffers_by_rank));
    NcclGroup::all_gather(
        *stream, "warming up NCCL",
        subspan(warmup_buffer.get_bytes(), Bytes(), kWarmupPartitionSize * get_world_size()));
    stream->synchronize();
    bytes_sent_ = {};
  }

  void all_to_all(Stream& stream, std::string label,
                  std::vector<SendRecvBuffers> buffers_by_rank) override {
    SHARDLINE_CHECK(std::ssize(buffers_by_rank) == get_world_size());
    enqueue_collective(stream, label, [&](const Library& nccl, ncclComm_t communicator) {
      return enqueue_send_recv(nccl, communicator, get_rank(), buffers_by_rank,
                               get_cuda_stream(stream));
    });
    for (int peer = 0; peer < get_world_size(); ++peer) {
      if (peer != get_rank()) bytes_sent_ += Bytes(std::ssize(buffers_by_rank[peer].send));
    }
  }

  void all_gather(Stream& stream, std::string label, ByteSpan buffer) override {
    SHARDLINE_CHECK(buffer.size() % get_world_size() == 0);
    if (buffer.empty()) return;
    const std::size_t partition_size = buffer.size() / get_world_size();
    enqueue_collective(stream, label, [&](const Library& nccl, ncclComm_t communicator) {
      return nccl.all_gather(&buffer[partition_size * get_rank()], buffer.data(), partition_size,
                             ncclUint8, communicator, get_cuda_stream(stream));
    });
    bytes_sent_ += Bytes(static_cast<std::int64_t>(buffer.size() - partition_size));
  }

  // Creates a new communicator, because ncclCommSplit() would need the non-members to call it too.
  std::shared_ptr<ProcessGroup> create_subgroup(const std::vector<int>& members) override {
    return create_process_group(create_host_subgroup(members), gpu_, timeout_);
  }

  void abort(std::string_view cause) noexcept override { communicator_.abort(cause); }
  Bytes get_bytes_sent() const override { return bytes_sent_; }

 private:
  void enqueue_collective(Stream& stream, const std::string& label,
                          const NcclCommunicator::NcclCall& call) {
    stream.wait_event(gpu_->get_current_stream().record_event());
    communicator_.enqueue_collective(stream, label, call);
  }

  std::shared_ptr<accelerator::cuda::Accelerator> gpu_;
  Timeout timeout_;
  NcclCommunicator communicator_;
  Bytes bytes_sent_;
};

}  // namespace

std::shared_ptr<ProcessGroup> create_process_group(
    const GroupStream& host, const std::shared_ptr<accelerator::cuda::Accelerator>& gpu,
    Timeout timeout) {
  return std::make_shared<NcclGroup>(host, gpu, timeout);
}

}  // namespace shardline::comm::nccl
