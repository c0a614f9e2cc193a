#include "comm/nccl/communicator.h"

#include <condition_variable>

#include "base/error.h"

namespace shardline::comm::nccl {

NcclCommunicator::NcclCommunicator(const GroupStream& host,
                                   std::shared_ptr<accelerator::cuda::Accelerator> gpu,
                                   Timeout timeout)
    : gpu_(std::move(gpu)),
      host_group_(host.group),
      rank_(host.group->get_rank()),
      timeout_(timeout) {
  const std::string label = "connecting NCCL";
  gpu_->make_current();
  ncclUniqueId unique_id{};
  if (rank_ == 0) check_status(nccl_.get_unique_id(&unique_id), label);
  host.group->broadcast(*host.stream, label, std::as_writable_bytes(std::span(&unique_id, 1)));
  host.stream->synchronize();

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  run_nccl_call({label, Clock::now() + timeout_},
                [&](const Library& nccl, ncclComm_t /*communicator*/) {
                  return nccl.comm_init_rank_config(&communicator_, host.group->get_world_size(),
                                                    unique_id, rank_, &config);
                });
  cleanup_thread_ = start_polling_thread(&NcclCommunicator::remove_completed_collectives);
  watchdog_thread_ = start_polling_thread(&NcclCommunicator::check_oldest_collective);
}

NcclCommunicator::~NcclCommunicator() {
  std::unique_lock lock(mutex_);
  const accelerator::Event last_event =
      pending_.empty() ? accelerator::Event() : pending_.back().end_event;
  lock.unlock();
  last_event.synchronize_noexcept();  // The watchdog bounds this wait by the timeout.
  cleanup_thread_ = {};
  watchdog_thread_ = {};
  if (communicator_ != nullptr) start_teardown(true);
  if (teardown_future_.valid()) teardown_future_.wait_for(std::chrono::seconds(5));
}

void NcclCommunicator::enqueue_collective(accelerator::Stream& stream, const std::string& label,
                                          const NcclCall& call) {
  PendingCollective pending = {label, Clock::now() + timeout_};
  gpu_->make_current();
  run_nccl_call(pending, call);
  // Recorded after run_nccl_call(), because until then NCCL may not have enqueued its kernels.
  pending.end_event = stream.record_event();
  const std::lock_guard lock(mutex_);
  pending_.push_back(std::move(pending));
}

void NcclCommunicator::abort(std::string_view cause) noexcept {
  const std::lock_guard lock(mutex_);
  abort_with_error(CommError("{}", cause));
}

// Invokes `call`, and polls until NCCL's background threads have processed it. The first call
// between two ranks is slow, because it establishes their connection.
void NcclCommunicator::run_nccl_call(const PendingCollective& pending, const NcclCall& call) {
  std::unique_lock lock(mutex_);
  try {
    if (failure_) std::rethrow_exception(failure_);
    check_status(call(nccl_, communicator_), pending.label);
    while (is_in_progress(pending.label)) {
      check_deadline(pending);
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
      if (failure_) std::rethrow_exception(failure_);
    }
    // Some NCCL versions keep thread-local state from a non-blocking call until the next call on
    // the same communicator, and crash if the next call is on another communicator, such as
    // torch's. This query clears that state.
    int world_size = 0;
    check_status(nccl_.comm_count(communicator_, &world_size), pending.label);
  } catch (const Error& error) {
    abort_with_error(error);
    throw;
  }
}

std::jthread NcclCommunicator::start_polling_thread(void (NcclCommunicator::*action)()) {
  return std::jthread([this, action](const std::stop_token& stop_token) {
    try {
      gpu_->initialize_worker_thread();
      std::mutex wait_mutex;
      std::unique_lock lock(wait_mutex);
      const auto is_stop_requested = [&] { return stop_token.stop_requested(); };
      while (!std::condition_variable_any().wait_for(
          lock, stop_token, std::chrono::milliseconds(20), is_stop_requested)) {
        (this->*action)();
      }
    } catch (const Error& error) {
      abort(error.what());
    }
  });
}

void NcclCommunicator::remove_completed_collectives() {
  for (std::unique_lock lock(mutex_); !pending_.empty(); lock.lock()) {
    // A copy, so that the event is both queried and destroyed without holding mutex_.
    const accelerator::Event oldest_event = pending_.front().end_event;
    lock.unlock();
    if (!oldest_event.is_done()) return;
    const std::lock_guard pop_lock(mutex_);
    pending_.pop_front();
  }
}

void NcclCommunicator::check_oldest_collective() {
  const std::lock_guard lock(mutex_);
  if (failure_ || pending_.empty()) return;
  is_in_progress(pending_.front().label);
  check_deadline(pending_.front());
}

bool NcclCommunicator::is_in_progress(const std::string& label) const {
  ncclResult_t state = ncclSuccess;
  check_status(nccl_.comm_get_async_error(communicator_, &state), label);
  check_status(state, label);
  return state == ncclInProgress;
}

void NcclCommunicator::check_status(ncclResult_t result, const std::string& label) const {
  if (result == ncclSuccess || result == ncclInProgress) return;
  throw CommError(
      "NCCL failed on rank {} while {}: {}. {} Set NCCL_DEBUG=WARN for details. A container may "
      "need --shm-size=1g --ulimit memlock=-1.",
      rank_, label, nccl_.get_error_string(result), nccl_.get_last_error(nullptr));
}

void NcclCommunicator::check_deadline(const PendingCollective& pending) const {
  if (Clock::now() > pending.deadline) {
    throw CommError(
        "Rank {} timed out after {} s waiting for NCCL while {}. Check the other ranks' output; "
        "if one is only slow, raise `timeout`.",
        rank_, std::chrono::duration<double>(timeout_).count(), pending.label);
  }
}

void NcclCommunicator::abort_with_error(const Error& error) noexcept {
  if (failure_) return;
  failure_ = std::make_exception_ptr(CommError("{}", error.what()));
  // Set before the abort, which completes events whose work has not finished.
  gpu_->set_sticky_error(failure_);
  host_group_->abort(error.what());
  if (communicator_ != nullptr) start_teardown(false);
}

void NcclCommunicator::start_teardown(bool is_graceful) {
  std::packaged_task<void()> task(
      [nccl = nccl_, communicator = std::exchange(communicator_, nullptr), is_graceful] {
        ncclResult_t state = is_graceful ? nccl.comm_finalize(communicator) : ncclInternalError;
        while (state == ncclInProgress &&
               nccl.comm_get_async_error(communicator, &state) == ncclSuccess) {
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
        state == ncclSuccess ? nccl.comm_destroy(communicator) : nccl.comm_abort(communicator);
      });
  teardown_future_ = task.get_future();
  std::thread(std::move(task)).detach();
}

}  // namespace shardline::comm::nccl
