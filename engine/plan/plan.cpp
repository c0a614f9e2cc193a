#include "engine/plan/plan.h"

#include <algorithm>
#include <numeric>

#include <fmt/ranges.h>

#include "base/error.h"
#include "base/hash.h"
#include "ops/jobs.h"

namespace shardline::plan {

std::size_t find_slice_index(std::span<const Slice> slices, int parameter) {
  return std::ranges::lower_bound(slices, parameter, {}, &Slice::parameter) - slices.begin();
}

Elements compute_numel(std::span<const std::int64_t> shape) {
  return std::reduce(shape.begin(), shape.end(), Elements{1}, std::multiplies());
}

std::vector<Slice> intersect_slices(std::span<const Slice> slices, Range range) {
  auto iterator = std::ranges::partition_point(
      slices, [&](const Slice& slice) { return slice.offset + slice.numel <= range.offset; });
  std::vector<Slice> intersections;
  for (; iterator != slices.end() && iterator->offset < range.end() && range.numel > 0;
       ++iterator) {
    const Elements begin = std::max(iterator->offset, range.offset);
    const Elements end = std::min(iterator->offset + iterator->numel, range.end());
    intersections.push_back({iterator->parameter,
                             iterator->parameter_offset + begin - iterator->offset,
                             begin - range.offset, end - begin});
  }
  return intersections;
}

const StateSlot* Bucket::find_state_slot(BufferKind kind) const {
  const std::size_t index = std::ranges::find(kStateSlotKinds, kind) - kStateSlotKinds.begin();
  return index < state_slots.size() ? &state_slots[index] : nullptr;
}

Bytes Bucket::get_buffer_size(BufferKind kind, Elements element_count) const {
  if (!trainable && kind != BufferKind::kWeight) return {};
  switch (kind) {
    case BufferKind::kWeight:
    case BufferKind::kGradient:
      return get_size_in_bytes(element_count, dtype);
    case BufferKind::kHostWeightCopy:
      return get_size_in_bytes(has_host_weight_copy ? element_count : 0, dtype);
    case BufferKind::kMaster:
      return ops::get_master_size(element_count, dtype);
    case BufferKind::kGradientAccumulator:
      return dtype == DType::kFloat32 ? Bytes() : size_of<float>(element_count);
    case BufferKind::kState0:
    case BufferKind::kState1: {
      const StateSlot* slot = find_state_slot(kind);
      return slot != nullptr ? ops::get_moment_size(element_count, slot->is_quantized) : Bytes();
    }
    case BufferKind::kGradientLog0:
    case BufferKind::kGradientLog1:
    case BufferKind::kGradientLog2:
      break;
  }
  return get_size_in_bytes(uses_gradient_log() ? element_count : 0, dtype);
}

std::span<const StateSlot> Plan::get_state_slots(int parameter) const {
  const std::optional<int> group = model.parameters[parameter].group;
  return group ? optimizer_specs[*group].state_slots : std::span<const StateSlot>();
}

const Parameter& Plan::get_parameter(int index) const {
  if (index < 0 || index >= std::ssize(model.parameters)) {
    throw UsageError("There is no parameter {}: the model has {} parameters.", index,
                     model.parameters.size());
  }
  return model.parameters[index];
}

Bytes Plan::get_stored_size(const Bucket& bucket, BufferKind kind) const {
  if (kind == BufferKind::kWeight && !shards_weights) return {};
  return bucket.get_buffer_size(kind, bucket.shard.numel);
}

Bytes Plan::get_disk_size(const Bucket& bucket, BufferKind kind) const {
  const auto get_padded_size = [&](Elements numel) {
    return round_up(bucket.get_buffer_size(kind, numel), kDiskAlignment);
  };
  return get_padded_size(tile_numel) * (bucket.shard.numel / tile_numel) +
         get_padded_size(bucket.shard.numel % tile_numel);
}

Bytes Plan::get_stored_size(BufferKind kind, Tier tier) const {
  Bytes total_size;
  for (const Bucket& bucket : buckets) {
    if (bucket.home_tiers[kind] != tier) continue;
    total_size += tier == Tier::kNvme ? get_disk_size(bucket, kind) : get_stored_size(bucket, kind);
  }
  return total_size;
}

bool Plan::has_master_buffer(int parameter) const {
  const Parameter& descriptor = model.parameters[parameter];
  return descriptor.group && descriptor.dtype != DType::kFloat32;
}

bool Plan::is_host_accessible(Tier tier) const {
  return tier == Tier::kRam || (tier == Tier::kDevice && machine.shares_host_memory);
}

bool Plan::is_device_accessible(Tier tier) const {
  return tier == Tier::kDevice || (tier == Tier::kRam && machine.shares_host_memory);
}

int count_parameter_groups(const Model& model) {
  int group_count = 0;
  for (const Parameter& parameter : model.parameters) {
    group_count = std::max(group_count, parameter.group.value_or(-1) + 1);
  }
  return group_count;
}

std::uint64_t compute_fingerprint(const Model& model) {
  std::string text = fmt::format("{}", model.units);
  for (const auto& [name, shape, dtype, unit, group, keeps_dtype, spread] : model.parameters) {
    text += fmt::format("\n{} {} {} {} {} {}", name, shape, to_string(dtype), unit,
                        group.value_or(-1), int(spread));
  }
  return compute_hash(text);
}

}  // namespace shardline::plan
