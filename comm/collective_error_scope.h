#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <mutex>

#include "comm/communicator.h"

namespace shardline::comm {

// Runs rank-local work that may throw, and propagates a failure on any rank to all ranks. The
// engine's threads and connections remain usable.
class CollectiveErrorScope {
 public:
  explicit CollectiveErrorScope(const Communicator& communicator) : communicator_(communicator) {}

  // Calls `function` and stores the first exception. After an exception, later calls do nothing.
  // Thread-safe.
  void run(const std::function<void()>& function);

  bool has_failed() const { return has_failed_; }

  // A blocking collective. If any rank has failed, throws CheckpointError on all ranks, with this
  // rank's exception, if any, nested in it. `label` completes "Rank 1 failed while ...".
  void propagate_error(const std::string& label);

 private:
  const Communicator& communicator_;
  std::atomic<bool> has_failed_ = false;
  std::mutex mutex_;
  std::exception_ptr first_exception_;
};

}  // namespace shardline::comm
