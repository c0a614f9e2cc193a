#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "base/profiler.h"
#include "engine/config/config.h"
#include "engine/model.h"
#include "engine/plan/buffer_kind.h"
#include "engine/plan/optimizer_spec.h"

// The layout and tier of every element, as a pure function of the model, the config and the
// machine.
//
// Glossary:
//
//   unit       Parameters that are all-gathered and released together, like an FSDP unit. Its
//              unsharded weights are one flat allocation, which is a sequence of buckets.
//   bucket     The range of a unit that one collective covers. Its parameters have one dtype and
//              one process group, and are all trainable or all frozen. It contains either entire
//              parameters, or a range of one parameter that is larger than a bucket.
//   partition  One of a bucket's equal-sized ranges, one for each rank of its process group. The
//              bucket is padded at its end to make them equal.
//   shard      The range of a bucket for which this rank stores the gradient, the optimizer state
//              and, at stage 3, the weights. It is the rank's partition at stages 1 to 3, and all
//              partitions at stage 0, without the padding that makes them equal. It can be empty.
//   tile       Plan::tile_numel consecutive elements of a shard; the last tile can be shorter.
//              Staging buffers and NVMe I/O operate on tiles.
//   block      ops::kBlockNumel consecutive elements: the granularity of quantization and of sums
//              of squares. Every parameter, bucket, partition, tile and slice starts at a block
//              boundary, so no block is divided or contains elements of two parameters.
//   slice      The elements of one parameter that lie in a given bucket, partition, shard or tile.
namespace shardline::plan {

// `numel` consecutive elements of one parameter. They start at `parameter_offset` in the parameter,
// and at `offset` in the enclosing bucket, partition, shard or tile.
struct Slice {
  int parameter;
  Elements parameter_offset;
  Elements offset;
  Elements numel;
};

// Returns the non-empty intersections of the sorted `slices` with `range`, with offsets relative to
// `range.offset`.
std::vector<Slice> intersect_slices(std::span<const Slice> slices, Range range);

// Returns the index of the slice of `parameter` in the sorted `slices`, which must contain one.
std::size_t find_slice_index(std::span<const Slice> slices, int parameter);

Elements compute_numel(std::span<const std::int64_t> shape);

struct Bucket {
  int unit = 0;
  Bytes offset;  // In the unit.
  DType dtype = DType::kFloat32;
  bool trainable = false;
  comm::GroupInfo group_info;
  Elements partition_numel = 0;
  Elements numel = 0;
  std::vector<Slice> slices;

  Range shard;                      // This rank's shard, as a range of the bucket.
  std::vector<Slice> shard_slices;  // With offsets in the shard.
  // Where each buffer has its storage. One that is in `cached_kinds` is in device memory instead,
  // and its storage is unused, except as get_host_copy_kind() says.
  PerBufferKind<Tier> home_tiers;
  BufferKindSet cached_kinds;  // The only member of a Plan that changes. See offload::DeviceCache.
  bool has_host_weight_copy = false;
  std::vector<StateSlot> state_slots;  // Of its parameters' optimizer. Empty if they are frozen.
  bool allows_gradient_log = false;

  // Returns the slot that `kind` stores, or null if it stores none.
  const StateSlot* find_state_slot(BufferKind kind) const;
  Tier get_tier(BufferKind kind) const {
    return cached_kinds.contains(kind) ? Tier::kDevice : home_tiers[kind];
  }
  Tier get_state_tier() const { return get_tier(BufferKind::kState0); }
  // Returns the buffer whose storage in RAM serves the CPU update as a copy of the weights on a
  // GPU, if any.
  std::optional<BufferKind> get_host_copy_kind() const {
    if (has_host_weight_copy) return BufferKind::kHostWeightCopy;
    const bool is_cached_from_ram =
        cached_kinds.contains(BufferKind::kWeight) && home_tiers[BufferKind::kWeight] == Tier::kRam;
    return is_cached_from_ram ? std::optional(BufferKind::kWeight) : std::nullopt;
  }

  // See optim::GradientLog.
  bool uses_gradient_log() const {
    return allows_gradient_log && home_tiers[BufferKind::kState0] == Tier::kNvme;
  }

  // `rank` is a rank in the bucket's process group. Slice offsets are relative to its partition.
  Range get_partition(int rank) const { return {partition_numel * rank, partition_numel}; }
  std::vector<Slice> get_partition_slices(int rank) const {
    return intersect_slices(slices, get_partition(rank));
  }

  // Returns the stall to report while waiting for a transfer of the buffer `kind`. Stall::kNetwork
  // includes PCIe copies.
  Stall get_stall_cause(BufferKind kind) const {
    return get_tier(kind) == Tier::kNvme ? Stall::kDisk : Stall::kNetwork;
  }

  // Returns the size of `element_count` elements of `kind`, or zero if the bucket has no such
  // buffer.
  Bytes get_buffer_size(BufferKind kind, Elements element_count) const;
};

// Entire trainable parameters that are reduced together: those of one bucket, or one parameter that
// spans several buckets. A comm hook receives it as a GradBucket.
struct BucketGroup {
  int unit = 0;
  DType dtype = DType::kFloat32;
  comm::GroupInfo group_info;
  std::vector<int> buckets;
  std::vector<Slice> slices;  // Contiguous, without padding.
  Elements numel = 0;
};

struct Unit {
  Bytes size;
  std::vector<int> buckets;
  std::vector<int> bucket_groups;
};

struct ParameterLayout {
  Bytes offset;  // In its unit.
  // The shape of this rank's tensor, and of the full tensor, which for experts is the concatenation
  // along dimension 0 over the expert-parallel group.
  std::vector<std::int64_t> local_shape;
  std::vector<std::int64_t> full_shape;
  Elements numel = 0;        // Of the local tensor.
  Elements full_offset = 0;  // Of the local tensor in the full tensor.
  std::vector<int> buckets;
  int bucket_group = -1;
};

// The pinned buffers that stage tiles for transfers to and from a drive or a device.
struct StagingLayout {
  int buffer_count = 0;
  Bytes buffer_size;

  Bytes size() const { return buffer_size * buffer_count; }
};

// Checkpoint files are read, and checksummed, in blocks of this size.
inline constexpr Bytes kFileBlockSize = kKiB * 32;

struct Machine {
  int rank = 0;
  int world_size = 1;
  bool shares_host_memory = true;        // See Accelerator.
  Bytes host_memory = kGiB * (1 << 20);  // The rank's share of its node's RAM.
  std::optional<Bytes> device_memory;    // Of the GPU.

  // Returns the size that a fraction in `offload.device_memory` refers to.
  Bytes get_cache_reference_size() const { return device_memory.value_or(host_memory); }
};

struct Plan {
  Model model;  // With `precision` applied to its dtypes.
  Machine machine;
  int expert_parallel_size = 1;
  config::Hook hook;
  std::vector<OptimizerSpec> optimizer_specs;  // By parameter group.

  // Set from ZeRO stages 1, 2 and 3, respectively.
  bool shards_optimizer_state = false;
  bool shards_gradients = false;
  bool shards_weights = false;

  std::vector<ParameterLayout> parameter_layouts;  // By parameter.
  std::vector<Unit> units;
  std::vector<Bucket> buckets;             // In forward order.
  std::vector<BucketGroup> bucket_groups;  // In backward order.

  int prefetch_depth = 1;                  // The number of units that stage 3 prefetches.
  std::optional<Bytes> device_cache_size;  // The config's `offload.device_memory`.
  // Whether a GPU may update optimizer state in RAM, through scratch buffers.
  bool streams_updates = false;
  double device_update_fraction = 0;  // The config's, or else the one before any measurement.
  int drive_count = 1;
  bool pins_host_buffers = true;  // Applies to Tier::kRam. Staging is always pinned.
  Elements tile_numel = 0;
  StagingLayout update_staging;
  StagingLayout transfer_staging;  // Allocated twice: for fetches and for spills.
  StagingLayout file_staging;      // For checkpoints.

  // Throws UsageError if `index` is out of range.
  const Parameter& get_parameter(int index) const;

  // Empty for a frozen parameter.
  std::span<const StateSlot> get_state_slots(int parameter) const;

  // Returns the offset of this rank's first element in a tensor of the shape that Model declares.
  Elements get_local_offset(int parameter) const {
    const bool is_split = model.parameters[parameter].spread == Spread::kSplit;
    return is_split ? parameter_layouts[parameter].full_offset : 0;
  }

  comm::GroupInfo get_group_info(comm::ProcessGroupKind kind) const {
    return comm::get_group_info(kind, machine.rank, machine.world_size, expert_parallel_size);
  }

  // If backward issues other collectives, bucket groups are reduced at unit boundaries instead of
  // as soon as their gradients are complete.
  bool reduces_by_unit() const { return shards_weights || expert_parallel_size > 1; }

  std::int64_t count_tiles(const Bucket& bucket) const {
    return ceil_div(bucket.shard.numel, tile_numel);
  }
  Range get_tile_range(const Bucket& bucket, std::int64_t index) const {
    return {index * tile_numel, std::min(tile_numel, bucket.shard.numel - index * tile_numel)};
  }

  // Returns the size that the tile store allocates for `kind` of the bucket's shard. It is zero for
  // weights below stage 3, which are stored in their units.
  Bytes get_stored_size(const Bucket& bucket, BufferKind kind) const;
  // Returns the size of `kind` of the bucket's shard on NVMe, where each tile is padded to
  // kDiskAlignment.
  Bytes get_disk_size(const Bucket& bucket, BufferKind kind) const;
  // Returns the total size of `kind` over the buckets that store it on `tier`.
  Bytes get_stored_size(BufferKind kind, Tier tier) const;

  // Budgets use this instead of `bucket.shard.numel`, so that all ranks choose the same tiers.
  Elements get_max_shard_numel(const Bucket& bucket) const {
    return shards_optimizer_state ? bucket.partition_numel : bucket.numel;
  }

  // Whether the parameter is trained in 16 bits, so that its master has bits beyond its weight.
  bool has_master_buffer(int parameter) const;

  // Whether a step's first 16-bit gradients, once summed over several ranks, are also stored in
  // fp32. On the CPU an accumulator that is never read costs little. On a GPU it would cost scarce
  // device memory or triple the bus traffic, so there it requires `expects_more_backward`.
  bool accumulates_first_backward_in_fp32(bool expects_more_backward) const {
    return machine.world_size > 1 && (expects_more_backward || machine.shares_host_memory);
  }

  // Whether the host, or the device, can access the memory of `tier` without a copy.
  bool is_host_accessible(Tier tier) const;
  bool is_device_accessible(Tier tier) const;
};

int count_parameter_groups(const Model& model);

// Equal on ranks that describe the same model.
std::uint64_t compute_fingerprint(const Model& model);

}  // namespace shardline::plan
