#include "engine/offload/device_cache.h"

namespace shardline::offload {
namespace {

constexpr BufferKindSet kPersistentKinds =
    plan::kOptimizerStateKinds | BufferKindSet{BufferKind::kWeight};

}  // namespace

DeviceCache::DeviceCache(plan::Plan& plan, accelerator::Accelerator& accelerator,
                         TileStore& tile_store)
    : plan_(plan),
      accelerator_(accelerator),
      tile_store_(tile_store),
      buffers_(plan.buckets.size()) {
  for (int b = 0; b < std::ssize(plan.buckets); ++b) {
    const BufferKindSet kinds = plan.buckets[b].cached_kinds;
    attach_buffers(b, kinds, allocate_buffers(b, kinds), /*copied_kinds=*/{});
  }
}

// All evictions come first, so the device never holds more than the larger of the two selections.
void DeviceCache::set_cached_kinds(std::span<const BufferKindSet> cached_kinds) {
  tile_store_.free_scratch_buffers();
  for (int b = 0; b < std::ssize(plan_.buckets); ++b) {
    for (const BufferKind kind : plan::kBufferKinds) {
      if ((plan_.buckets[b].cached_kinds - cached_kinds[b]).contains(kind)) evict_buffer(b, kind);
    }
  }
  for (int b = 0; b < std::ssize(plan_.buckets); ++b) {
    const BufferKindSet added_kinds = cached_kinds[b] - plan_.buckets[b].cached_kinds;
    attach_buffers(b, added_kinds, allocate_buffers(b, added_kinds), kPersistentKinds);
  }
}

void DeviceCache::evict_buffer(int bucket_index, BufferKind kind) {
  BufferKindSet& cached_kinds = plan_.buckets[bucket_index].cached_kinds;
  cached_kinds = cached_kinds - BufferKindSet{kind};
  tile_store_.attach_buffer(bucket_index, kind, nullptr);
  accelerator::Buffer& buffer = buffers_[bucket_index][kind];
  if (kPersistentKinds.contains(kind)) {
    tile_store_.store_shard(bucket_index, kind, buffer.get_bytes().data(), {}).synchronize();
  }
  buffer = {};
}

PerBufferKind<accelerator::Buffer> DeviceCache::allocate_buffers(int bucket_index,
                                                                 BufferKindSet kinds) {
  PerBufferKind<accelerator::Buffer> buffers;
  for (const BufferKind kind : plan::kBufferKinds) {
    if (!kinds.contains(kind)) continue;
    buffers[kind] = accelerator_.allocate(plan_.get_stored_size(plan_.buckets[bucket_index], kind));
  }
  return buffers;
}

void DeviceCache::attach_buffers(int bucket_index, BufferKindSet kinds,
                                 PerBufferKind<accelerator::Buffer> buffers,
                                 BufferKindSet copied_kinds) {
  plan::Bucket& bucket = plan_.buckets[bucket_index];
  for (const BufferKind kind : plan::kBufferKinds) {
    if (!kinds.contains(kind)) continue;
    buffers_[bucket_index][kind] = std::move(buffers[kind]);
    std::byte* data = buffers_[bucket_index][kind].get_bytes().data();
    if (copied_kinds.contains(kind)) {
      tile_store_.load_range(bucket_index, kind, {0, bucket.shard.numel}, data, {}).synchronize();
    }
    tile_store_.attach_buffer(bucket_index, kind, data);
  }
  bucket.cached_kinds = bucket.cached_kinds | kinds;
}

}  // namespace shardline::offload
