#pragma once

#include <functional>
#include <memory>
#include <span>

#include "ops/jobs.h"

namespace shardline::ops::cpu {

// Runs jobs on the calling thread and on TBB's worker threads, and returns when all are complete.
// The jobs of one call must be independent. Thread-safe. The worker threads use the CPU affinity of
// the constructing thread.
class ThreadPool {
 public:
  explicit ThreadPool(int thread_count);
  ~ThreadPool();

  int get_thread_count() const;

  void run(std::span<const AdamJob> jobs) const;
  void run(std::span<const LoggedAdamJob> jobs) const;
  void run(std::span<const AccumulateJob> jobs) const;
  void parallel_for(std::int64_t task_count, const std::function<void(std::int64_t)>& task) const;

 private:
  struct Arena;
  std::unique_ptr<Arena> arena_;
};

}  // namespace shardline::ops::cpu
