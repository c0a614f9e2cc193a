#include "ops/cpu/compression.h"

#include <algorithm>

#include "ops/compression.h"
#include "ops/cpu/denormals.h"

namespace shardline::ops::cpu {
namespace {

// Elements per task: enough to amortize scheduling it on another thread.
constexpr Elements kGrainSize = Elements{64} * 1024;

struct WorkItems {
  Elements item_count;
  Elements numel_per_item = 1;
};

WorkItems get_work_items(const MultiplyRowsJob& job) {
  return {job.row_count, job.column_count};
}
WorkItems get_work_items(const MultiplyColumnsJob& job) {
  return {
      ceil_div(job.row_count, get_strip_height(job.rank)) * ceil_div(job.column_count, kStripWidth),
      get_strip_height(job.rank) * std::min(job.column_count, kStripWidth)};
}
WorkItems get_work_items(const ReconstructJob& job) {
  return {job.end - job.begin};
}
WorkItems get_work_items(const NormalizeJob& job) {
  return {job.rank, job.length};
}
WorkItems get_work_items(const OrthogonalizeJob& job) {
  return {job.get_trailing_count(), job.length};
}
WorkItems get_work_items(const AbsmaxJob& job) {
  return {job.channels.count_channels(job.values.numel), job.channels.channel_numel};
}
WorkItems get_work_items(const QuantizeJob& job) {
  return {job.values.numel};
}
WorkItems get_work_items(const DequantizeJob& job) {
  return {job.numel};
}

template <class Job>
void run_in_parallel(const ThreadPool& thread_pool, const std::vector<Job>& jobs) {
  struct Task {
    const Job* job;
    Elements begin;
    Elements end;
  };
  std::vector<Task> tasks;
  for (const Job& job : jobs) {
    const auto [item_count, numel_per_item] = get_work_items(job);
    const Elements items_per_task = ceil_div(kGrainSize, numel_per_item);
    for (Elements begin = 0; begin < item_count; begin += items_per_task) {
      tasks.push_back({&job, begin, std::min(begin + items_per_task, item_count)});
    }
  }
  thread_pool.parallel_for(std::ssize(tasks), [&](std::int64_t i) {
    const FlushDenormalsGuard flush_denormals;
    run_job(*tasks[i].job, tasks[i].begin, tasks[i].end);
  });
}

class CpuCompressionKernels final : public CompressionKernels {
 public:
  explicit CpuCompressionKernels(const ThreadPool& thread_pool) : thread_pool_(thread_pool) {}

  void run(Stream& stream, std::vector<MultiplyRowsJob> jobs) override { launch(stream, jobs); }
  void run(Stream& stream, std::vector<MultiplyColumnsJob> jobs) override { launch(stream, jobs); }
  void run(Stream& stream, std::vector<ReconstructJob> jobs) override { launch(stream, jobs); }
  void run(Stream& stream, std::vector<NormalizeJob> jobs) override { launch(stream, jobs); }
  void run(Stream& stream, std::vector<OrthogonalizeJob> jobs) override { launch(stream, jobs); }
  void run(Stream& stream, std::vector<AbsmaxJob> jobs) override { launch(stream, jobs); }
  void run(Stream& stream, std::vector<QuantizeJob> jobs) override { launch(stream, jobs); }
  void run(Stream& stream, std::vector<DequantizeJob> jobs) override { launch(stream, jobs); }

 private:
  template <class Job>
  void launch(Stream& stream, std::vector<Job>& jobs) {
    stream.launch_host_function([&thread_pool = thread_pool_, jobs = std::move(jobs)] {
      run_in_parallel(thread_pool, jobs);
    });
  }

  const ThreadPool& thread_pool_;
};

}  // namespace

std::unique_ptr<CompressionKernels> create_compression(const ThreadPool& thread_pool) {
  return std::make_unique<CpuCompressionKernels>(thread_pool);
}

}  // namespace shardline::ops::cpu
