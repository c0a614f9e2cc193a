#pragma once

#include <chrono>
#include <deque>
#include <exception>
#include <functional>
#include <future>
#include <mutex>
#include <string>
#include <thread>

#include "accelerator/cuda/accelerator.h"
#include "comm/communicator.h"
#include "comm/nccl/library.h"
#include "comm/rendezvous/store.h"

namespace shardline::comm::nccl {

// A non-blocking NCCL communicator with a watchdog thread.
//
// ncclCommAbort() and ncclCommDestroy() may wait for the other ranks even in non-blocking mode.
// They therefore run on a detached thread, for which the destructor waits only a limited time.
class NcclCommunicator {
 public:
  using NcclCall = std::function<ncclResult_t(const Library&, ncclComm_t)>;

  NcclCommunicator(const GroupStream& host, std::shared_ptr<accelerator::cuda::Accelerator> gpu,
                   Timeout timeout);
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  ~NcclCommunicator();

  // Returns after the kernels of `call` have been enqueued on `stream`.
  void enqueue_collective(accelerator::Stream& stream, const std::string& label,
                          const NcclCall& call);

  void abort(std::string_view cause) noexcept;

 private:
  using Clock = std::chrono::steady_clock;

  struct PendingCollective {
    std::string label;
    Clock::time_point deadline;
    accelerator::Event end_event;
  };

  void run_nccl_call(const PendingCollective& pending, const NcclCall& call);
  void remove_completed_collectives();
  void check_oldest_collective();
  std::jthread start_polling_thread(void (NcclCommunicator::*action)());

  // These require mutex_ to be held.
  bool is_in_progress(const std::string& label) const;
  void check_status(ncclResult_t result, const std::string& label) const;
  void check_deadline(const PendingCollective& pending) const;
  void abort_with_error(const Error& error) noexcept;
  void start_teardown(bool is_graceful);

  const Library nccl_;
  const std::shared_ptr<accelerator::cuda::Accelerator> gpu_;
  const std::shared_ptr<ProcessGroup> host_group_;
  const int rank_;
  const Timeout timeout_;

  std::mutex mutex_;
  ncclComm_t communicator_ = nullptr;
  std::deque<PendingCollective> pending_;
  std::exception_ptr failure_;
  std::future<void> teardown_future_;
  // A hung GPU can block any CUDA call, so watchdog_thread_, which enforces the timeout, makes
  // none. cleanup_thread_ queries the events.
  std::jthread cleanup_thread_;
  std::jthread watchdog_thread_;
};

}  // namespace shardline::comm::nccl
