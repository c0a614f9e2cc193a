#include "comm/gloo/transport.h"

#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <future>

#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>

#include "base/error.h"
#include "base/hash.h"

namespace shardline::comm {
namespace {

using Clock = std::chrono::steady_clock;
using gloo::transport::UnboundBuffer;

class StoreAdapter final : public gloo::rendezvous::Store {
 public:
  StoreAdapter(comm::Store& store, Timeout timeout) : store_(store), timeout_(timeout) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    store_.set("gloo-" + key, {data.begin(), data.end()});
  }
  std::vector<char> get(const std::string& key) override {
    const std::string value = store_.get("gloo-" + key, timeout_);
    return {value.begin(), value.end()};
  }
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }

 private:
  comm::Store& store_;
  Timeout timeout_;
};

// Blocks SIGPIPE until destruction, so that a write to a closed connection returns an error instead
// of terminating the process. Threads created in the scope, such as Gloo's, inherit the mask.
class SigpipeGuard {
 public:
  SigpipeGuard() {
    sigemptyset(&sigpipe_mask_);
    sigaddset(&sigpipe_mask_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe_mask_, &saved_mask_);
  }
  SigpipeGuard(const SigpipeGuard&) = delete;
  SigpipeGuard& operator=(const SigpipeGuard&) = delete;
  ~SigpipeGuard() {
    const timespec zero_timeout{};
    sigtimedwait(&sigpipe_mask_, nullptr, &zero_timeout);
    pthread_sigmask(SIG_SETMASK, &saved_mask_, nullptr);
  }

 private:
  sigset_t sigpipe_mask_{};
  sigset_t saved_mask_{};
};

std::string get_hostname() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Gloo's socket thread spins while another thread holds a connection's lock. If it preempts that
// thread on wakeup, it spins for an entire time slice. SCHED_BATCH threads do not preempt on
// wakeup, and a thread inherits the scheduling policy of its creator.
std::shared_ptr<gloo::transport::Device> create_device(
    const gloo::transport::tcp::attr& attributes) {
  return std::async(std::launch::async,
                    [&] {
                      const sched_param priority{};
                      pthread_setschedparam(pthread_self(), SCHED_BATCH, &priority);
                      return gloo::transport::tcp::CreateDevice(attributes);
                    })
      .get();
}

// Debian's and Ubuntu's releases of Gloo differ in how they take the store.
void connect_full_mesh(auto& context, const std::shared_ptr<StoreAdapter>& store, auto device) {
  if constexpr (requires { context.connectFullMesh(*store, device); }) {
    context.connectFullMesh(*store, device);
  } else {
    context.connectFullMesh(store, device);
  }
}

}  // namespace

// Each collective sends one to every peer, concurrently with the data.
struct GlooTransport::ControlMessage {
  CollectiveHeader header;
  std::uintptr_t send_address = 0;  // Set if the peer reads the data by cross-memory attach.
  std::size_t send_size = 0;
};

// The messages of one collective. Until its destruction, abort() can interrupt its waits.
class GlooTransport::PendingCollective {
 public:
  PendingCollective(GlooTransport& transport, Channel channel, const std::string& label)
      : transport_(transport),
        channel_(channel),
        label_(label),
        deadline_(Clock::now() + transport.timeout_) {
    const std::lock_guard lock(transport_.state_mutex_);
    if (!transport_.error_message_.empty()) throw CommError("{}", transport_.error_message_);
    transport_.active_buffers_[channel_] = &buffers_;
  }
  PendingCollective(const PendingCollective&) = delete;
  PendingCollective& operator=(const PendingCollective&) = delete;
  ~PendingCollective() {
    const std::lock_guard lock(transport_.state_mutex_);
    transport_.active_buffers_[channel_] = nullptr;
  }

  void post_send_recv(int peer, std::uint64_t slot, const SendRecvBuffers& buffers) {
    if (!buffers.receive.empty()) post_message(peer, slot, buffers.receive, false);
    if (!buffers.send.empty()) post_message(peer, slot, buffers.send, true);
  }

  void read_peer_memory(int peer, std::uintptr_t address, ByteSpan destination) {
    attach_peer_error(peer, [&] {
      transport_.cross_memory_attach_.read_peer_memory(peer, address, destination);
    });
  }

  // Blocks until every rank in `peers` has also called this.
  void run_barrier(std::span<const int> peers, std::uint64_t slot) {
    const std::size_t begin = get_message_count();
    for (const int peer : peers) {
      const ByteSpan barrier_buffer = barrier_buffers_.emplace_back();
      post_send_recv(peer, slot, {barrier_buffer.first(1), barrier_buffer.last(1)});
    }
    wait_for_messages(begin, get_message_count());
  }

  std::size_t get_message_count() const { return messages_.size(); }

  void wait_for_messages(std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      const auto remaining_time =
          std::max(std::chrono::ceil<Timeout>(deadline_ - Clock::now()), Timeout(1));
      attach_peer_error(messages_[i].peer, [&] {
        if (!(messages_[i].is_send ? buffers_[i]->waitSend(remaining_time)
                                   : buffers_[i]->waitRecv(remaining_time))) {
          throw std::runtime_error("this rank has aborted");
        }
      });
    }
  }

  [[noreturn]] void throw_comm_error(std::string message, bool is_global_header_mismatch = false) {
    const std::lock_guard lock(transport_.state_mutex_);
    if (transport_.error_message_.empty()) transport_.error_message_ = std::move(message);
    if (is_global_header_mismatch) transport_.has_global_header_mismatch_ = true;
    throw CommError("{}", transport_.error_message_);
  }

 private:
  struct Message {
    int peer;
    bool is_send;
  };

  void post_message(int peer, std::uint64_t slot, ConstByteSpan bytes, bool is_send) {
    attach_peer_error(peer, [&] {
      const std::lock_guard lock(transport_.state_mutex_);
      if (!transport_.error_message_.empty()) throw std::runtime_error("this rank has aborted");
      UnboundBuffer& buffer = *buffers_.emplace_back(transport_.context_->createUnboundBuffer(
          const_cast<std::byte*>(bytes.data()), bytes.size()));
      messages_.push_back({peer, is_send});
      is_send ? buffer.send(peer, slot) : buffer.recv(peer, slot);
    });
  }

  void attach_peer_error(int peer, const auto& action) {
    try {
      action();
    } catch (const std::exception& error) {
      if (Clock::now() >= deadline_) {
        throw_comm_error(fmt::format(
            "Rank {} timed out after {} s waiting for rank {} while {}. Every rank must "
            "make this call; if that rank is only slow, raise `timeout`.",
            transport_.rank_, std::chrono::duration<double>(transport_.timeout_).count(), peer,
            label_));
      }
      throw_comm_error(
          fmt::format("Rank {} lost the connection to rank {} while {}. Check that rank's output. "
                      "Cause: {}",
                      transport_.rank_, peer, label_, error.what()));
    }
  }

  GlooTransport& transport_;
  Channel channel_;
  const std::string& label_;
  Clock::time_point deadline_;
  std::deque<std::array<std::byte, 2>> barrier_buffers_;
  std::vector<std::unique_ptr<UnboundBuffer>> buffers_;
  std::vector<Message> messages_;
};

GlooTransport::GlooTransport(Store& store, int rank, int world_size, Timeout timeout,
                             TransportMode mode)
    : rank_(rank), local_world_size_(0), timeout_(timeout) {
  const SigpipeGuard sigpipe_guard;
  try {
    const std::string hostname = get_hostname();
    store.set(fmt::format("host-{}", rank), hostname);
    std::vector<int> local_peers;
    for (int peer = 0; peer < world_size; ++peer) {
      if (store.get(fmt::format("host-{}", peer), timeout) != hostname) continue;
      ++local_world_size_;
      if (peer < rank) ++local_rank_;
      if (peer != rank) local_peers.push_back(peer);
    }
    if (mode == TransportMode::kAuto) {
      cross_memory_attach_ = CrossMemoryAttach(store, rank, world_size, local_peers, timeout);
    }

    gloo::transport::tcp::attr attributes;
    if (const char* interface = std::getenv("GLOO_SOCKET_IFNAME")) attributes.iface = interface;
    if (attributes.iface.empty()) {
      attributes.hostname = local_world_size_ == world_size ? "127.0.0.1" : hostname;
    }
    auto context = std::make_shared<gloo::rendezvous::Context>(rank, world_size);
    context->setTimeout(timeout);
    connect_full_mesh(*context, std::make_shared<StoreAdapter>(store, timeout),
                      create_device(attributes));
    context_ = std::move(context);
  } catch (const std::exception& error) {
    throw CommError(
        "Rank {} of {} could not connect to its peers. Check that all ranks were started and, for "
        "multiple hosts, set GLOO_SOCKET_IFNAME. Cause: {}",
        rank, world_size, error.what());
  }
}

void GlooTransport::all_to_all(Channel channel, std::span<const int> global_ranks,
                               const std::string& label,
                               std::span<const SendRecvBuffers> buffers_by_rank,
                               const CollectiveHeader& header, HeaderVerifier verify_header) {
  const SigpipeGuard sigpipe_guard;
  const std::lock_guard lock(channel_mutexes_[channel]);
  std::vector<ControlMessage> local_controls(global_ranks.size(), {.header = header});
  std::vector<ControlMessage> peer_controls(global_ranks.size());
  PendingCollective collective(*this, channel, label);
  const auto for_each_peer = [&](const auto& action) {
    for (std::size_t i = 0; i < global_ranks.size(); ++i) {
      if (global_ranks[i] != rank_) action(i, global_ranks[i], buffers_by_rank[i]);
    }
  };

  // The slot of a control message does not depend on header.tag, so control messages always match.
  // The slot of the data does, so data is never received by a collective with another tag.
  constexpr std::uint64_t kSlotsPerChannel = 3;
  const std::uint64_t slot = compute_hash(std::as_bytes(global_ranks)) + channel * kSlotsPerChannel;
  for_each_peer([&](std::size_t i, int peer, const SendRecvBuffers& buffers) {
    local_controls[i].send_size = buffers.send.size();
    if (uses_cross_memory_attach(peer, buffers.send)) {
      local_controls[i].send_address = reinterpret_cast<std::uintptr_t>(buffers.send.data());
    }
    collective.post_send_recv(peer, slot,
                              {std::as_bytes(std::span(&local_controls[i], 1)),
                               std::as_writable_bytes(std::span(&peer_controls[i], 1))});
  });
  const std::size_t control_message_count = collective.get_message_count();
  std::vector<int> attached_peers;
  for_each_peer([&](std::size_t /*i*/, int peer, SendRecvBuffers buffers) {
    bytes_sent_ += std::ssize(buffers.send);
    if (uses_cross_memory_attach(peer, buffers.send) ||
        uses_cross_memory_attach(peer, buffers.receive)) {
      attached_peers.push_back(peer);
    }
    if (uses_cross_memory_attach(peer, buffers.send)) buffers.send = {};
    if (uses_cross_memory_attach(peer, buffers.receive)) buffers.receive = {};
    collective.post_send_recv(peer, slot ^ header.tag, buffers);
  });

  collective.wait_for_messages(0, control_message_count);
  const bool includes_all_ranks = std::ssize(global_ranks) == context_->size;
  for_each_peer([&](std::size_t i, int peer, const SendRecvBuffers& buffers) {
    if (verify_header != nullptr) {
      if (auto message = verify_header(rank_, header, peer, peer_controls[i].header)) {
        collective.throw_comm_error(std::move(*message), includes_all_ranks);
      }
    }
    if (peer_controls[i].send_size != buffers.receive.size()) {
      collective.throw_comm_error(
          fmt::format("Message size mismatch: rank {} expects {} bytes from rank {} while {}, but "
                      "that rank sends {} bytes.",
                      rank_, buffers.receive.size(), peer, label, peer_controls[i].send_size));
    }
  });
  for_each_peer([&](std::size_t i, int peer, const SendRecvBuffers& buffers) {
    if (uses_cross_memory_attach(peer, buffers.receive)) {
      collective.read_peer_memory(peer, peer_controls[i].send_address, buffers.receive);
    }
  });
  collective.wait_for_messages(control_message_count, collective.get_message_count());
  // The first barrier tells each sender that its buffer has been read. The second tells each
  // receiver that the sender had not failed and reused that buffer during the read.
  collective.run_barrier(attached_peers, slot + 1);
  collective.run_barrier(attached_peers, slot + 2);
}

bool GlooTransport::uses_cross_memory_attach(int peer, ConstByteSpan bytes) const {
  // For smaller messages, the two barriers cost more than the saved copy.
  constexpr Bytes kMinCrossMemoryAttachSize = kKiB * 256;
  return Bytes(std::ssize(bytes)) >= kMinCrossMemoryAttachSize &&
         cross_memory_attach_.can_access_peer(peer);
}

void GlooTransport::abort(std::string_view cause) noexcept {
  {
    const std::lock_guard lock(state_mutex_);
    if (!context_) return;
    if (error_message_.empty()) error_message_ = cause;
    for (const auto* buffers : active_buffers_) {
      for (std::size_t i = 0; buffers != nullptr && i < buffers->size(); ++i) {
        (*buffers)[i]->abortWaitRecv();
        (*buffers)[i]->abortWaitSend();
      }
    }
    // Every peer detects the same mismatch. Closing the connections could replace that error by a
    // less specific connection error.
    if (has_global_header_mismatch_) return;
  }
  const std::scoped_lock lock(channel_mutexes_[kForeground], channel_mutexes_[kBackground]);
  context_->closeConnections();
}

}  // namespace shardline::comm
