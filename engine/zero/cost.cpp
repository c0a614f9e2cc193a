#include "engine/zero/cost.h"

#include <algorithm>
#include <functional>

#include "engine/offload/cost.h"
#include "ops/checksums.h"

namespace shardline::zero {
namespace {

using plan::BufferKind;

// At stage 3 only the root unit, the current unit and the prefetched units are unsharded. The
// largest units are assumed.
std::vector<Bytes> list_unsharded_unit_sizes(const plan::Plan& plan) {
  std::vector<Bytes> sizes(plan.units.size());
  std::ranges::transform(plan.units, sizes.begin(), &plan::Unit::size);
  if (plan.shards_weights && std::ssize(sizes) > 2 + plan.prefetch_depth) {
    std::sort(sizes.begin() + 1, sizes.end(), std::greater());
    sizes.resize(2 + plan.prefetch_depth);
  }
  return sizes;
}

void add_checksum_cost(const plan::Plan& plan, plan::Footprint& footprint) {
  const std::int64_t chunk_count = count_max_unit_chunks(plan);
  if (chunk_count == 0) return;
  const std::int64_t parameter_count = std::ssize(plan.parameter_layouts);
  const Bytes summaries_size = size_of<std::uint64_t>(parameter_count);
  footprint.device +=
      size_of<std::uint64_t>(chunk_count) + summaries_size * plan.machine.world_size +
      size_of<ops::ChecksumRecord>(parameter_count) + get_all_gather_backup_size(plan);
  footprint.sent += summaries_size * (plan.machine.world_size - 1);
}

void add_all_gather_cost(const plan::Plan& plan, const plan::Bucket& bucket,
                         plan::Footprint& footprint) {
  const Bytes peer_size = get_size_in_bytes(bucket.numel - bucket.partition_numel, bucket.dtype);
  if (plan.shards_weights) {
    // The root unit is not resharded after forward.
    const int all_gather_count = bucket.unit == 0 ? 1 : 2;
    offload::add_transfer_cost(
        plan, bucket,
        {.kind = BufferKind::kWeight, .is_on_device = true, .load_count = all_gather_count},
        footprint);
    footprint.sent += peer_size * all_gather_count;
  } else if (plan.shards_optimizer_state && bucket.trainable) {
    footprint.sent += peer_size;
  }
}

Bytes compute_ram_overhead(const plan::Plan& plan) {
  return size_of<ops::ReplicaMismatch>() + size_of<bool>(std::ssize(plan.model.parameters)) +
         size_of<ops::ChecksumRecord>(count_host_checksum_records(plan));
}

void add_footprint(const plan::Plan& plan, plan::Footprint& footprint) {
  for (const Bytes size : list_unsharded_unit_sizes(plan)) footprint.device += size;
  add_checksum_cost(plan, footprint);
  for (const plan::Bucket& bucket : plan.buckets) add_all_gather_cost(plan, bucket, footprint);
}

}  // namespace

const plan::LayerCost kCost = {compute_ram_overhead, add_footprint};

Bytes get_reserved_unit_size(const plan::Plan& plan) {
  const std::vector<Bytes> sizes = list_unsharded_unit_sizes(plan);
  return sizes.size() > 1 ? std::ranges::min(std::span(sizes).subspan(1)) : Bytes();
}

bool tracks_writes(const plan::Plan& plan, int parameter) {
  return std::ranges::any_of(plan.parameter_layouts[parameter].buckets, [&](int b) {
    return plan.has_master_buffer(parameter) || plan.buckets[b].has_host_weight_copy ||
           plan.buckets[b].group_info.world_size > 1 ||
           plan.buckets[b].home_tiers[BufferKind::kWeight] != Tier::kDevice;
  });
}

std::int64_t count_weight_chunks(const plan::Plan& plan, int parameter) {
  if (!tracks_writes(plan, parameter)) return 0;
  const Bytes size = get_size_in_bytes(plan.parameter_layouts[parameter].numel,
                                       plan.model.parameters[parameter].dtype);
  return ceil_div(size.value(), kWeightChunkSize.value());
}

std::int64_t count_max_unit_chunks(const plan::Plan& plan) {
  std::vector<std::int64_t> chunk_counts(plan.units.size());
  for (int p = 0; p < std::ssize(plan.parameter_layouts); ++p) {
    chunk_counts[plan.model.parameters[p].unit] += count_weight_chunks(plan, p);
  }
  return chunk_counts.empty() ? 0 : std::ranges::max(chunk_counts);
}

std::int64_t count_host_checksum_records(const plan::Plan& plan) {
  return plan.shards_weights ? std::ssize(plan.parameter_layouts) : 0;
}

Bytes get_all_gather_backup_size(const plan::Plan& plan) {
  Bytes size;
  if (!plan.shards_optimizer_state || plan.shards_weights || plan.machine.shares_host_memory) {
    return size;
  }
  for (const plan::Bucket& bucket : plan.buckets) {
    if (bucket.trainable && bucket.group_info.world_size > 1 &&
        bucket.home_tiers[BufferKind::kState0] == Tier::kDevice) {
      size = std::max(size, get_size_in_bytes(bucket.numel, bucket.dtype));
    }
  }
  return size;
}

}  // namespace shardline::zero
