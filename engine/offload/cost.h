#pragma once

#include "engine/plan/cost.h"

// The sizes of the tile store's allocations and transfers.
namespace shardline::offload {

extern const plan::LayerCost kCost;

// The number of scratch buffers of each kind. Device work uses them for buffers that the device
// cannot access.
inline constexpr int kScratchBufferCount = 2;
Bytes get_scratch_size(const plan::Plan& plan, plan::BufferKind kind);

// How often a step moves a shard's buffer between its tier and the processor that uses it.
struct BufferUse {
  plan::BufferKind kind;
  bool is_on_device;
  int load_count = 0;
  int store_count = 0;
};

void add_transfer_cost(const plan::Plan& plan, const plan::Bucket& bucket, const BufferUse& use,
                       plan::Footprint& footprint);

}  // namespace shardline::offload
