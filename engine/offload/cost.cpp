#include "engine/offload/cost.h"

#include <algorithm>

#include "engine/plan/device_placement.h"

namespace shardline::offload {
namespace {

using plan::BufferKind;

Bytes compute_ram_overhead(const plan::Plan& plan) {
  return plan.update_staging.size() + plan.transfer_staging.size() * 2 + plan.file_staging.size();
}

void add_footprint(const plan::Plan& plan, plan::Footprint& footprint) {
  footprint.device += plan::get_cached_size(plan);
  for (const BufferKind kind : plan::kBufferKinds) {
    const bool is_optional =
        kind == BufferKind::kGradientAccumulator && !plan.accumulates_first_backward_in_fp32(false);
    Bytes& device = is_optional ? footprint.device_to_accumulate : footprint.device;
    Bytes& ram = is_optional ? footprint.ram_to_accumulate : footprint.ram;
    device += plan.get_stored_size(kind, Tier::kDevice) +
              get_scratch_size(plan, kind) * kScratchBufferCount;
    ram += plan.get_stored_size(kind, Tier::kRam);
    footprint.disk += plan.get_stored_size(kind, Tier::kNvme);
  }
}

}  // namespace

const plan::LayerCost kCost = {compute_ram_overhead, add_footprint};

Bytes get_scratch_size(const plan::Plan& plan, BufferKind kind) {
  const bool is_accumulated =
      kind == BufferKind::kGradient || kind == BufferKind::kGradientAccumulator;
  const bool is_updated = kind == BufferKind::kWeight || plan::kOptimizerStateKinds.contains(kind);
  Bytes size;
  for (const plan::Bucket& bucket : plan.buckets) {
    const bool is_updated_on_device =
        (bucket.trainable && bucket.get_state_tier() == Tier::kDevice) ||
        plan::is_streamable(plan, bucket);
    if ((is_accumulated || (is_updated && is_updated_on_device)) &&
        !plan.is_device_accessible(bucket.get_tier(kind))) {
      size = std::max(size, plan.get_stored_size(bucket, kind));
    }
  }
  return size;
}

void add_transfer_cost(const plan::Plan& plan, const plan::Bucket& bucket, const BufferUse& use,
                       plan::Footprint& footprint) {
  const Tier tier = bucket.get_tier(use.kind);
  if (tier == Tier::kNvme) {
    footprint.disk_read += plan.get_disk_size(bucket, use.kind) * use.load_count;
    footprint.disk_written += plan.get_disk_size(bucket, use.kind) * use.store_count;
  }
  if (plan.machine.shares_host_memory || use.is_on_device == (tier == Tier::kDevice)) return;
  const Bytes size = bucket.get_buffer_size(use.kind, bucket.shard.numel);
  footprint.to_device += size * (use.is_on_device ? use.load_count : use.store_count);
  footprint.from_device += size * (use.is_on_device ? use.store_count : use.load_count);
}

}  // namespace shardline::offload
