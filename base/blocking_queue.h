#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <stop_token>

namespace shardline {

// An unbounded, thread-safe FIFO queue.
template <class T>
class BlockingQueue {
 public:
  void push(T value) {
    {
      const std::lock_guard lock(mutex_);
      values_.push_back(std::move(value));
    }
    not_empty_.notify_one();
  }

  // Blocks until a value is available. Returns std::nullopt if `stop_token` has a stop request and
  // the queue is empty.
  std::optional<T> pop(const std::stop_token& stop_token = {}) {
    std::unique_lock lock(mutex_);
    not_empty_.wait(lock, stop_token, [this] { return !values_.empty(); });
    return pop_locked();
  }

  std::optional<T> try_pop() {
    const std::lock_guard lock(mutex_);
    return pop_locked();
  }

 private:
  std::optional<T> pop_locked() {
    if (values_.empty()) return std::nullopt;
    std::optional<T> value(std::move(values_.front()));
    values_.pop_front();
    return value;
  }

  std::mutex mutex_;
  std::condition_variable_any not_empty_;
  std::deque<T> values_;
};

}  // namespace shardline
