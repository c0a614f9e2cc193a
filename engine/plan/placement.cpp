#include <algorithm>

#include "base/error.h"
#include "engine/plan/planner.h"

namespace shardline::plan {
namespace {

using LayerCosts = std::span<const LayerCost>;

constexpr Elements kMaxTileNumel = Elements{256} * 1024;
constexpr Elements kMinTileNumel = 2048;  // One aligned page of a 16-bit buffer.

// One tile is read, one updated and one written, and a fourth absorbs jitter. With more buffers, a
// tile is evicted from the CPU's cache before it is updated, which is measurably slower. Fetches
// and spills transfer one buffer kind of a tile, so they need more staging buffers to keep as many
// bytes in flight.
constexpr int kUpdateBuffersPerDrive = 4;
constexpr int kTransferBuffersPerDrive = 8;
constexpr int kFileBufferCount = 4;

// The order in which buffers are promoted to unused RAM: most traffic per stored byte first.
constexpr std::array<BufferKindSet, 4> kPromotionOrder = {{{BufferKind::kGradient},
                                                           {BufferKind::kGradientAccumulator},
                                                           {BufferKind::kWeight},
                                                           kOptimizerStateKinds}};
constexpr BufferKindSet kNonLogBufferKinds = {BufferKind::kGradientAccumulator,
                                              BufferKind::kGradient,
                                              BufferKind::kWeight,
                                              BufferKind::kMaster,
                                              BufferKind::kState0,
                                              BufferKind::kState1,
                                              BufferKind::kHostWeightCopy};

Bytes compute_size_on_tier(const Plan& plan, const Bucket& bucket, BufferKindSet kinds, Tier tier) {
  Bytes size;
  for (const BufferKind kind : kBufferKinds) {
    if (kinds.contains(kind) && bucket.home_tiers[kind] == tier) {
      size += bucket.get_buffer_size(kind, plan.get_max_shard_numel(bucket));
    }
  }
  return size;
}

Bytes compute_ram_buffer_size(const Plan& plan) {
  Bytes size;
  for (const Bucket& bucket : plan.buckets) {
    size += compute_size_on_tier(plan, bucket, kNonLogBufferKinds, Tier::kRam);
  }
  return size;
}

// Moves buffers from NVMe to RAM in `order`, skipping those that exceed the remaining
// `available_bytes`.
void promote_to_ram(Plan& plan, std::span<const BufferKindSet> order, Bytes available_bytes) {
  for (const BufferKindSet kinds : order) {
    for (Bucket& bucket : plan.buckets) {
      const Bytes size = compute_size_on_tier(plan, bucket, kinds, Tier::kNvme);
      if (size > available_bytes) continue;
      available_bytes = available_bytes - size;
      for (const BufferKind kind : kBufferKinds) {
        Tier& tier = bucket.home_tiers[kind];
        if (kinds.contains(kind) && tier == Tier::kNvme) tier = Tier::kRam;
      }
    }
  }
}

// Sets the plan's tile size, at most `tile_numel`, and its staging layouts for the current tiers.
// Returns the RAM required in addition to the buffers of the shards.
Bytes size_staging_buffers(Plan& plan, Elements tile_numel, LayerCosts layers) {
  Elements max_shard_numel = 1;
  for (const Bucket& bucket : plan.buckets) {
    max_shard_numel = std::max(max_shard_numel, plan.get_max_shard_numel(bucket));
  }
  plan.tile_numel = std::min(tile_numel, round_up(max_shard_numel, kMinTileNumel));

  // All buffers of a tile that the host cannot access, for an update or a save.
  Bytes update_size;
  Bytes transfer_size;  // One buffer of a tile, between a drive and the device.
  for (const Bucket& bucket : plan.buckets) {
    Bytes total_size;
    for (const BufferKind kind : kBufferKinds) {
      const Bytes size = round_up(bucket.get_buffer_size(kind, plan.tile_numel), kDiskAlignment);
      const bool bypasses_staging = kind == BufferKind::kGradientAccumulator ||
                                    (kind == BufferKind::kWeight && bucket.has_host_weight_copy);
      const bool may_be_on_gpu = plan.device_cache_size && !plan.machine.shares_host_memory &&
                                 kind != BufferKind::kHostWeightCopy;
      if (!bypasses_staging &&
          (may_be_on_gpu || !plan.is_host_accessible(bucket.home_tiers[kind]))) {
        total_size += size;
      }
      if (bucket.home_tiers[kind] == Tier::kNvme) transfer_size = std::max(transfer_size, size);
    }
    update_size = std::max(update_size, total_size);
  }
  plan.update_staging = {kUpdateBuffersPerDrive * plan.drive_count, update_size};
  plan.transfer_staging = {kTransferBuffersPerDrive * plan.drive_count, transfer_size};
  // With the maximum tile size: 8 buffers of 4 MiB, which a load needs to saturate a drive.
  const int file_factor = plan.tile_numel == kMaxTileNumel ? 2 : 1;
  plan.file_staging = {kFileBufferCount * file_factor,
                       round_up(size_of<float>(2 * plan.tile_numel) * file_factor, kFileBlockSize)};
  return compute_ram_overhead(plan, layers);
}

// Calls size_staging_buffers() with the largest tile size whose result is at most
// `available_bytes`, or else with kMinTileNumel.
Bytes fit_staging_buffers(Plan& plan, Bytes available_bytes, LayerCosts layers) {
  for (Elements tile_numel = kMaxTileNumel; tile_numel > kMinTileNumel; tile_numel /= 2) {
    const Bytes size = size_staging_buffers(plan, tile_numel, layers);
    if (size <= available_bytes) return size;
  }
  return size_staging_buffers(plan, kMinTileNumel, layers);
}

// Promotes buffers while the total RAM is at most `promotion_limit`. Returns the required RAM,
// which exceeds `budget` only if no placement fits in it.
Bytes fit_to_budget(Plan& plan, std::span<const BufferKindSet> promotion_order, Bytes budget,
                    Bytes promotion_limit, LayerCosts layers) {
  Plan promoted_plan = plan;
  promote_to_ram(promoted_plan, promotion_order, Bytes(INT64_MAX));
  const Bytes promoted_buffer_size = compute_ram_buffer_size(promoted_plan);
  const Bytes promoted_ram_size =
      promoted_buffer_size +
      fit_staging_buffers(promoted_plan, budget - promoted_buffer_size, layers);
  if (promoted_ram_size <= promotion_limit) {
    plan = std::move(promoted_plan);
    return promoted_ram_size;
  }

  const Bytes fixed_buffer_size = compute_ram_buffer_size(plan);
  const Bytes min_ram_size =
      fixed_buffer_size + fit_staging_buffers(plan, (budget - fixed_buffer_size) / 2, layers);
  promote_to_ram(plan, promotion_order, promotion_limit - min_ram_size);
  return min_ram_size > budget
             ? std::min(min_ram_size, std::max(promoted_ram_size, budget + Bytes(1)))
             : min_ram_size;
}

}  // namespace

void assign_tiers(Plan& plan, const config::Config& config, LayerCosts layers) {
  const config::Offload& offload = config.offload;
  plan.drive_count = std::max(1, static_cast<int>(offload.paths.size()));
  plan.pins_host_buffers = offload.pin_memory;
  plan.prefetch_depth = offload.parameters == Tier::kDevice ? 1 : 2;
  if (offload.device_memory) {
    plan.device_cache_size =
        offload.device_memory->get_size(plan.machine.get_cache_reference_size());
  }
  plan.streams_updates = offload.optimizer == Tier::kRam && offload.pin_memory &&
                         !plan.machine.shares_host_memory && offload.device_update_fraction != 0;
  plan.device_update_fraction = offload.device_update_fraction.value_or(0.5);
  for (Bucket& bucket : plan.buckets) {
    for (const BufferKind kind : kBufferKinds) bucket.home_tiers[kind] = offload.optimizer;
    bucket.home_tiers[BufferKind::kWeight] = offload.parameters;
    bucket.home_tiers[BufferKind::kHostWeightCopy] = Tier::kRam;
    bucket.has_host_weight_copy = bucket.trainable && offload.optimizer == Tier::kRam &&
                                  offload.parameters == Tier::kDevice &&
                                  !plan.machine.shares_host_memory;
  }

  // Without offload.host_memory, only gradients are promoted, and only within half of the rank's
  // share of RAM, because the rest of the process needs memory too.
  const Bytes budget = offload.host_memory ? offload.host_memory->get_size(plan.machine.host_memory)
                                           : plan.machine.host_memory;
  const Bytes required_bytes =
      offload.host_memory
          ? fit_to_budget(plan, kPromotionOrder, budget, budget, layers)
          : fit_to_budget(plan, std::span(kPromotionOrder).first(2), budget, budget / 2, layers);
  if (required_bytes <= budget) return;

  const bool offloads_to_ram = offload.optimizer == Tier::kRam || offload.parameters == Tier::kRam;
  throw ConfigError("{} is {}, but this model needs at least {} per rank. {}{}.",
                    offload.host_memory ? "offload.host_memory" : "This rank's share of the RAM",
                    to_string(budget), to_string(required_bytes),
                    offload.host_memory ? "Raise it" : "Use more nodes",
                    offloads_to_ram ? ", or offload to nvme instead of cpu" : "");
}

}  // namespace shardline::plan
