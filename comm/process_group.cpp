#include "comm/process_group.h"

#include <algorithm>

#include "base/error.h"

namespace shardline::comm {
namespace {

// The last partitions are shorter, or empty, if `partition_count` does not divide buffer.size().
ByteSpan get_partition(ByteSpan buffer, int index, int partition_count) {
  const auto partition_size =
      static_cast<std::size_t>(ceil_div(std::ssize(buffer), partition_count));
  const ByteSpan remainder = buffer.subspan(std::min(index * partition_size, buffer.size()));
  return remainder.first(std::min(partition_size, remainder.size()));
}

std::vector<SendRecvBuffers> make_all_gather_buffers(ByteSpan buffer, int rank, int world_size) {
  std::vector<SendRecvBuffers> buffers_by_rank(world_size);
  for (int peer = 0; peer < world_size; ++peer) {
    buffers_by_rank[peer] = {get_partition(buffer, rank, world_size),
                             get_partition(buffer, peer, world_size)};
  }
  return buffers_by_rank;
}

}  // namespace

void ProcessGroup::all_gather(Stream& stream, std::string label, ByteSpan buffer) {
  SHARDLINE_CHECK(buffer.size() % get_world_size() == 0);
  all_to_all(stream, std::move(label),
             make_all_gather_buffers(buffer, get_rank(), get_world_size()));
}

void ProcessGroup::broadcast(Stream& stream, const std::string& label, ByteSpan buffer) {
  const std::string label_with_size = fmt::format("{} ({} bytes)", label, buffer.size());
  std::vector<SendRecvBuffers> scatter_buffers(get_world_size());
  std::vector<SendRecvBuffers> all_gather_buffers =
      make_all_gather_buffers(buffer, get_rank(), get_world_size());
  if (get_rank() == 0) {
    for (int peer = 0; peer < get_world_size(); ++peer) {
      scatter_buffers[peer].send = std::exchange(all_gather_buffers[peer].receive, {});
    }
  } else {
    scatter_buffers[0].receive = get_partition(buffer, get_rank(), get_world_size());
    all_gather_buffers[0].send = {};
  }
  all_to_all(stream, label_with_size, std::move(scatter_buffers));
  all_to_all(stream, label_with_size, std::move(all_gather_buffers));
}

}  // namespace shardline::comm
