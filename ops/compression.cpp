#include "ops/compression.h"

namespace shardline::ops {

// Two passes of Gram-Schmidt: one leaves nearly dependent vectors far from orthogonal.
void CompressionKernels::orthonormalize(Stream& stream, std::span<const LowRankMatrix> matrices) {
  // If the residual of a unit vector has at most this norm, it is only rounding error.
  constexpr double kMinIndependentNorm = 1e-5;
  const auto normalize_factors = [&](double min_norm) {
    std::vector<NormalizeJob> jobs;
    for (const LowRankMatrix& matrix : matrices) {
      jobs.push_back({matrix.left, matrix.left, matrix.row_count, matrix.rank, min_norm});
    }
    run(stream, std::move(jobs));
  };

  normalize_factors(0);
  for (int pass = 0; pass < 2; ++pass) {
    for (int pivot = 0;; ++pivot) {
      std::vector<OrthogonalizeJob> jobs;
      for (const LowRankMatrix& matrix : matrices) {
        if (pivot + 1 < matrix.rank) {
          jobs.push_back({matrix.left, matrix.row_count, matrix.rank, pivot, kMinIndependentNorm});
        }
      }
      if (jobs.empty()) break;
      run(stream, std::move(jobs));
    }
    normalize_factors(kMinIndependentNorm);
  }
}

std::unique_ptr<CompressionKernels> create_compression(const accelerator::Accelerator& accelerator,
                                                       const cpu::ThreadPool& thread_pool) {
  return accelerator.shares_host_memory() ? cpu::create_compression(thread_pool)
                                          : cuda::create_compression();
}

}  // namespace shardline::ops
