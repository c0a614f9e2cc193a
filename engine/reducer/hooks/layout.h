#pragma once

#include <vector>

#include "engine/plan/plan.h"
#include "ops/compression_jobs.h"

// The matrix and message layouts of a bucket group in the compression hooks.
namespace shardline::reducer {

// Returns the row length of `parameter` as a matrix. A tensor is viewed as (shape[0], numel /
// shape[0]), fused experts [E, a, b] as (E * a, b), and a vector as one row. Any three-dimensional
// tensor with E < b is also treated as fused experts.
Elements get_row_length(const plan::Plan& plan, int parameter);

// One matrix that PowerSGD compresses: a parameter or, in batched mode, the zero-padded bucket
// group.
struct LowRankMatrix {
  std::vector<plan::Slice> slices;  // A subset of BucketGroup::slices.
  Elements row_count = 0;
  Elements column_count = 0;
  int rank = 0;

  Elements get_offset() const { return slices[0].offset; }
  // The element counts of the two low-rank factors.
  Elements get_left_numel() const { return row_count * rank; }
  Elements get_right_numel() const { return column_count * rank; }
  Elements count_strips() const { return ceil_div(row_count, ops::get_strip_height(rank)); }
};

// If `matrices` is empty, the bucket group is reduced by the default reduce-scatter.
struct LowRankLayout {
  std::vector<LowRankMatrix> matrices;
  std::vector<plan::Slice> uncompressed_slices;  // Vectors, or below min_compression_rate.

  // Counts of fp32 values.
  Elements padded_numel = 0;  // The bucket group, padded to the end of its last matrix.
  Elements compressed_numel = 0;
  // The first message contains the uncompressed tensors, the left factors, and a has-gradient flag
  // for each compressed parameter. The second contains the right factors.
  Elements first_message_numel = 0;
  Elements second_message_numel = 0;
  Elements strip_numel = 0;  // The right factors of all strips.
};

// Returns an empty layout unless `plan.hook` is PowerSGD.
LowRankLayout compute_low_rank_layout(const plan::Plan& plan,
                                      const plan::BucketGroup& bucket_group);

// Residuals are offloaded if the gradients are, but only to RAM, never to NVMe.
Tier get_residual_tier(const plan::Plan& plan, const plan::BucketGroup& bucket_group);

bool uses_quantization(const plan::Plan& plan);

// Returns the number of consecutive elements of `parameter` that share a quantization scale.
Elements get_channel_length(const plan::Plan& plan, int parameter);

// The absmax of a single channel is computed in two passes, the first in parallel over chunks of
// this many elements.
inline constexpr Elements kAbsmaxChunkNumel = 4096;

// The layout of one rank's partition of a bucket, quantized to int8.
struct QuantizedMessage {
  struct QuantizedSlice : plan::Slice {
    ops::ChannelLayout channels;
    Bytes absmax_offset;  // Both offsets are relative to the start of the message.
    Bytes codes_offset;
  };

  std::vector<QuantizedSlice> slices;
  Bytes size;
};

// Returns one message for each partition of `bucket`, indexed by owner rank.
std::vector<QuantizedMessage> compute_quantized_messages(const plan::Plan& plan,
                                                         const plan::Bucket& bucket);

// The scratch memory for quantizing a bucket group, excluding the result.
struct QuantizerLayout {
  Elements absmax_count = 0;        // One for each channel of the gradients.
  Elements chunk_absmax_count = 0;  // See kAbsmaxChunkNumel.
  Bytes send_size;                  // All messages of one bucket.
  Bytes receive_size;
};

QuantizerLayout compute_quantizer_layout(const plan::Plan& plan,
                                         const plan::BucketGroup& bucket_group);

}  // namespace shardline::reducer
