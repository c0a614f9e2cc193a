#include "engine/optim/cost.h"

#include <algorithm>

#include "engine/offload/cost.h"
#include "engine/plan/device_placement.h"

namespace shardline::optim {
namespace {

using plan::BufferKind;

void add_step_traffic(const plan::Plan& plan, const plan::Bucket& bucket, bool is_streamed,
                      plan::Footprint& footprint) {
  const auto add_use = [&](const offload::BufferUse& use) {
    offload::add_transfer_cost(plan, bucket, use, footprint);
  };
  add_use({.kind = BufferKind::kGradient, .is_on_device = true, .store_count = 1});
  if (plan.accumulates_first_backward_in_fp32(false)) {
    add_use({.kind = BufferKind::kGradientAccumulator, .is_on_device = true, .store_count = 1});
  }

  const bool is_on_device = is_streamed || bucket.get_state_tier() == Tier::kDevice;
  const bool has_host_copy = !is_on_device && bucket.get_host_copy_kind();
  const bool writes_log = !is_on_device && bucket.uses_gradient_log();
  add_use({BufferKind::kGradient, is_on_device, 1, 0});
  add_use({BufferKind::kWeight, is_on_device, has_host_copy ? 0 : 1, 1});
  add_use({BufferKind::kMaster, is_on_device, 1, 1});
  Bytes state_disk_size;
  for (const BufferKind kind : plan::kStateSlotKinds) {
    add_use({kind, is_on_device, 1, writes_log ? 0 : 1});
    state_disk_size += plan.get_disk_size(bucket, kind);
  }
  if (!writes_log) return;

  // The averages over the period of a gradient log.
  constexpr std::int64_t kDepth = ops::kGradientLogDepth;
  const Bytes entry_size = plan.get_disk_size(bucket, BufferKind::kGradientLog0);
  footprint.disk_read += entry_size * kDepth / 2;
  footprint.disk_written += (entry_size * kDepth + state_disk_size) / (kDepth + 1);
}

Bytes compute_ram_overhead(const plan::Plan& plan) {
  return size_of<ops::GradScaleOptions>() + size_of<ops::GradNormResult>() +
         size_of<ops::AdamScalars>(std::ssize(plan.model.parameters));
}

void add_footprint(const plan::Plan& plan, plan::Footprint& footprint) {
  Elements max_shard_numel = 0;
  const std::vector<bool> is_streamed =
      plan::select_streamed_buckets(plan, plan.device_update_fraction);
  for (std::size_t b = 0; b < plan.buckets.size(); ++b) {
    const plan::Bucket& bucket = plan.buckets[b];
    max_shard_numel = std::max(max_shard_numel, bucket.shard.numel);
    if (bucket.trainable) add_step_traffic(plan, bucket, is_streamed[b], footprint);
  }
  // GradientAccumulator's sums of squares, one for each block.
  footprint.device += size_of<double>(ceil_div(max_shard_numel, ops::kBlockNumel));
}

}  // namespace

const plan::LayerCost kCost = {compute_ram_overhead, add_footprint};

}  // namespace shardline::optim
