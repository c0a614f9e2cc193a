#pragma once

#include "ops/compression_jobs.h"
#include "ops/cuda/core_kernels.h"

// PowerSGD's kernels, in the form that kernel_base.h describes. get_block_count() returns the
// number of blocks for a job.
namespace shardline::ops::cuda {

inline constexpr int kUnrollFactor = 4;  // Vectors of a factor that share one pass over a matrix.

// One warp per row and group of vectors. The groups of a row are in adjacent blocks, so all but the
// first read the row from the cache.
struct MultiplyRowsKernel : JobBatch<MultiplyRowsJob> {
  static constexpr int kPhaseCount = 2;
  static constexpr int kRowsPerBlock = kThreadsPerBlock / kPartialRowSumCount;
  struct SharedStorage {
    double partials[kRowsPerBlock][kUnrollFactor][kPartialRowSumCount + 1];
  };

  static Elements get_block_count(const MultiplyRowsJob& job) {
    return ceil_div(job.row_count, kRowsPerBlock) * ceil_div(job.rank, kUnrollFactor);
  }

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& shared) const {
    const MultiplyRowsJob& job = find_job(index.block);
    const auto group_count = static_cast<unsigned>(ceil_div(job.rank, kUnrollFactor));
    const int first_vector = static_cast<int>(index.block % group_count) * kUnrollFactor;
    const int warp = index.thread / kPartialRowSumCount;
    const int lane = index.thread % kPartialRowSumCount;
    const Elements row = Elements{index.block / group_count} * kRowsPerBlock + warp;
    if (row >= job.row_count) return;

    if (index.phase == 1) {
      if (lane >= kUnrollFactor || first_vector + lane >= job.rank) return;
      const double sum = reduce_pairwise<kPartialRowSumCount>(shared.partials[warp][lane]);
      return Memory::write(job.left + (first_vector + lane) * job.row_count + row,
                           static_cast<float>(sum));
    }
    Fragment<float, kUnrollFactor> sums = {};
    for (Elements column = lane; column < job.column_count; column += kPartialRowSumCount) {
      const float value = Memory::read(job.matrix + row * job.column_count + column);
      for (int k = 0; k < kUnrollFactor; ++k) {
        if (first_vector + k >= job.rank) continue;
        sums.values[k] +=
            value * Memory::read(job.right + (first_vector + k) * job.column_count + column);
      }
    }
    for (int k = 0; k < kUnrollFactor; ++k) shared.partials[warp][k][lane] = sums.values[k];
  }
};

// One thread per strip, group of vectors and column.
struct MultiplyColumnsKernel : JobBatch<MultiplyColumnsJob> {
  static constexpr int kPhaseCount = 1;
  using SharedStorage = EmptySharedStorage;

  static Elements get_block_count(const MultiplyColumnsJob& job) {
    const Elements strip_count = ceil_div(job.row_count, get_strip_height(job.rank));
    return ceil_div(strip_count * ceil_div(job.rank, kUnrollFactor) * job.column_count,
                    kThreadsPerBlock);
  }

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& /*shared*/) const {
    const MultiplyColumnsJob& job = find_job(index.block);
    const Elements item = Elements{index.block} * kThreadsPerBlock + index.thread;
    const Elements group_count = ceil_div(job.rank, kUnrollFactor);
    const Elements column = item % job.column_count;
    const Elements first_vector = item / job.column_count % group_count * kUnrollFactor;
    const Elements strip = item / job.column_count / group_count;
    const Elements begin = strip * get_strip_height(job.rank);
    if (begin >= job.row_count) return;

    const Elements end = std::min(begin + get_strip_height(job.rank), Elements{job.row_count});
    Fragment<float, kUnrollFactor> sums = {};
    for (Elements row = begin; row < end; ++row) {
      const float value = Memory::read(job.matrix + row * job.column_count + column);
      for (int k = 0; k < kUnrollFactor; ++k) {
        if (first_vector + k >= job.rank) continue;
        sums.values[k] += value * Memory::read(job.left + (first_vector + k) * job.row_count + row);
      }
    }
    for (int k = 0; k < kUnrollFactor; ++k) {
      if (first_vector + k >= job.rank) continue;
      Memory::write(job.right + (strip * job.rank + first_vector + k) * job.column_count + column,
                    sums.values[k]);
    }
  }
};

// Each thread processes kItemsPerThread elements, with a stride of kThreadsPerBlock.
struct ReconstructKernel : JobBatch<ReconstructJob> {
  static constexpr int kPhaseCount = 1;
  using SharedStorage = EmptySharedStorage;

  static Elements get_block_count(const ReconstructJob& job) {
    return ceil_div(job.end - job.begin, kThreadsPerBlock * kItemsPerThread);
  }

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& /*shared*/) const {
    const ReconstructJob& job = find_job(index.block);
    Elements i =
        job.begin + Elements{index.block} * kThreadsPerBlock * kItemsPerThread + index.thread;
    if (i >= job.end) return;
    const int rank = Memory::read(job.used_flag) != 0 ? job.rank : 0;
    Elements row = i / job.column_count;
    for (int n = 0; n < kItemsPerThread && i < job.end; ++n, i += kThreadsPerBlock) {
      if (i >= (row + 1) * job.column_count) row = i / job.column_count;
      float product = 0;
      for (int k = 0; k < rank; ++k) {
        const float right =
            Memory::read(job.right + k * job.column_count + (i - row * job.column_count));
        product += Memory::read(job.left + k * job.row_count + row) * right;
      }
      if (job.residual != nullptr) {
        Memory::write(job.residual + (i - job.begin), Memory::read(job.matrix + i) - product);
      }
      Memory::write(job.matrix + i, product * job.scale);
    }
  }
};

// A dot product that the threads of a block compute cooperatively, in shared memory.
struct BlockDotProduct {
  static constexpr int kPhaseCount = 9;  // Partial sums, and 8 reduction steps.
  double partials[kPartialSumCount];

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, const float* a, const float* b,
                                 Elements length) {
    const int thread = index.thread;
    if (index.phase == 0) {
      double sum = 0;
      for (Elements i = thread; i < length; i += kThreadsPerBlock) {
        sum += double{Memory::read(a + i)} * Memory::read(b + i);
      }
      partials[thread] = sum;
    } else if (const int half = kThreadsPerBlock >> index.phase; thread < half) {
      partials[thread] += partials[thread + half];
    }
  }

  SHARDLINE_HOST_DEVICE double get_result() const { return partials[0]; }
};

// One block per vector.
struct NormalizeKernel : JobBatch<NormalizeJob> {
  static constexpr int kPhaseCount = BlockDotProduct::kPhaseCount + 1;
  using SharedStorage = BlockDotProduct;

  static Elements get_block_count(const NormalizeJob& job) { return job.rank; }

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& squared_norm) const {
    const NormalizeJob& job = find_job(index.block);
    const Elements offset = index.block * job.length;
    if (index.phase < BlockDotProduct::kPhaseCount) {
      const float* vector = job.source != nullptr ? job.source + offset : nullptr;
      return squared_norm.run<Memory>(index, vector, vector, vector != nullptr ? job.length : 0);
    }
    const double scale = 1 / std::sqrt(squared_norm.get_result());
    for (Elements i = offset + index.thread; i < offset + job.length; i += kThreadsPerBlock) {
      Memory::write(job.destination + i,
                    job.is_degenerate(squared_norm.get_result())
                        ? job.get_fill_value(i)
                        : static_cast<float>(Memory::read(job.source + i) * scale));
    }
  }
};

// One block per vector after the pivot.
struct OrthogonalizeKernel : JobBatch<OrthogonalizeJob> {
  static constexpr int kPhaseCount = BlockDotProduct::kPhaseCount + 1;
  struct SharedStorage {
    BlockDotProduct dot_product;
    BlockDotProduct pivot_squared_norm;
  };

  static Elements get_block_count(const OrthogonalizeJob& job) { return job.get_trailing_count(); }

  template <class Memory>
  SHARDLINE_HOST_DEVICE void run(ThreadIndex index, SharedStorage& shared) const {
    const OrthogonalizeJob& job = find_job(index.block);
    const float* pivot = job.factor + job.pivot * job.length;
    float* vector = job.factor + (job.pivot + 1 + index.block) * job.length;
    if (index.phase < BlockDotProduct::kPhaseCount) {
      shared.dot_product.run<Memory>(index, vector, pivot, job.length);
      return shared.pivot_squared_norm.run<Memory>(index, pivot, pivot, job.length);
    }
    const float coefficient = job.compute_projection_coefficient(
        shared.dot_product.get_result(), shared.pivot_squared_norm.get_result());
    for (Elements i = index.thread; i < job.length; i += kThreadsPerBlock) {
      Memory::write(vector + i, Memory::read(vector + i) - coefficient * Memory::read(pivot + i));
    }
  }
};

#define SHARDLINE_INSTANTIATE_LOW_RANK_ENTRY_POINTS              \
  template const void* get_entry_point<MultiplyRowsKernel>();    \
  template const void* get_entry_point<MultiplyColumnsKernel>(); \
  template const void* get_entry_point<ReconstructKernel>();     \
  template const void* get_entry_point<NormalizeKernel>();       \
  template const void* get_entry_point<OrthogonalizeKernel>()

}  // namespace shardline::ops::cuda
