#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "comm/gloo/cross_memory_attach.h"
#include "comm/gloo/group.h"
#include "comm/piggyback_group.h"

namespace gloo {
class Context;
namespace transport {
class UnboundBuffer;
}
}  // namespace gloo

namespace shardline::comm {

// The Gloo connections between all ranks of a job. A group and its subgroups share one transport.
//
// It uses point-to-point messages rather than Gloo's collectives, so that the buffers of different
// peers need not be contiguous, this rank's data is not copied, and a control message is sent
// concurrently with the data.
class GlooTransport {
 public:
  // Collectives on different channels may run concurrently.
  enum Channel : std::uint8_t { kForeground, kBackground, kChannelCount };

  GlooTransport() = default;  // For a single rank.
  GlooTransport(Store& store, int rank, int world_size, Timeout timeout, TransportMode mode);

  // The blocking implementation of PiggybackProcessGroup::all_to_all_with_header().
  // buffers_by_rank[i] is exchanged with global_ranks[i].
  void all_to_all(Channel channel, std::span<const int> global_ranks, const std::string& label,
                  std::span<const SendRecvBuffers> buffers_by_rank, const CollectiveHeader& header,
                  HeaderVerifier verify_header);
  void abort(std::string_view cause) noexcept;

  int get_local_world_size() const { return local_world_size_; }
  int get_local_rank() const { return local_rank_; }
  Bytes get_bytes_sent() const { return Bytes(bytes_sent_); }

 private:
  class PendingCollective;

  struct ControlMessage;

  // Returns whether the receiver reads `bytes` from the sender's memory instead of from the socket.
  bool uses_cross_memory_attach(int peer, ConstByteSpan bytes) const;

  int rank_ = 0;
  int local_world_size_ = 1;
  int local_rank_ = 0;
  Timeout timeout_{};
  CrossMemoryAttach cross_memory_attach_;
  std::shared_ptr<gloo::Context> context_;
  std::atomic<std::int64_t> bytes_sent_ = 0;

  std::array<std::mutex, kChannelCount> channel_mutexes_;  // Held for an entire collective.
  std::mutex state_mutex_;                                 // Guards the members below.
  std::array<std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>>*, kChannelCount>
      active_buffers_{};
  std::string error_message_;
  // Set if a header was rejected in a collective that includes every rank of the job.
  bool has_global_header_mismatch_ = false;
};

}  // namespace shardline::comm
