#pragma once

#include <vector>

#include "engine/plan/plan.h"

// Decides which offloaded buffers are cached on the device, and which the device updates. Both may
// change between steps, and neither changes a result.
namespace shardline::plan {

// Returns the Bucket::cached_kinds of each bucket, for a cache of at most `budget`. In order of
// priority: the gradients and their accumulators if `accumulates_gradients`, the weights, and the
// optimizer state with its gradients. Earlier buckets come first, because the next forward pass
// needs them first.
std::vector<BufferKindSet> select_cached_buffers(const Plan& plan, Bytes budget,
                                                 bool accumulates_gradients);

// Sets Bucket::cached_kinds for `plan.device_cache_size`, in a plan that no engine is using.
void assign_device_cache(Plan& plan, bool accumulates_gradients);

// Returns the size of the buffers that are cached now.
Bytes get_cached_size(const Plan& plan);

// Whether the device can update `bucket` by streaming its optimizer state from RAM.
bool is_streamable(const Plan& plan, const Bucket& bucket);

// Returns, by bucket, whether its update is streamed. About `fraction` of the streamable elements
// are, spread evenly over the forward order so that the device and the CPU finish the first units
// first.
std::vector<bool> select_streamed_buckets(const Plan& plan, double fraction);

}  // namespace shardline::plan
