#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "accelerator/accelerator.h"

namespace shardline::comm {

// The process groups that a rank belongs to. With a world size of 4 and an expert-parallel size of
// 2, rank 1 is in the expert-parallel group {0, 1} and the expert-data-parallel group {1, 3}.
enum class ProcessGroupKind : std::uint8_t {
  kWorld,
  kExpertParallel,      // Consecutive ranks that partition the experts and exchange tokens.
  kExpertDataParallel,  // The ranks that hold the same experts.
};

// A rank's position in one of its process groups. `rank` and `world_size` are relative to the group
// of `kind`.
struct GroupInfo {
  ProcessGroupKind kind = ProcessGroupKind::kWorld;
  int rank = 0;
  int world_size = 1;

  bool operator==(const GroupInfo&) const = default;
};

// Returns the position of global rank `rank` in its group of `kind`. `world_size` is the global
// world size, and `expert_parallel_size` must divide it.
constexpr GroupInfo get_group_info(ProcessGroupKind kind, int rank, int world_size,
                                   int expert_parallel_size) {
  if (kind == ProcessGroupKind::kExpertParallel) {
    return {kind, rank % expert_parallel_size, expert_parallel_size};
  }
  if (kind == ProcessGroupKind::kExpertDataParallel) {
    return {kind, rank / expert_parallel_size, world_size / expert_parallel_size};
  }
  return {kind, rank, world_size};
}

// The buffers that this rank sends to and receives from one peer. Either may be empty.
struct SendRecvBuffers {
  ConstByteSpan send;
  ByteSpan receive;
};

// A group of ranks with collectives on raw bytes. It has no reductions: kernels compute those, in
// rank order.
//
// Order:     all members must call the same collectives in the same order, and enqueue those of a
//            group and its subgroups on one stream. `label` describes the purpose of a call, as in
//            "gathering unit 'h.3'". On host memory, ranks whose labels differ get a CommError that
//            quotes both. On device memory NCCL does not compare labels.
// Ownership: a collective is enqueued on `stream`, and may return before it completes. The caller
//            owns the buffers, and must keep them valid and not modify them until it has completed.
// Failure:   CommError is reported through `stream`. Every wait for a peer has a timeout. After one
//            failure, all later collectives fail.
// Threads:   one thread at a time may enqueue collectives; see also get_background_group(). abort()
//            and the rank and size getters are thread-safe.
class ProcessGroup {
 public:
  using Stream = accelerator::Stream;

  virtual ~ProcessGroup() = default;

  // Return this rank's index in the group, and the number of ranks in the group.
  virtual int get_rank() const = 0;
  virtual int get_world_size() const = 0;

  // Return the number of ranks of the entire job that run on this host, and this rank's index among
  // them.
  virtual int get_local_world_size() const = 0;
  virtual int get_local_rank() const = 0;

  // Sends buffers_by_rank[peer].send to each peer, and receives buffers_by_rank[peer].receive from
  // it. `buffers_by_rank` has get_world_size() entries, and this rank's entry is ignored. The size
  // of each receive buffer must equal the size of the peer's send buffer.
  virtual void all_to_all(Stream& stream, std::string label,
                          std::vector<SendRecvBuffers> buffers_by_rank) = 0;

  // In-place all-gather. `buffer` consists of get_world_size() partitions of equal size, and this
  // rank must have filled partition get_rank().
  virtual void all_gather(Stream& stream, std::string label, ByteSpan buffer);

  // Copies rank 0's `buffer` to all ranks, which must pass equal sizes. It is a scatter followed by
  // an all-gather, so rank 0 sends each byte only once.
  void broadcast(Stream& stream, const std::string& label, ByteSpan buffer);

  // Creates a group in which rank i is rank members[i] of this group. Only the members call it.
  // Throws UsageError unless `members` are distinct, valid ranks that include this rank.
  virtual std::shared_ptr<ProcessGroup> create_subgroup(const std::vector<int>& members) = 0;

  // Returns a group of the same ranks for host memory, whose collective order is independent of
  // this group's. It is for one background thread, and shares this group's connections and error
  // state.
  virtual std::shared_ptr<ProcessGroup> get_background_group() = 0;

  // Fails this rank's pending and later collectives with `cause` as the error message. A peer fails
  // when it next communicates with this rank. Thread-safe.
  virtual void abort(std::string_view cause) noexcept = 0;

  // Returns the payload bytes that this rank has sent. Groups that share connections share the
  // counter.
  virtual Bytes get_bytes_sent() const = 0;
};

}  // namespace shardline::comm
