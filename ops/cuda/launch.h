#pragma once

#include <limits>
#include <utility>
#include <vector>

#include "accelerator/cuda/stream.h"
#include "ops/cuda/core_kernels.h"

namespace shardline::ops::cuda {

template <class Kernel>
void launch_kernel(accelerator::Stream& stream, Kernel kernel, std::int64_t block_count) {
  if (block_count == 0) return;
  SHARDLINE_CHECK(block_count <= std::numeric_limits<int>::max());
  void* argument = &kernel;
  accelerator::cuda::check_cuda(
      cudaLaunchKernel(get_entry_point<Kernel>(), dim3(block_count), dim3(kThreadsPerBlock),
                       &argument, 0, accelerator::cuda::get_cuda_stream(stream)),
      "launch a kernel");
}

// Uses as few launches as Kernel::kCapacity allows. Jobs with no blocks are skipped.
template <class Kernel, class Job, class GetBlockCount = Elements (*)(const Job&)>
void launch_jobs(accelerator::Stream& stream, const std::vector<Job>& jobs,
                 GetBlockCount get_block_count = Kernel::get_block_count) {
  Kernel kernel{};
  std::int64_t block_count = 0;
  for (const Job& job : jobs) {
    if (get_block_count(job) == 0) continue;
    if (kernel.job_count == Kernel::kCapacity) {
      launch_kernel(stream, kernel, std::exchange(block_count, 0));
      kernel.job_count = 0;
    }
    block_count += get_block_count(job);
    kernel.block_ends[kernel.job_count] = static_cast<unsigned>(block_count);
    kernel.jobs[kernel.job_count++] = job;
  }
  launch_kernel(stream, kernel, block_count);
}

// For a kernel in which each block processes Kernel::kItemsPerBlock items of a job.
template <class Kernel, class Job>
void launch_elementwise_jobs(accelerator::Stream& stream, const std::vector<Job>& jobs,
                             const auto& get_item_count) {
  launch_jobs<Kernel>(stream, jobs, [&](const Job& job) {
    return ceil_div(get_item_count(job), Kernel::kItemsPerBlock);
  });
}

}  // namespace shardline::ops::cuda
