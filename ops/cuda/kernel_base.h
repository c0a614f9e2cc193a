#pragma once

#include "ops/cuda/lanes.h"

// A kernel is a struct in plain C++, so that the simulator can run it on a CPU. The struct is the
// only launch argument. Every thread calls run() once per phase, with a block-wide barrier between
// phases.
namespace shardline::ops::cuda {

struct ThreadIndex {
  unsigned block;
  int thread;
  int phase;
};

struct EmptySharedStorage {};

// The jobs of one launch. They are passed in the kernel argument, so a launch needs no allocation
// and can be captured. Every GPU supports 4 KiB of arguments.
template <class Job>
struct JobBatch {
  static constexpr int kCapacity = 4000 / (sizeof(Job) + sizeof(unsigned));

  int job_count = 0;
  unsigned block_ends[kCapacity];  // Job i has blocks [block_ends[i - 1], block_ends[i]).
  Job jobs[kCapacity];

  // Returns the job of `block`, and makes `block` relative to that job's first block.
  SHARDLINE_HOST_DEVICE const Job& find_job(unsigned& block) const {
    int low = 0;
    for (int high = job_count - 1; low < high;) {
      const int middle = (low + high) / 2;
      block_ends[middle] > block ? high = middle : low = middle + 1;
    }
    if (low > 0) block -= block_ends[low - 1];
    return jobs[low];
  }
};

// Returns the function pointer that cudaLaunchKernel takes to run `Kernel`.
template <class Kernel>
const void* get_entry_point();

}  // namespace shardline::ops::cuda
