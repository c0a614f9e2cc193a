#include "tests/cpp/support/ranks.h"

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "base/blocking_queue.h"
#include "base/error.h"
#include "comm/gloo/group.h"

namespace shardline::tests {
namespace {

class MemoryStore final : public comm::Store {
 public:
  void set(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(mutex_);
    values_[key] = value;
    values_changed_.notify_all();
  }

  std::string get(const std::string& key, comm::Timeout timeout) override {
    std::unique_lock lock(mutex_);
    if (!values_changed_.wait_for(lock, timeout, [&] { return values_.contains(key); })) {
      throw CommError("Timed out waiting for a rank to set the store key '{}'.", key);
    }
    return values_[key];
  }

 private:
  std::mutex mutex_;
  std::condition_variable values_changed_;
  std::map<std::string, std::string> values_;
};

}  // namespace

void run_ranks(int world_size, comm::Timeout timeout,
               const std::function<void(std::shared_ptr<comm::ProcessGroup>)>& body,
               comm::TransportMode transport_mode) {
  MemoryStore store;
  BlockingQueue<std::exception_ptr> failures;
  const auto run_rank = [&](int rank) {
    std::shared_ptr<comm::ProcessGroup> group;
    try {
      group = comm::create_gloo_group(store, rank, world_size, timeout, transport_mode);
      body(group);
    } catch (...) {
      failures.push(std::current_exception());
      if (group) group->abort("This rank has stopped.");
    }
  };
  std::vector<std::thread> threads(world_size);
  for (int rank = 0; rank < world_size; ++rank) threads[rank] = std::thread(run_rank, rank);
  for (std::thread& thread : threads) thread.join();
  if (const auto first_failure = failures.try_pop()) std::rethrow_exception(*first_failure);
}

}  // namespace shardline::tests
