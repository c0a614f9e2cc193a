// A test double of libnccl.so.2 for ranks that are threads on simulated GPUs.
//
// Each pair of ranks compares its transfers in issue order, and any mismatch in kind, count or
// dtype is a violation. As in NCCL, a call on a non-blocking communicator returns before its work
// is enqueued, and the work completes only with the peers' work or on an abort.
#include <nccl.h>

#include <array>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include <fmt/core.h>

#include "tests/cpp/simulator/simulator.h"

namespace sim = shardline::simulator;

namespace {

struct Transfer {
  bool is_send;
  int peer;
  std::byte* data;
  std::size_t size;
  std::string description;
};

// The one-way channel from one rank to another.
struct Link {
  // Transfers that only the receiver (index 0) or only the sender (index 1) has issued.
  std::array<std::deque<std::string>, 2> unmatched;
  std::deque<std::vector<std::byte>> messages;
};

struct World {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<int, int> devices;  // By rank.
  std::map<std::pair<int, int>, Link> links;
};

struct RankState {
  std::shared_ptr<World> world;
  int rank;
  int world_size;
  int device;
  // A byte that all of a GPU's collectives write, whatever their communicator: NCCL may deadlock
  // unless they are ordered.
  void* ordering_byte = nullptr;
  bool aborted = false;
};

std::mutex worlds_mutex;
std::map<std::string, std::shared_ptr<World>> worlds;

void execute_transfers(RankState& rank_state, const std::vector<Transfer>& transfers) {
  std::unique_lock lock(rank_state.world->mutex);
  sim::access_memory(rank_state.ordering_byte, 1, true);
  const bool has_fault = sim::get_nccl_fault(rank_state.device) != sim::NcclFault::kNone;
  for (const Transfer& transfer : transfers) {
    if (!transfer.is_send || has_fault) continue;
    const auto* data =
        static_cast<const std::byte*>(sim::access_memory(transfer.data, transfer.size, false));
    rank_state.world->links[{rank_state.rank, transfer.peer}].messages.emplace_back(
        data, data + transfer.size);
  }
  rank_state.world->changed.notify_all();
  for (const Transfer& transfer : transfers) {
    if (transfer.is_send) continue;
    auto& messages = rank_state.world->links[{transfer.peer, rank_state.rank}].messages;
    rank_state.world->changed.wait(
        lock, [&] { return rank_state.aborted || (!has_fault && !messages.empty()); });
    if (rank_state.aborted) return;
    std::memcpy(sim::access_memory(transfer.data, transfer.size, true), messages.front().data(),
                std::min(transfer.size, messages.front().size()));
    messages.pop_front();
  }
}

void match_transfer(RankState& rank_state, const Transfer& transfer) {
  const std::lock_guard lock(rank_state.world->mutex);
  Link& link =
      rank_state.world->links[transfer.is_send ? std::pair(rank_state.rank, transfer.peer)
                                               : std::pair(transfer.peer, rank_state.rank)];
  std::deque<std::string>& peer_unmatched = link.unmatched.at(transfer.is_send ? 0 : 1);
  if (peer_unmatched.empty()) {
    return link.unmatched.at(transfer.is_send ? 1 : 0).push_back(transfer.description);
  }
  if (peer_unmatched.front() != transfer.description) {
    sim::report_violation(fmt::format("NCCL ranks differ: {} on this rank, {} on the peer",
                                      transfer.description, peer_unmatched.front()));
  }
  peer_unmatched.pop_front();
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): these are NCCL's names.
struct ncclComm {
  std::shared_ptr<RankState> rank_state;
  std::vector<Transfer> transfers;  // Of the call in progress.
  cudaStream_t stream = nullptr;
  int remaining_poll_count = 0;  // Until that call is complete.
  bool finalized = false;
};

namespace {

thread_local int group_depth = 0;
thread_local ncclComm* grouped_communicator = nullptr;

ncclResult_t begin_async_call(ncclComm& comm) {
  comm.remaining_poll_count = 2;
  return ncclInProgress;
}

void add_transfer(ncclComm& comm, cudaStream_t stream, const char* kind, bool is_send, int peer,
                  const void* data, std::size_t numel, ncclDataType_t dtype) {
  int device = -1;
  cudaGetDevice(&device);
  if (comm.remaining_poll_count > 0 || comm.finalized || device != comm.rank_state->device) {
    sim::report_violation("NCCL is called while busy, finalized or on another GPU");
  }
  const std::size_t element_size = dtype == ncclFloat32                      ? 4
                                   : dtype == ncclUint8 || dtype == ncclInt8 ? 1
                                                                             : 2;
  comm.stream = stream;
  comm.transfers.push_back(
      {is_send, peer, static_cast<std::byte*>(const_cast<void*>(data)), numel * element_size,
       fmt::format("{} of {} x dtype {}", kind, numel, static_cast<int>(dtype))});
  match_transfer(*comm.rank_state, comm.transfers.back());
}

ncclResult_t submit_point_to_point(ncclComm& comm) {
  if (group_depth == 0) return begin_async_call(comm);
  grouped_communicator = &comm;
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) {
  return "a simulated network error";
}
const char* ncclGetLastError(ncclComm_t /*comm*/) {
  return "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::lock_guard lock(worlds_mutex);
  *id = {};
  fmt::format_to(id->internal, "{}", worlds.size());
  worlds[id->internal] = std::make_shared<World>();
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int world_size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const std::lock_guard lock(worlds_mutex);
  if (!worlds.contains(id.internal) || config->blocking != 0) return ncclInvalidArgument;
  const auto rank_state =
      std::make_shared<RankState>(RankState{worlds[id.internal], rank, world_size, 0});
  cudaGetDevice(&rank_state->device);
  static std::array<void*, sim::kDeviceCount> ordering_bytes{};
  if (ordering_bytes.at(rank_state->device) == nullptr) {
    cudaMalloc(&ordering_bytes.at(rank_state->device), 1);
  }
  rank_state->ordering_byte = ordering_bytes.at(rank_state->device);
  const std::lock_guard world_lock(rank_state->world->mutex);
  for (const auto& [peer, device] : rank_state->world->devices) {
    if (device == rank_state->device) return ncclInvalidUsage;
  }
  rank_state->world->devices[rank] = rank_state->device;
  *comm = new ncclComm{rank_state};
  return begin_async_call(**comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const std::shared_ptr<RankState> rank_state = comm->rank_state;
  if (comm->remaining_poll_count > 0 && --comm->remaining_poll_count == 0 &&
      !comm->transfers.empty()) {
    const auto run_transfers = [rank_state, transfers = std::exchange(comm->transfers, {})] {
      execute_transfers(*rank_state, transfers);
    };
    sim::enqueue_work(comm->stream, {"a collective", run_transfers});
  }
  const std::lock_guard lock(rank_state->world->mutex);
  const bool is_connecting = std::ssize(rank_state->world->devices) < rank_state->world_size;
  *state = comm->remaining_poll_count > 0 || is_connecting ? ncclInProgress : ncclSuccess;
  if (sim::get_nccl_fault(rank_state->device) == sim::NcclFault::kError) *state = ncclRemoteError;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  *count = comm->rank_state->world_size;
  return comm->remaining_poll_count > 0 ? ncclInvalidArgument : ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  comm->finalized = true;
  return begin_async_call(*comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const std::unique_ptr<ncclComm> owned(comm);
  const std::lock_guard lock(comm->rank_state->world->mutex);
  comm->rank_state->aborted = true;
  comm->rank_state->world->changed.notify_all();
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm->finalized || comm->remaining_poll_count > 0) {
    sim::report_violation("NCCL is destroyed before it is finalized");
  }
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group_depth > 0 || grouped_communicator == nullptr) return ncclSuccess;
  return begin_async_call(*std::exchange(grouped_communicator, nullptr));
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t dtype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  add_transfer(*comm, stream, "a message", true, peer, data, count, dtype);
  return submit_point_to_point(*comm);
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t dtype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  add_transfer(*comm, stream, "a message", false, peer, data, count, dtype);
  return submit_point_to_point(*comm);
}

// Only the form that Shardline uses: bytes, in place.
ncclResult_t ncclAllGather(const void* send_buffer, void* receive_buffer, size_t count,
                           ncclDataType_t dtype, ncclComm_t comm, cudaStream_t stream) {
  const auto* partitions = static_cast<const std::byte*>(receive_buffer);
  if (send_buffer != partitions + comm->rank_state->rank * count || dtype != ncclUint8) {
    return ncclInvalidArgument;
  }
  for (int peer = 0; peer < comm->rank_state->world_size; ++peer) {
    if (peer == comm->rank_state->rank) continue;
    add_transfer(*comm, stream, "an all-gather", true, peer, send_buffer, count, dtype);
    add_transfer(*comm, stream, "an all-gather", false, peer, partitions + peer * count, count,
                 dtype);
  }
  return begin_async_call(*comm);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
