#include "ops/cpu/kernels.h"

#include <algorithm>
#include <array>

#include "ops/checksums-inl.h"
#include "ops/cpu/simd.h"

namespace shardline::ops::cpu {
namespace {

struct HostMemory {
  template <class T>
  static T read(const T* source) {
    return *source;
  }
  template <class T>
  static void write(T* destination, const T& value) {
    *destination = value;
  }
};

void run_checksums(const ThreadPool& thread_pool, std::span<const ChecksumJob> jobs) {
  // Below this size, waking other threads takes longer than the work.
  constexpr std::size_t kMinParallelBytes = std::size_t{2} << 20;
  std::size_t total_bytes = 0;
  for (const ChecksumJob& job : jobs) total_bytes += job.bytes.size();
  if (total_bytes < kMinParallelBytes) {
    for (const auto& [bytes, chunk_size, sums] : jobs) compute_checksums(bytes, chunk_size, sums);
    return;
  }

  std::vector<ChecksumJob> chunks;
  for (auto [bytes, chunk_size, sums] : jobs) {
    while (!bytes.empty()) {
      const std::size_t size = std::min<std::size_t>(chunk_size.value(), bytes.size());
      chunks.push_back({bytes.first(size), chunk_size, sums++});
      bytes = bytes.subspan(size);
    }
  }
  thread_pool.parallel_for(std::ssize(chunks), [&](std::int64_t i) {
    compute_checksums(chunks[i].bytes, chunks[i].chunk_size, chunks[i].sums);
  });
}

class CpuKernels final : public Kernels {
 public:
  explicit CpuKernels(const ThreadPool& thread_pool) : thread_pool_(thread_pool) {}

  void apply_adam(Stream& stream, std::vector<AdamJob> jobs) override {
    launch(stream, std::move(jobs));
  }

  void accumulate(Stream& stream, std::vector<AccumulateJob> jobs) override {
    launch(stream, std::move(jobs));
  }

  void copy(Stream& stream, std::vector<CopyJob> jobs) override {
    stream.launch_host_function([jobs = std::move(jobs)] {
      for (const auto& [source, destination] : jobs) {
        source != nullptr ? std::copy_n(source, destination.size(), destination.data())
                          : std::fill_n(destination.data(), destination.size(), std::byte{0});
      }
    });
  }

  void sum(Stream& stream, std::span<const double> values, double* total) override {
    stream.launch_host_function([values, total] {
      std::array<double, kPartialSumCount> partials{};
      for (std::size_t i = 0; i < values.size(); ++i) partials[i % kPartialSumCount] += values[i];
      *total = reduce_pairwise<kPartialSumCount>(partials.data());
    });
  }

  void copy_if(Stream& stream, CopyCondition condition, CopyJob job) override {
    stream.launch_host_function([=] {
      bool is_enabled = false;
      for (int i = 0; i < condition.flag_count; ++i) is_enabled |= *condition.get_flag(i);
      if (is_enabled) std::copy_n(job.source, job.destination.size(), job.destination.data());
    });
  }

  void compute_checksums(Stream& stream, std::vector<ChecksumJob> jobs) override {
    stream.launch_host_function([&thread_pool = thread_pool_, jobs = std::move(jobs)] {
      run_checksums(thread_pool, jobs);
    });
  }

  void record_checksums(Stream& stream, std::vector<RecordChecksumJob> jobs) override {
    stream.launch_host_function([jobs = std::move(jobs)] {
      for (const RecordChecksumJob& job : jobs) {
        std::uint64_t sum = 0;
        for (std::int64_t i = 0; i < job.sum_count; ++i) sum += hash_word(job.sums[i], i);
        record_checksum<HostMemory>(job, sum);
      }
    });
  }

  void compare_replicas(Stream& stream, const CompareReplicasJob& job) override {
    stream.launch_host_function([job] {
      int first_mismatch = job.end;
      for (int p = job.begin; p < job.end; ++p) {
        if (compare_summaries<HostMemory>(job, p)) first_mismatch = std::min(first_mismatch, p);
      }
      report_mismatch<HostMemory>(job, first_mismatch);
      for (int p = job.begin; p < job.end; ++p) prepare_update<HostMemory>(job, p);
    });
  }

  void compute_clip_coefficient(Stream& stream, const double* sum_of_squares,
                                const GradScaleOptions* options, GradNormResult* result) override {
    stream.launch_host_function(
        [=] { *result = ops::compute_clip_coefficient(*sum_of_squares, *options); });
  }

 private:
  template <class Job>
  void launch(Stream& stream, std::vector<Job> jobs) {
    stream.launch_host_function(
        [&thread_pool = thread_pool_, jobs = std::move(jobs)] { thread_pool.run(jobs); });
  }

  const ThreadPool& thread_pool_;
};

}  // namespace

std::unique_ptr<Kernels> create_kernels(const ThreadPool& thread_pool) {
  return std::make_unique<CpuKernels>(thread_pool);
}

}  // namespace shardline::ops::cpu
