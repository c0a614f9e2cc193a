#pragma once

#include <span>
#include <vector>

#include "accelerator/accelerator.h"
#include "ops/checksums.h"
#include "ops/jobs.h"

namespace shardline::ops {

// The kernels of one accelerator. Each call enqueues work on one of its streams, and every
// pointer is to its device memory. The jobs of one call must be independent.
class Kernels {
 public:
  using Stream = accelerator::Stream;

  virtual ~Kernels() = default;

  virtual void apply_adam(Stream& stream, std::vector<AdamJob> jobs) = 0;
  virtual void accumulate(Stream& stream, std::vector<AccumulateJob> jobs) = 0;
  virtual void copy(Stream& stream, std::vector<CopyJob> jobs) = 0;
  virtual void sum(Stream& stream, std::span<const double> values, double* total) = 0;
  // Copies if `condition` holds when the kernel runs. The destination may also be pinned memory, if
  // Accelerator::can_access_pinned_memory().
  virtual void copy_if(Stream& stream, CopyCondition condition, CopyJob job) = 0;
  virtual void compute_checksums(Stream& stream, std::vector<ChecksumJob> jobs) = 0;
  virtual void record_checksums(Stream& stream, std::vector<RecordChecksumJob> jobs) = 0;
  virtual void compare_replicas(Stream& stream, const CompareReplicasJob& job) = 0;
  virtual void compute_clip_coefficient(Stream& stream, const double* sum_of_squares,
                                        const GradScaleOptions* options,
                                        GradNormResult* result) = 0;
};

}  // namespace shardline::ops
