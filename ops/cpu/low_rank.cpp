#include <algorithm>
#include <utility>

#include "ops/cpu/compression.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/low_rank.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/vector_loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardline::ops::cpu::HWY_NAMESPACE {

// How many vectors of a factor, or rows of a matrix, share one pass.
constexpr int kUnrollFactor = 4;

// Computes the partial dot products of `row` with the vectors `right`, for the lanes that start at
// `first_lane`. `row` stays in the cache between calls.
HWY_INLINE void compute_partial_sums(const float* row, const float* const (&right)[kUnrollFactor],
                                     Elements column_count, Elements first_lane,
                                     float (&partials)[kUnrollFactor][kPartialRowSumCount]) {
  Floats sums[kUnrollFactor];
  for (Floats& sum : sums) sum = splat(0.0F);
  const auto accumulate_vector = [&](Elements c, auto lanes) HWY_ATTR {
    const Floats values = lanes.load(row + c);
#pragma GCC unroll 4
    for (int k = 0; k < kUnrollFactor; ++k) sums[k] = sums[k] + values * lanes.load(right[k] + c);
  };
  Elements c = first_lane;
  for (; c + kLaneCount <= column_count; c += kPartialRowSumCount) {
    accumulate_vector(c, FullVector());
  }
  if (c < column_count) accumulate_vector(c, PartialVector{column_count - c});
  for (int k = 0; k < kUnrollFactor; ++k) Float32::store(sums[k], partials[k] + first_lane);
}

void multiply_rows(const MultiplyRowsJob& job, Elements begin, Elements end) {
  for (int first_vector = 0; first_vector < job.rank; first_vector += kUnrollFactor) {
    const int vector_count = std::min(kUnrollFactor, job.rank - first_vector);
    const float* right[kUnrollFactor];  // Unused entries repeat the last vector.
    for (int k = 0; k < kUnrollFactor; ++k) {
      right[k] = job.right + (first_vector + std::min(k, vector_count - 1)) * job.column_count;
    }
    for (Elements r = begin; r < end; ++r) {
      float partials[kUnrollFactor][kPartialRowSumCount];
      for (Elements lane = 0; lane < kPartialRowSumCount; lane += kLaneCount) {
        compute_partial_sums(job.matrix + r * job.column_count, right, job.column_count, lane,
                             partials);
      }
      for (int k = 0; k < vector_count; ++k) {
        double fp64_partials[kPartialRowSumCount];
        std::copy_n(partials[k], kPartialRowSumCount, fp64_partials);
        job.left[(first_vector + k) * job.row_count + r] =
            static_cast<float>(reduce_pairwise<kPartialRowSumCount>(fp64_partials));
      }
    }
  }
}

// Jobs are passed by value, so that the compiler knows that no store changes them.
template <int kRowCount>
HWY_INLINE void accumulate_rows(const LowRankMatrix job, Elements first_row, Elements begin,
                                Elements end) {
  const float* rows = job.matrix + first_row * job.column_count;
  for_each_vector(begin, end, [&](Elements c, auto lanes) HWY_ATTR {
    Floats values[kRowCount];
    for (int r = 0; r < kRowCount; ++r) values[r] = lanes.load(rows + r * job.column_count + c);
    for (int k = 0; k < job.rank; ++k) {
      const float* left = job.left + k * job.row_count + first_row;
      float* right = job.right + k * job.column_count + c;
      Floats sum = lanes.load(right);
      for (int r = 0; r < kRowCount; ++r) sum = sum + values[r] * splat(left[r]);
      lanes.store(sum, right);
    }
  });
}

void multiply_columns(const MultiplyColumnsJob& job, Elements begin, Elements end) {
  const Elements items_per_strip = ceil_div(job.column_count, kStripWidth);
  for (Elements item = begin; item < end; ++item) {
    const Elements column_begin = item % items_per_strip * kStripWidth;
    const Elements column_end = std::min(column_begin + kStripWidth, job.column_count);
    LowRankMatrix strip = job;
    strip.right += item / items_per_strip * job.rank * job.column_count;
    for (int k = 0; k < job.rank; ++k) {
      std::fill_n(strip.right + k * job.column_count + column_begin, column_end - column_begin,
                  0.0F);
    }

    Elements r = item / items_per_strip * get_strip_height(job.rank);
    const Elements strip_end = std::min(r + get_strip_height(job.rank), job.row_count);
    for (; r + kUnrollFactor <= strip_end; r += kUnrollFactor) {
      accumulate_rows<kUnrollFactor>(strip, r, column_begin, column_end);
    }
    for (; r < strip_end; ++r) accumulate_rows<1>(strip, r, column_begin, column_end);
  }
}

void reconstruct_matrix(const ReconstructJob job, Elements begin, Elements end) {
  const int rank = *job.used_flag != 0 ? job.rank : 0;
  for (Elements offset = job.begin + begin; offset < job.begin + end;) {
    const Elements r = offset / job.column_count;
    const Elements row_begin = r * job.column_count;
    const Elements row_end = std::min(row_begin + job.column_count, job.begin + end);
    for_each_vector(std::exchange(offset, row_end), row_end, [&](Elements i, auto lanes) HWY_ATTR {
      Floats product = splat(0.0F);
      for (int k = 0; k < rank; ++k) {
        const Floats right = lanes.load(job.right + k * job.column_count + (i - row_begin));
        product = product + splat(job.left[k * job.row_count + r]) * right;
      }
      if (job.residual != nullptr) {
        lanes.store(lanes.load(job.matrix + i) - product, job.residual + (i - job.begin));
      }
      lanes.store(product * splat(job.scale), job.matrix + i);
    });
  }
}

// This function and the next two are scalar C++, which the compiler vectorizes for each target.
HWY_INLINE double compute_dot_product(const float* a, const float* b, Elements length) {
  double partials[kPartialSumCount] = {};
  for (Elements offset = 0; offset < length; offset += kPartialSumCount) {
    const Elements numel = std::min<Elements>(kPartialSumCount, length - offset);
    for (Elements i = 0; i < numel; ++i) partials[i] += double{a[offset + i]} * b[offset + i];
  }
  return reduce_pairwise<kPartialSumCount>(partials);
}

void normalize_vectors(const NormalizeJob job, Elements begin, Elements end) {
  for (Elements offset = begin * job.length; offset < end * job.length; offset += job.length) {
    const double squared_norm =
        job.source != nullptr
            ? compute_dot_product(job.source + offset, job.source + offset, job.length)
            : 0;
    const double scale = 1 / std::sqrt(squared_norm);
    for (Elements i = offset; i < offset + job.length; ++i) {
      job.destination[i] = job.is_degenerate(squared_norm)
                               ? job.get_fill_value(i)
                               : static_cast<float>(job.source[i] * scale);
    }
  }
}

void orthogonalize_vectors(const OrthogonalizeJob job, Elements begin, Elements end) {
  const float* pivot = job.factor + job.pivot * job.length;
  const double squared_norm = compute_dot_product(pivot, pivot, job.length);
  for (Elements k = job.pivot + 1 + begin; k <= job.pivot + end; ++k) {
    float* vector = job.factor + k * job.length;
    const float coefficient = job.compute_projection_coefficient(
        compute_dot_product(vector, pivot, job.length), squared_norm);
    for (Elements i = 0; i < job.length; ++i) vector[i] -= coefficient * pivot[i];
  }
}

}  // namespace shardline::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardline::ops::cpu {

HWY_EXPORT(multiply_rows);
HWY_EXPORT(multiply_columns);
HWY_EXPORT(reconstruct_matrix);
HWY_EXPORT(normalize_vectors);
HWY_EXPORT(orthogonalize_vectors);

void run_job(const MultiplyRowsJob& job, Elements begin, Elements end) {
  HWY_DYNAMIC_DISPATCH(multiply_rows)(job, begin, end);
}
void run_job(const MultiplyColumnsJob& job, Elements begin, Elements end) {
  HWY_DYNAMIC_DISPATCH(multiply_columns)(job, begin, end);
}
void run_job(const ReconstructJob& job, Elements begin, Elements end) {
  HWY_DYNAMIC_DISPATCH(reconstruct_matrix)(job, begin, end);
}
void run_job(const NormalizeJob& job, Elements begin, Elements end) {
  HWY_DYNAMIC_DISPATCH(normalize_vectors)(job, begin, end);
}
void run_job(const OrthogonalizeJob& job, Elements begin, Elements end) {
  HWY_DYNAMIC_DISPATCH(orthogonalize_vectors)(job, begin, end);
}

}  // namespace shardline::ops::cpu
#endif
