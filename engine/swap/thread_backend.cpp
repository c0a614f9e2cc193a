#include <unistd.h>

#include <cerrno>
#include <thread>

#include "base/blocking_queue.h"
#include "engine/swap/io_backend.h"

namespace shardline::swap {
namespace {

class ThreadBackend final : public IoBackend {
 public:
  ThreadBackend() {
    constexpr int kThreadCount = 16;  // They mostly block on I/O, so this is a queue depth.
    for (int i = 0; i < kThreadCount; ++i) {
      threads_.emplace_back([this](const std::stop_token& stop_token) {
        while (const auto operation = pending_.pop(stop_token)) execute_operation(**operation);
      });
    }
  }

  IoBackendKind get_kind() const override { return IoBackendKind::kThreads; }

  std::vector<IoOperation*> submit_and_wait(std::span<IoOperation* const> operations) override {
    for (IoOperation* operation : operations) pending_.push(operation);
    std::vector<IoOperation*> completed;
    for (auto next = completed_.pop(); next; next = completed_.try_pop()) {
      completed.push_back(*next);
    }
    return completed;
  }

 private:
  void execute_operation(IoOperation& operation) {
    const auto& [direction, descriptor, offset, buffer, result] = operation;
    const ssize_t transferred =
        direction == Direction::kRead
            ? pread(descriptor, buffer.data(), buffer.size(), offset.value())
            : pwrite(descriptor, buffer.data(), buffer.size(), offset.value());
    operation.result = transferred < 0 ? -errno : transferred;
    completed_.push(&operation);
  }

  BlockingQueue<IoOperation*> pending_;
  BlockingQueue<IoOperation*> completed_;
  std::vector<std::jthread> threads_;  // Last, so that they are joined first.
};

}  // namespace

std::unique_ptr<IoBackend> create_thread_backend() {
  return std::make_unique<ThreadBackend>();
}

}  // namespace shardline::swap
