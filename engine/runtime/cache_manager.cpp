#include "engine/runtime/cache_manager.h"

#include <algorithm>

#include "engine/plan/device_placement.h"

namespace shardline::runtime {

CacheManager::CacheManager(RuntimeContext& context, Components& components)
    : context_(context),
      components_(components),
      budget_(context.plan.device_cache_size.value_or(Bytes())),
      accumulates_gradients_(context.plan.accumulates_first_backward_in_fp32(false)) {}

void CacheManager::set_budget(const config::MemoryBudget& budget) {
  if (!context_.plan.device_cache_size) {
    throw UsageError(
        "set_device_memory() requires offload.device_memory in the config. Set it to 0 to start "
        "with an empty cache.");
  }
  const Bytes size = budget.get_size(context_.plan.machine.get_cache_reference_size());
  if (!try_update_cache(size)) {
    throw UsageError(
        "set_device_memory(): the device ran out of memory for a budget of {}, so it remains {}. "
        "Pass a smaller budget.",
        to_string(size), to_string(budget_));
  }
  budget_ = size;
}

// If that fails, the accumulators stay on their home tier, which is only slower.
void CacheManager::record_step(std::int64_t backward_count) {
  if (backward_count > 1 && !std::exchange(accumulates_gradients_, true)) try_update_cache(budget_);
}

bool CacheManager::try_update_cache(Bytes budget) {
  const plan::Plan& plan = context_.plan;
  const std::vector cached_kinds =
      plan::select_cached_buffers(plan, budget, accumulates_gradients_);
  std::vector<plan::BufferKindSet> previous_kinds(plan.buckets.size());
  std::ranges::transform(plan.buckets, previous_kinds.begin(), &plan::Bucket::cached_kinds);
  if (cached_kinds == previous_kinds) return true;

  optim::CpuUpdate& cpu_update = components_.cpu_update;
  cpu_update.end_prefetch();
  for (int b = 0; b < std::ssize(plan.buckets); ++b) {
    cpu_update.invalidate_host_copy(b);
    // The device cannot replay a gradient log.
    if (cached_kinds[b].contains(plan::BufferKind::kState0)) cpu_update.flush_log(b);
  }
  synchronize_components(context_, components_);
  context_.accelerator->get_current_stream().synchronize();
  try {
    components_.device_cache.set_cached_kinds(cached_kinds);
    // Running out of memory for these during a step would stop the engine.
    for (const plan::BufferKind kind : plan::kBufferKinds) {
      if (accumulates_gradients_ || kind != plan::BufferKind::kGradientAccumulator) {
        components_.tile_store.allocate_scratch_buffers(kind);
      }
    }
    return true;
  } catch (const OutOfMemoryError&) {
    components_.device_cache.set_cached_kinds(previous_kinds);
    return false;
  }
}

}  // namespace shardline::runtime
