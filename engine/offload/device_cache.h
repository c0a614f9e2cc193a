#pragma once

#include <span>
#include <vector>

#include "engine/offload/tile_store.h"

namespace shardline::offload {

// Owns the device memory of the buffers in Bucket::cached_kinds, and moves buffers between it and
// their home tiers.
class DeviceCache {
 public:
  // Allocates the buffers that `plan` caches initially. It must outlive the work in `tile_store`.
  DeviceCache(plan::Plan& plan, accelerator::Accelerator& accelerator, TileStore& tile_store);

  // Sets the Bucket::cached_kinds of each bucket, frees the scratch buffers, and blocks. The tile
  // store and the caller's stream must be idle. Weights and optimizer state keep their values, and
  // gradients do not. After OutOfMemoryError some buckets cache less, and all values are intact.
  void set_cached_kinds(std::span<const BufferKindSet> cached_kinds);

 private:
  void evict_buffer(int bucket_index, BufferKind kind);
  PerBufferKind<accelerator::Buffer> allocate_buffers(int bucket_index, BufferKindSet kinds);
  void attach_buffers(int bucket_index, BufferKindSet kinds,
                      PerBufferKind<accelerator::Buffer> buffers, BufferKindSet copied_kinds);

  plan::Plan& plan_;
  accelerator::Accelerator& accelerator_;
  TileStore& tile_store_;
  std::vector<PerBufferKind<accelerator::Buffer>> buffers_;  // By bucket.
};

}  // namespace shardline::offload
