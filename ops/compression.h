#pragma once

#include <memory>
#include <vector>

#include "accelerator/accelerator.h"
#include "ops/compression_jobs.h"
#include "ops/cpu/thread_pool.h"

namespace shardline::ops {

// The kernels of low-rank and 8-bit compression on one accelerator. The contract of Kernels
// applies, and no job may be empty.
class CompressionKernels {
 public:
  using Stream = accelerator::Stream;

  virtual ~CompressionKernels() = default;

  virtual void run(Stream& stream, std::vector<MultiplyRowsJob> jobs) = 0;
  virtual void run(Stream& stream, std::vector<MultiplyColumnsJob> jobs) = 0;
  virtual void run(Stream& stream, std::vector<ReconstructJob> jobs) = 0;
  virtual void run(Stream& stream, std::vector<NormalizeJob> jobs) = 0;
  virtual void run(Stream& stream, std::vector<OrthogonalizeJob> jobs) = 0;

  virtual void run(Stream& stream, std::vector<AbsmaxJob> jobs) = 0;
  virtual void run(Stream& stream, std::vector<QuantizeJob> jobs) = 0;
  virtual void run(Stream& stream, std::vector<DequantizeJob> jobs) = 0;

  // Orthonormalizes the vectors of each left factor. A vector that is linearly dependent on the
  // preceding ones becomes zero.
  void orthonormalize(Stream& stream, std::span<const LowRankMatrix> matrices);
};

// `thread_pool` must outlive all enqueued work.
std::unique_ptr<CompressionKernels> create_compression(const accelerator::Accelerator& accelerator,
                                                       const cpu::ThreadPool& thread_pool);

namespace cpu {
std::unique_ptr<CompressionKernels> create_compression(const ThreadPool& thread_pool);
}
namespace cuda {
std::unique_ptr<CompressionKernels> create_compression();
}

}  // namespace shardline::ops
