#include "engine/reducer/cost.h"

#include <algorithm>

#include "engine/reducer/hooks/cost.h"

namespace shardline::reducer {
namespace {

void add_footprint(const plan::Plan& plan, plan::Footprint& footprint) {
  const int buffers_per_reduction = plan.shards_optimizer_state ? 2 : 3;
  footprint.device += compute_hook_device_memory(plan) + get_communication_buffer_size(plan) *
                                                             kMaxPendingReductions *
                                                             buffers_per_reduction;
  footprint.to_device += compute_residual_traffic(plan);
  footprint.from_device += compute_residual_traffic(plan);
  footprint.sent += compute_gradient_traffic(plan);
  if (plan.machine.world_size == 1 || plan.shards_gradients) return;
  for (const plan::Bucket& bucket : plan.buckets) {  // Local sums of deferred backward passes.
    if (bucket.trainable) footprint.device_to_accumulate += size_of<float>(bucket.numel);
  }
}

}  // namespace

const plan::LayerCost kCost = {compute_hook_ram, add_footprint};

Bytes get_max_bucket_size(const plan::Plan& plan) {
  Bytes size;
  for (const plan::Bucket& bucket : plan.buckets) {
    if (bucket.trainable) size = std::max(size, size_of<float>(bucket.numel));
  }
  return size;
}

Bytes get_communication_buffer_size(const plan::Plan& plan) {
  return plan.machine.world_size > 1 ? get_max_bucket_size(plan) : Bytes();
}

std::optional<DType> get_communication_dtype(const plan::Plan& plan) {
  if (plan.hook.type == config::HookType::kFloat16) return DType::kFloat16;
  if (plan.hook.type == config::HookType::kBFloat16) return DType::kBFloat16;
  return std::nullopt;
}

}  // namespace shardline::reducer
