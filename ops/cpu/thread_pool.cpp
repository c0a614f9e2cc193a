#include "ops/cpu/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <vector>

#include <tbb/parallel_for.h>
#include <tbb/task_arena.h>
#include <tbb/task_scheduler_observer.h>

#include "ops/cpu/simd.h"
#include "ops/cpu/tsan_annotation.h"

namespace shardline::ops::cpu {
namespace {

// Elements per task: enough to amortize scheduling it on another thread.
constexpr Elements kGrainSize = 64 * kBlockNumel;

Elements get_job_numel(const AdamJob& job) {
  return job.weight.numel;
}
Elements get_job_numel(const AccumulateJob& job) {
  return job.result.numel;
}

// Calls `body(begin, end)` on the arena's threads, for subranges that partition [0, count).
template <class Body>
void parallel_for_ranges(tbb::task_arena& arena, std::int64_t count, const Body& body) {
  struct ArenaCall {
    // Runs on another thread if the arena has no free slot.
    void operator()() {
      start.acquire();
      tbb::parallel_for(tbb::blocked_range<std::int64_t>(0, count), [this](const auto& range) {
        start.acquire();
        body(range.begin(), range.end());
        end.release();
      });
      end.release();
    }

    std::int64_t count;
    const Body& body;
    TsanAnnotation start, end;  // Separate, so that a race between subranges is still reported.
  } call{count, body};

  call.start.release();
  arena.execute(call);
  call.end.acquire();
}

// Concatenates the jobs, each padded to a multiple of kBlockNumel, and partitions the combined
// range among the threads.
template <class Job>
void run_in_parallel(tbb::task_arena& arena, std::span<const Job> jobs,
                     void (*kernel)(const Job&, Elements, Elements)) {
  std::vector<Elements> job_offsets = {0};
  for (const Job& job : jobs) {
    job_offsets.push_back(job_offsets.back() + round_up(get_job_numel(job), kBlockNumel));
  }

  const auto run_range = [&](Elements begin, Elements end) {
    std::size_t j = std::ranges::upper_bound(job_offsets, begin) - job_offsets.begin() - 1;
    for (; j < jobs.size() && job_offsets[j] < end; ++j) {
      kernel(jobs[j], std::max<Elements>(begin - job_offsets[j], 0),
             std::min(end - job_offsets[j], get_job_numel(jobs[j])));
    }
  };
  if (job_offsets.back() <= kGrainSize || arena.max_concurrency() == 1) {
    return run_range(0, job_offsets.back());
  }
  parallel_for_ranges(
      arena, ceil_div(job_offsets.back(), kGrainSize),
      [&](Elements begin, Elements end) { run_range(begin * kGrainSize, end * kGrainSize); });
}

}  // namespace

struct ThreadPool::Arena : tbb::task_arena {
  // TBB's worker threads are shared by the process, so their affinity is set only while they are in
  // this arena.
  class AffinityObserver final : public tbb::task_scheduler_observer {
   public:
    explicit AffinityObserver(tbb::task_arena& arena) : task_scheduler_observer(arena) {
      sched_getaffinity(0, sizeof affinity_, &affinity_);
      start_annotation_.release();
      observe(true);
    }
    ~AffinityObserver() override {
      observe(false);
      end_annotation_.acquire();
    }

    void on_scheduler_entry(bool is_worker) override {
      if (!is_worker) return;
      start_annotation_.acquire();
      sched_getaffinity(0, sizeof(cpu_set_t), &get_saved_affinity());
      if (!CPU_EQUAL(&get_saved_affinity(), &affinity_)) {
        sched_setaffinity(0, sizeof affinity_, &affinity_);
      }
      end_annotation_.release();
    }
    void on_scheduler_exit(bool is_worker) override {
      if (is_worker && !CPU_EQUAL(&get_saved_affinity(), &affinity_)) {
        sched_setaffinity(0, sizeof affinity_, &get_saved_affinity());
      }
      end_annotation_.release();
    }

   private:
    static cpu_set_t& get_saved_affinity() {
      thread_local cpu_set_t saved_affinity{};
      return saved_affinity;
    }

    cpu_set_t affinity_{};
    TsanAnnotation start_annotation_, end_annotation_;
  };

  using task_arena::task_arena;
  AffinityObserver affinity_observer{*this};
};

ThreadPool::ThreadPool(int thread_count) : arena_(std::make_unique<Arena>(thread_count)) {}
ThreadPool::~ThreadPool() = default;

int ThreadPool::get_thread_count() const {
  return arena_->max_concurrency();
}

void ThreadPool::run(std::span<const AdamJob> jobs) const {
  run_in_parallel(*arena_, jobs, apply_adam);
}

void ThreadPool::run(std::span<const LoggedAdamJob> jobs) const {
  run_in_parallel(*arena_, jobs, apply_adam);
}

void ThreadPool::run(std::span<const AccumulateJob> jobs) const {
  run_in_parallel(*arena_, jobs, accumulate);
}

void ThreadPool::parallel_for(std::int64_t task_count,
                              const std::function<void(std::int64_t)>& task) const {
  const auto run_range = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) task(i);
  };
  if (task_count <= 1 || get_thread_count() == 1) return run_range(0, task_count);
  parallel_for_ranges(*arena_, task_count, run_range);
}

}  // namespace shardline::ops::cpu
