#include "engine/optim/gradient_log.h"

#include <algorithm>

namespace shardline::optim {

GradientLog::GradientLog(const plan::Plan& plan) : plan_(plan), first_tile_indices_({0}) {
  for (const plan::Bucket& bucket : plan.buckets) {
    first_tile_indices_.push_back(first_tile_indices_.back() +
                                  (bucket.uses_gradient_log() ? plan.count_tiles(bucket) : 0));
  }
  entries_.resize(first_tile_indices_.back());
}

GradientLog::Entries GradientLog::get_entries(int bucket, Range tile) const {
  return plan_.buckets[bucket].uses_gradient_log() ? entries_[get_tile_index(bucket, tile)]
                                                   : Entries();
}

bool GradientLog::try_append(int bucket, Range tile, std::shared_ptr<const UpdateStep> step) {
  if (!plan_.buckets[bucket].uses_gradient_log()) return false;
  // A parameter group can enable coupled weight decay that the OptimizerSpec does not know of.
  const auto has_coupled_decay = [&](const plan::Slice& slice) {
    return step->scalars[slice.parameter].coupled_weight_decay != 0;
  };
  const std::int64_t tile_index = get_tile_index(bucket, tile);
  Entries& entries = entries_[tile_index];
  if (entries.size() == ops::kGradientLogDepth ||
      (step->index + tile_index) % (ops::kGradientLogDepth + 1) == 0 ||
      std::ranges::any_of(plan::intersect_slices(plan_.buckets[bucket].shard_slices, tile),
                          has_coupled_decay)) {
    entries.clear();
    return false;
  }
  entries.push_back(std::move(step));
  return true;
}

void GradientLog::clear_entries(int bucket, Range tile) {
  if (plan_.buckets[bucket].uses_gradient_log()) entries_[get_tile_index(bucket, tile)].clear();
}

std::int64_t GradientLog::get_tile_index(int bucket, Range tile) const {
  return first_tile_indices_[bucket] + tile.offset / plan_.tile_numel;
}

plan::BufferKindSet get_log_kinds(std::size_t entry_count) {
  plan::BufferKindSet kinds;
  for (const plan::BufferKind kind : std::span(plan::kGradientLogKinds).first(entry_count)) {
    kinds = kinds | plan::BufferKindSet{kind};
  }
  return kinds;
}

plan::BufferKindSet add_log_kinds(const plan::Bucket& bucket, plan::BufferKindSet kinds) {
  const bool needs_log = bucket.uses_gradient_log() && kinds.contains(plan::BufferKind::kState0);
  return needs_log ? kinds | get_log_kinds(ops::kGradientLogDepth) : kinds;
}

}  // namespace shardline::optim
