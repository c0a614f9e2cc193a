#include "engine/reducer/hooks/layout.h"

#include <algorithm>
#include <cmath>

namespace shardline::reducer {
namespace {

using config::HookType;

void add_matrix(LowRankLayout& layout, const config::Hook& hook,
                const std::vector<plan::Slice>& slices, Elements column_count) {
  const Elements numel = slices.back().offset + slices.back().numel - slices[0].offset;
  const Elements row_count = ceil_div(numel, column_count);
  const LowRankMatrix matrix = {
      slices, row_count, column_count,
      static_cast<int>(std::min({Elements{hook.rank}, row_count, column_count}))};
  const auto factor_numel = static_cast<double>(matrix.get_left_numel() + matrix.get_right_numel());
  if (row_count == 1 || factor_numel * hook.min_compression_rate > static_cast<double>(numel)) {
    layout.uncompressed_slices.insert(layout.uncompressed_slices.end(), slices.begin(),
                                      slices.end());
    layout.first_message_numel += numel;
    return;
  }
  layout.matrices.push_back(matrix);
  layout.padded_numel =
      std::max(layout.padded_numel, matrix.get_offset() + row_count * column_count);
  layout.compressed_numel += numel;
  layout.first_message_numel += matrix.get_left_numel() + std::ssize(slices);
  layout.second_message_numel += matrix.get_right_numel();
  layout.strip_numel += matrix.get_right_numel() * matrix.count_strips();
}

// Returns a column count near the square root of `bucket_group.numel`. A tensor remains low-rank
// only if its rows are aligned with the matrix columns, so the result is a multiple of the largest
// tensor's row length where possible.
Elements compute_batched_column_count(const plan::Plan& plan,
                                      const plan::BucketGroup& bucket_group) {
  const auto square_side =
      static_cast<Elements>(std::ceil(std::sqrt(static_cast<double>(bucket_group.numel))));
  const plan::Slice largest_slice = std::ranges::max(bucket_group.slices, {}, &plan::Slice::numel);
  const Elements row_length = get_row_length(plan, largest_slice.parameter);
  return row_length > 2 * square_side
             ? square_side
             : (2 * square_side + row_length) / (2 * row_length) * row_length;
}

}  // namespace

Elements get_row_length(const plan::Plan& plan, int parameter) {
  const plan::ParameterLayout& parameter_layout = plan.parameter_layouts[parameter];
  const std::vector<std::int64_t>& shape = parameter_layout.local_shape;
  if (shape.size() < 2) return parameter_layout.numel;
  const bool is_split = plan.model.parameters[parameter].spread == Spread::kSplit;
  if (shape.size() == 3 && (is_split || shape[0] < shape[2])) return shape[2];
  return parameter_layout.numel / shape[0];
}

LowRankLayout compute_low_rank_layout(const plan::Plan& plan,
                                      const plan::BucketGroup& bucket_group) {
  LowRankLayout layout = {.padded_numel = bucket_group.numel};
  if (plan.hook.type == HookType::kBatchedPowerSgd) {
    add_matrix(layout, plan.hook, bucket_group.slices,
               compute_batched_column_count(plan, bucket_group));
  } else if (plan.hook.type == HookType::kPowerSgd) {
    for (const plan::Slice& slice : bucket_group.slices) {
      add_matrix(layout, plan.hook, {slice}, get_row_length(plan, slice.parameter));
    }
  }
  return layout.matrices.empty() ? LowRankLayout() : layout;
}

Tier get_residual_tier(const plan::Plan& plan, const plan::BucketGroup& bucket_group) {
  const Tier gradient_tier =
      plan.buckets[bucket_group.buckets[0]].home_tiers[plan::BufferKind::kGradient];
  return gradient_tier == Tier::kDevice ? Tier::kDevice : Tier::kRam;
}

bool uses_quantization(const plan::Plan& plan) {
  return plan.hook.type == HookType::kInt8PerTensor || plan.hook.type == HookType::kInt8PerChannel;
}

Elements get_channel_length(const plan::Plan& plan, int parameter) {
  return plan.hook.type == HookType::kInt8PerChannel ? get_row_length(plan, parameter)
                                                     : plan.parameter_layouts[parameter].numel;
}

std::vector<QuantizedMessage> compute_quantized_messages(const plan::Plan& plan,
                                                         const plan::Bucket& bucket) {
  constexpr Bytes kAlignment(16);  // The width of a vectorized GPU load.
  std::vector<QuantizedMessage> messages(bucket.group_info.world_size);
  for (int owner = 0; owner < bucket.group_info.world_size; ++owner) {
    auto& [slices, size] = messages[owner];
    for (const plan::Slice& slice : bucket.get_partition_slices(owner)) {
      const Elements channel_length = get_channel_length(plan, slice.parameter);
      const ops::ChannelLayout channels = {channel_length, slice.parameter_offset % channel_length};
      const Bytes codes_offset =
          size + round_up(size_of<float>(channels.count_channels(slice.numel)), kAlignment);
      slices.push_back({slice, channels, size, codes_offset});
      size = codes_offset + round_up(Bytes(slice.numel), kAlignment);
    }
  }
  return messages;
}

QuantizerLayout compute_quantizer_layout(const plan::Plan& plan,
                                         const plan::BucketGroup& bucket_group) {
  QuantizerLayout layout;
  for (const plan::Slice& slice : bucket_group.slices) {
    layout.absmax_count += slice.numel / get_channel_length(plan, slice.parameter);
    layout.chunk_absmax_count += ceil_div(slice.numel, kAbsmaxChunkNumel);
  }
  for (const int bucket : bucket_group.buckets) {
    const std::vector<QuantizedMessage> messages =
        compute_quantized_messages(plan, plan.buckets[bucket]);
    Bytes total_size;
    for (const QuantizedMessage& message : messages) total_size += message.size;
    layout.send_size = std::max(layout.send_size, total_size);
    layout.receive_size =
        std::max(layout.receive_size,
                 messages[bucket_group.group_info.rank].size * bucket_group.group_info.world_size);
  }
  return layout;
}

}  // namespace shardline::reducer
