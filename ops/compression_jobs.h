#pragma once

#include "ops/jobs.h"

// The job descriptors of the compression comm hooks. The contract of jobs.h applies.
namespace shardline::ops {

// A row-major matrix, and two factors such that left^T right approximates it. A factor is `rank`
// contiguous vectors: of `row_count` elements in `left`, and of `column_count` in `right`.
struct LowRankMatrix {
  float* matrix = nullptr;
  Elements row_count = 0;
  Elements column_count = 0;
  int rank = 0;
  float* left = nullptr;
  float* right = nullptr;
};

// left = right matrix^T. The product of column c is added to fp32 partial sum c %
// kPartialRowSumCount, and the partial sums are reduced pairwise in fp64.
struct MultiplyRowsJob : LowRankMatrix {};
inline constexpr int kPartialRowSumCount = 32;

// right = left matrix, computed separately for each strip of rows and summed in row order. `right`
// receives one factor per strip, contiguously. The caller sums them.
struct MultiplyColumnsJob : LowRankMatrix {};

// The rows per strip: enough that the strips' factors are small relative to the matrix.
constexpr Elements get_strip_height(int rank) {
  return Elements{64} * rank;
}

// Replaces the elements [begin, end) of the matrix by those of left^T right, times `scale`.
struct ReconstructJob : LowRankMatrix {
  Elements begin = 0;
  Elements end = 0;
  float scale = 1;
  const float* used_flag = nullptr;  // If `*used_flag` is zero, the product is zero.
  float* residual = nullptr;  // If set, receives each old element minus the unscaled product.
};

// Returns a nonzero value in (-1, 1).
constexpr float generate_noise(std::uint64_t seed, Elements index) {
  const auto odd = static_cast<std::int32_t>(generate_random_bits(seed, index) >> 40) | 1;
  return static_cast<float>(odd - (1 << 23)) * 0x1p-23F;
}

// Normalizes each vector of a factor. A vector whose norm is at most `min_norm` becomes zero, or
// noise if `seed` is nonzero. Dot products are summed in fp64, in the order of Kernels::sum().
struct NormalizeJob {
  const float* source = nullptr;  // Null means zeros. May alias `destination`.
  float* destination = nullptr;
  Elements length = 0;
  int rank = 0;
  double min_norm = 0;
  std::uint64_t seed = 0;

  constexpr bool is_degenerate(double squared_norm) const {
    return squared_norm <= min_norm * min_norm;
  }
  constexpr float get_fill_value(Elements index) const {
    return seed != 0 ? generate_noise(seed, index) : 0;
  }
};

// Makes the vectors after `pivot` orthogonal to it, unless its norm is at most `min_norm`.
struct OrthogonalizeJob {
  float* factor = nullptr;
  Elements length = 0;
  int rank = 0;
  int pivot = 0;
  double min_norm = 0;

  constexpr int get_trailing_count() const { return rank - pivot - 1; }
  // The coefficient of a vector's projection onto the pivot.
  constexpr float compute_projection_coefficient(double dot_product,
                                                 double pivot_squared_norm) const {
    return pivot_squared_norm <= min_norm * min_norm
               ? 0
               : static_cast<float>(dot_product / pivot_squared_norm);
  }
};

// Partitions a range into channels: consecutive elements that share a quantization scale. The range
// may begin inside a channel.
struct ChannelLayout {
  Elements channel_numel = 1;
  Elements start_offset = 0;  // The first channel's elements that precede the range.

  constexpr Elements get_channel_index(Elements index) const {
    return (start_offset + index) / channel_numel;
  }
  constexpr Elements count_channels(Elements numel) const {
    return get_channel_index(numel - 1) + 1;
  }
  constexpr Elements get_channel_begin(Elements channel) const {
    return channel == 0 ? 0 : channel * channel_numel - start_offset;
  }
};

// Computes each channel's absmax: its largest magnitude, or NaN if it contains a NaN.
struct AbsmaxJob {
  ConstTensorView values;
  ChannelLayout channels;
  float* absmax = nullptr;
};

// value = code * scale, and code 127 represents `absmax`. If `absmax` is not finite, no dequantized
// value is finite.
constexpr float get_quantization_scale(float absmax) {
  return absmax / 127;
}
constexpr float get_inverse_quantization_scale(float absmax) {
  return get_quantization_scale(absmax) > 0 ? 1 / get_quantization_scale(absmax) : 0;
}
// Floats near this value are 1 apart, so adding it rounds to nearest even and leaves the code in
// the low mantissa bits.
inline constexpr float kRoundingBias = 0x1.8p23F;

struct QuantizeJob {
  ConstTensorView values;
  ChannelLayout channels;
  const float* absmax = nullptr;
  std::int8_t* codes = nullptr;
};

// Computes the mean of `input_count` quantized inputs, summed in index order. Consecutive inputs
// are `stride` apart in both `codes` and `absmax`.
struct DequantizeJob {
  const std::int8_t* codes = nullptr;
  const float* absmax = nullptr;
  ChannelLayout channels;
  int input_count = 1;
  Bytes stride;
  float* mean = nullptr;
  Elements numel = 0;

  constexpr const std::int8_t* get_codes(int input_index) const {
    return codes + input_index * stride.value();
  }
  constexpr const float* get_absmax(int input_index) const {
    return absmax + input_index * (stride / size_of<float>());
  }
};

}  // namespace shardline::ops
