#include "engine/reducer/hooks/cost.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "engine/reducer/cost.h"
#include "engine/reducer/hooks/layout.h"

namespace shardline::reducer {
namespace {

constexpr int kStateCopyCount = 2;  // The committed and the pending copy.

bool is_noop(const plan::Plan& plan) {
  return plan.hook.type == config::HookType::kNoop;
}

// Whether every rank needs the full result, and has peers to gather it from.
bool needs_all_gather(const plan::Plan& plan, const plan::BucketGroup& bucket_group) {
  return !plan.shards_optimizer_state && bucket_group.group_info.world_size > 1;
}

// Returns the size of one copy of the residuals on `tier`.
Bytes compute_residual_size(const plan::Plan& plan, Tier tier) {
  Bytes size;
  for (const plan::BucketGroup& bucket_group : plan.bucket_groups) {
    if (!plan.hook.error_feedback || get_residual_tier(plan, bucket_group) != tier) continue;
    size += size_of<float>(compute_low_rank_layout(plan, bucket_group).compressed_numel);
  }
  return size;
}

// Returns the sizes that the hook requests from the Workspace of `bucket_group`, in request order.
std::vector<Bytes> compute_scratch_sizes(const plan::Plan& plan,
                                         const plan::BucketGroup& bucket_group) {
  if (is_noop(plan)) {
    const Bytes buffer_size = get_size_in_bytes(bucket_group.numel, bucket_group.dtype);
    return {buffer_size, needs_all_gather(plan, bucket_group) ? buffer_size : Bytes()};
  }
  if (uses_quantization(plan)) {
    const QuantizerLayout layout = compute_quantizer_layout(plan, bucket_group);
    return {size_of<float>(bucket_group.numel), size_of<float>(layout.absmax_count),
            size_of<float>(layout.chunk_absmax_count), layout.send_size, layout.receive_size};
  }
  const LowRankLayout layout = compute_low_rank_layout(plan, bucket_group);
  const bool needs_staging =
      plan.hook.error_feedback && !plan.is_device_accessible(get_residual_tier(plan, bucket_group));
  return {
      size_of<float>(layout.padded_numel),
      size_of<float>(layout.first_message_numel),
      size_of<float>(layout.second_message_numel),
      size_of<float>(layout.strip_numel),
      size_of<float>(needs_staging ? layout.compressed_numel : 0),
      size_of<float>(round_up(layout.first_message_numel, bucket_group.group_info.world_size)),
      size_of<float>(round_up(layout.second_message_numel, bucket_group.group_info.world_size))};
}

// Returns the bytes that GradBucket::average() sends for `numel` fp32 values: each partition to its
// owner, then the local mean to all peers.
Bytes compute_all_reduce_traffic(Elements numel, comm::GroupInfo group_info) {
  const Elements partition_numel = ceil_div(numel, group_info.world_size);
  const Elements local_numel =
      std::clamp<Elements>(numel - partition_numel * group_info.rank, 0, partition_numel);
  return size_of<float>(numel - local_numel + local_numel * (group_info.world_size - 1));
}

Bytes compute_bucket_traffic(const plan::Plan& plan, const plan::Bucket& bucket) {
  const auto [kind, rank, world_size] = bucket.group_info;
  // The number of peers that receive this rank's partition of the result.
  const int all_gather_peer_count = plan.shards_optimizer_state ? 0 : world_size - 1;
  if (is_noop(plan)) {
    Elements local_numel = 0;
    for (const plan::Slice& slice : bucket.get_partition_slices(rank)) local_numel += slice.numel;
    return get_size_in_bytes(local_numel, bucket.dtype) * all_gather_peer_count;
  }
  if (uses_quantization(plan)) {
    const std::vector<QuantizedMessage> messages = compute_quantized_messages(plan, bucket);
    Bytes sent_bytes = messages[rank].size * (all_gather_peer_count - 1);
    for (const QuantizedMessage& message : messages) sent_bytes += message.size;
    return sent_bytes;
  }
  return get_size_in_bytes(bucket.numel - bucket.partition_numel,
                           get_communication_dtype(plan).value_or(bucket.dtype)) +
         get_size_in_bytes(bucket.partition_numel,
                           get_communication_dtype(plan).value_or(DType::kFloat32)) *
             all_gather_peer_count;
}

}  // namespace

Bytes compute_hook_device_memory(const plan::Plan& plan) {
  Bytes total = compute_residual_size(plan, Tier::kDevice) * kStateCopyCount;
  // Bucket groups use the workspaces round-robin. The n-th buffer of a workspace grows to the
  // largest n-th request.
  std::array<std::vector<Bytes>, kMaxPendingReductions> workspaces;
  bool needs_cast = false;
  for (std::size_t b = 0; b < plan.bucket_groups.size(); ++b) {
    const plan::BucketGroup& bucket_group = plan.bucket_groups[b];
    if (plan.hook.warm_start) {
      total += size_of<float>(compute_low_rank_layout(plan, bucket_group).second_message_numel) *
               kStateCopyCount;
    }
    needs_cast |= get_communication_dtype(plan).value_or(bucket_group.dtype) != bucket_group.dtype;

    const std::vector<Bytes> scratch_sizes = compute_scratch_sizes(plan, bucket_group);
    std::vector<Bytes>& buffer_sizes = workspaces.at(b % workspaces.size());
    buffer_sizes.resize(scratch_sizes.size());
    for (std::size_t i = 0; i < scratch_sizes.size(); ++i) {
      buffer_sizes[i] = std::max(buffer_sizes[i], scratch_sizes[i]);
    }
  }
  for (const auto& buffer_sizes : workspaces) {
    total += std::reduce(buffer_sizes.begin(), buffer_sizes.end());
  }
  // At world size 1 there are no communication buffers, so a cast allocates its own send buffers.
  if (needs_cast && plan.machine.world_size == 1) {
    total += get_max_bucket_size(plan) * kMaxPendingReductions;
  }
  return total;
}

Bytes compute_hook_ram(const plan::Plan& plan) {
  return compute_residual_size(plan, Tier::kRam) * kStateCopyCount;
}

Bytes compute_gradient_traffic(const plan::Plan& plan) {
  Bytes sent_bytes;
  for (const plan::BucketGroup& bucket_group : plan.bucket_groups) {
    const LowRankLayout layout = compute_low_rank_layout(plan, bucket_group);
    if (layout.matrices.empty()) {
      for (const int bucket : bucket_group.buckets) {
        sent_bytes += compute_bucket_traffic(plan, plan.buckets[bucket]);
      }
    } else {
      sent_bytes +=
          compute_all_reduce_traffic(layout.first_message_numel, bucket_group.group_info) +
          compute_all_reduce_traffic(layout.second_message_numel, bucket_group.group_info);
    }
  }
  return sent_bytes;
}

Bytes compute_residual_traffic(const plan::Plan& plan) {
  return plan.is_device_accessible(Tier::kRam) ? Bytes() : compute_residual_size(plan, Tier::kRam);
}

}  // namespace shardline::reducer
