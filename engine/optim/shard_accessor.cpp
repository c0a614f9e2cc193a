#include "engine/optim/shard_accessor.h"

#include <algorithm>

namespace shardline::optim {
namespace {

using accelerator::Event;
using offload::BufferAddresses;
using offload::TileTask;
using plan::BufferKind;
using plan::BufferKindSet;

bool ranges_overlap(Range a, Range b) {
  return a.end() > b.offset && a.offset < b.end();
}

}  // namespace

ShardAccessor::ShardAccessor(const plan::Plan& plan, offload::TileStore& tile_store,
                             GradientLog& gradient_log, CpuUpdate& cpu_update)
    : plan_(plan), tile_store_(tile_store), gradient_log_(gradient_log), cpu_update_(cpu_update) {}

std::vector<plan::Slice> ShardAccessor::list_tile_slices(int bucket, Range range) const {
  std::vector<plan::Slice> slices;
  for (Elements begin = range.offset; begin < range.end();) {
    const Elements end = std::min(range.end(), round_up(begin + 1, plan_.tile_numel));
    for (plan::Slice slice :
         plan::intersect_slices(plan_.buckets[bucket].shard_slices, {begin, end - begin})) {
      slice.offset += begin;
      slices.push_back(slice);
    }
    begin = end;
  }
  return slices;
}

Event ShardAccessor::read_range(int bucket, Range range, BufferKindSet kinds, SliceVisitor visitor,
                                std::function<bool()> is_cancelled) {
  cpu_update_.end_prefetch();
  // The download may put weights into the host copy that the caller restores before the next step.
  // A load of a checkpoint that excludes them relies on this too.
  if (kinds.contains(BufferKind::kWeight)) cpu_update_.invalidate_host_copy(bucket);
  const auto create_task = [=, this, visitor = std::move(visitor),
                            is_cancelled =
                                std::move(is_cancelled)](Range tile) -> std::optional<TileTask> {
    if (!ranges_overlap(tile, range) || (is_cancelled && is_cancelled())) return std::nullopt;
    const GradientLog::Entries entries = kinds.contains(BufferKind::kState0)
                                             ? gradient_log_.get_entries(bucket, tile)
                                             : GradientLog::Entries();
    const auto work = [=, this](const BufferAddresses& addresses) {
      if (!entries.empty()) cpu_update_.replay_log(bucket, tile, addresses, entries);
      visit_slices(bucket, tile, range, addresses, visitor);
    };
    return TileTask{.access = {.loads = kinds | get_log_kinds(entries.size())}, .work = work};
  };
  return tile_store_.read_on_host(bucket, add_log_kinds(plan_.buckets[bucket], kinds), create_task);
}

Event ShardAccessor::write_range(int bucket, Range range, BufferKindSet kinds,
                                 SliceVisitor visitor) {
  cpu_update_.end_prefetch();
  cpu_update_.invalidate_host_copy(bucket);
  const auto create_task = [=, this,
                            visitor = std::move(visitor)](Range tile) -> std::optional<TileTask> {
    if (!ranges_overlap(tile, range)) return std::nullopt;
    const auto work = [=, this](const BufferAddresses& addresses) {
      visit_slices(bucket, tile, range, addresses, visitor);
    };
    const bool is_covered = range.offset <= tile.offset && tile.end() <= range.end();
    return TileTask{.access = {is_covered ? BufferKindSet() : kinds, kinds}, .work = work};
  };
  return tile_store_.run_on_host(bucket, kinds, create_task);
}

Event ShardAccessor::write_shard(int bucket, BufferKindSet loads, BufferKindSet stores,
                                 SliceVisitor visitor) {
  cpu_update_.end_prefetch();
  cpu_update_.invalidate_host_copy(bucket);
  const auto create_task = [=, this, visitor = std::move(visitor)](Range tile) {
    if (stores.contains(BufferKind::kState0)) gradient_log_.clear_entries(bucket, tile);
    const auto work = [=, this,
                       &bucket_plan = plan_.buckets[bucket]](const BufferAddresses& addresses) {
      // The padding between parameters must be zero, because the replica check includes it.
      if (!loads.contains(BufferKind::kWeight) &&
          !plan_.is_host_accessible(bucket_plan.get_tier(BufferKind::kWeight))) {
        std::fill_n(addresses[BufferKind::kWeight],
                    bucket_plan.get_buffer_size(BufferKind::kWeight, tile.numel).value(),
                    std::byte{0});
      }
      visit_slices(bucket, tile, tile, addresses, visitor);
    };
    return TileTask{.access = {loads, stores}, .work = work};
  };
  return tile_store_.run_on_host(bucket, add_log_kinds(plan_.buckets[bucket], stores), create_task);
}

void ShardAccessor::visit_slices(int bucket, Range tile, Range range,
                                 const BufferAddresses& addresses,
                                 const SliceVisitor& visitor) const {
  const Elements begin = std::max(tile.offset, range.offset);
  for (const plan::Slice& slice :
       list_tile_slices(bucket, {begin, std::min(tile.end(), range.end()) - begin})) {
    plan::Slice tile_slice = slice;
    tile_slice.offset -= tile.offset;
    visitor(slice, offload::get_slice_addresses(plan_.buckets[bucket], tile_slice, addresses));
  }
}

}  // namespace shardline::optim
