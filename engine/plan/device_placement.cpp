#include "engine/plan/device_placement.h"

namespace shardline::plan {

std::vector<BufferKindSet> select_cached_buffers(const Plan& plan, Bytes budget,
                                                 bool accumulates_gradients) {
  const BufferKindSet gradient_kinds = {BufferKind::kGradient};
  std::vector<BufferKindSet> priority_order = {{BufferKind::kWeight},
                                               gradient_kinds | kOptimizerStateKinds};
  if (accumulates_gradients) {
    priority_order.insert(priority_order.begin(),
                          gradient_kinds | BufferKindSet{BufferKind::kGradientAccumulator});
  }

  std::vector<BufferKindSet> cached_kinds(plan.buckets.size());
  for (const BufferKindSet kinds : priority_order) {
    for (std::size_t b = 0; b < plan.buckets.size(); ++b) {
      const Bucket& bucket = plan.buckets[b];
      BufferKindSet added_kinds;
      Bytes size;
      for (const BufferKind kind : kBufferKinds) {
        if (!(kinds - cached_kinds[b]).contains(kind)) continue;
        if (plan.is_device_accessible(bucket.home_tiers[kind])) continue;
        added_kinds = added_kinds | BufferKindSet{kind};
        size += plan.get_stored_size(bucket, kind);
      }
      if (size == Bytes() || size > budget) continue;
      budget = budget - size;
      cached_kinds[b] = cached_kinds[b] | added_kinds;
    }
  }
  return cached_kinds;
}

void assign_device_cache(Plan& plan, bool accumulates_gradients) {
  const std::vector cached_kinds =
      select_cached_buffers(plan, plan.device_cache_size.value_or(Bytes()), accumulates_gradients);
  for (std::size_t b = 0; b < cached_kinds.size(); ++b) {
    plan.buckets[b].cached_kinds = cached_kinds[b];
  }
}

Bytes get_cached_size(const Plan& plan) {
  Bytes size;
  for (const Bucket& bucket : plan.buckets) {
    for (const BufferKind kind : kBufferKinds) {
      if (bucket.cached_kinds.contains(kind)) size += plan.get_stored_size(bucket, kind);
    }
  }
  return size;
}

bool is_streamable(const Plan& plan, const Bucket& bucket) {
  return plan.streams_updates && bucket.trainable && bucket.get_state_tier() == Tier::kRam &&
         bucket.get_tier(BufferKind::kWeight) != Tier::kNvme;
}

std::vector<bool> select_streamed_buckets(const Plan& plan, double fraction) {
  std::vector<bool> is_streamed(plan.buckets.size());
  double deficit = 0;  // The elements by which the selection so far is below `fraction`.
  for (std::size_t b = 0; b < plan.buckets.size(); ++b) {
    if (!is_streamable(plan, plan.buckets[b])) continue;
    const auto numel = static_cast<double>(plan.buckets[b].shard.numel);
    deficit += fraction * numel;
    is_streamed[b] = deficit > numel / 2;
    if (is_streamed[b]) deficit -= numel;
  }
  return is_streamed;
}

}  // namespace shardline::plan
