#include "engine/offload/storage.h"

#include <algorithm>

#include "base/error.h"

namespace shardline::offload {

Storage::Storage(const plan::Plan& plan, accelerator::Accelerator& accelerator,
                 std::span<const std::filesystem::path> directories)
    : plan_(plan),
      accelerator_(accelerator),
      arena_offsets_(plan.buckets.size()),
      attached_buffers_(plan.buckets.size()),
      record_layouts_(plan.buckets.size()) {
  std::vector<Bytes> file_sizes(directories.size());
  for (std::size_t bucket_index = 0; bucket_index < plan.buckets.size(); ++bucket_index) {
    const plan::Bucket& bucket = plan.buckets[bucket_index];
    for (const BufferKind kind : plan::kBufferKinds) {
      if (bucket.home_tiers[kind] == Tier::kNvme) continue;
      Bytes& size = get_arena(bucket.home_tiers[kind], kind).size;
      arena_offsets_[bucket_index][kind] =
          std::exchange(size, size + plan.get_stored_size(bucket, kind));
    }
    if (get_record_size(bucket, plan.tile_numel, plan::kBufferKinds.size()) == Bytes()) continue;
    SHARDLINE_CHECK(!file_sizes.empty());
    record_layouts_[bucket_index] = {
        static_cast<std::size_t>(std::ranges::min_element(file_sizes) - file_sizes.begin()),
        file_sizes};
    for (std::int64_t i = 0; i < plan.count_tiles(bucket); ++i) {
      file_sizes[(record_layouts_[bucket_index].first_file + i) % file_sizes.size()] +=
          get_record_size(bucket, plan.get_tile_range(bucket, i).numel, plan::kBufferKinds.size());
    }
  }

  for (std::size_t i = 0; i < directories.size(); ++i) {
    files_.push_back(std::make_unique<swap::SwapFile>(directories[i], file_sizes[i]));
  }
  for (const Tier tier : {Tier::kDevice, Tier::kRam}) {
    for (const BufferKind kind : plan::kBufferKinds) {
      // Many runs never use the accumulator, so locate_tile() allocates it on first use.
      if (kind != BufferKind::kGradientAccumulator) allocate_arena(tier, kind);
    }
  }
}

TileLocation Storage::locate_tile(int bucket_index, BufferKind kind, Range range) {
  const plan::Bucket& bucket = plan_.buckets[bucket_index];
  const Tier tier = bucket.get_tier(kind);
  const Bytes size = bucket.get_buffer_size(kind, range.numel);
  if (size == Bytes()) return {};

  if (tier == Tier::kNvme) {
    SHARDLINE_CHECK(range.offset % plan_.tile_numel == 0 && range.numel <= plan_.tile_numel);
    const std::int64_t tile_index = range.offset / plan_.tile_numel;
    const std::size_t file_index =
        (record_layouts_[bucket_index].first_file + tile_index) % files_.size();
    const Bytes record_offset =
        record_layouts_[bucket_index].file_offsets[file_index] +
        get_record_size(bucket, plan_.tile_numel, plan::kBufferKinds.size()) *
            (tile_index / std::ssize(files_));
    return {.kind = TileLocation::Kind::kFile,
            .size = size,
            .file = files_[file_index].get(),
            .offset = record_offset + get_record_size(bucket, range.numel, static_cast<int>(kind))};
  }

  std::byte* shard = attached_buffers_[bucket_index][kind];
  if (shard == nullptr) shard = get_arena_address(bucket_index, kind);
  const std::int64_t offset = bucket.get_buffer_size(kind, range.offset).value();
  TileLocation location = {.kind = plan_.is_host_accessible(tier) ? TileLocation::Kind::kHost
                                                                  : TileLocation::Kind::kDevice,
                           .size = size,
                           .data = shard + offset};
  if (const auto copy_kind = bucket.get_host_copy_kind();
      copy_kind && kind == BufferKind::kWeight) {
    location.host_copy = get_arena_address(bucket_index, *copy_kind) + offset;
  }
  return location;
}

std::byte* Storage::get_arena_address(int bucket_index, BufferKind kind) {
  const plan::Bucket& bucket = plan_.buckets[bucket_index];
  SHARDLINE_CHECK(plan_.get_stored_size(bucket, kind) > Bytes());
  const Tier tier = bucket.home_tiers[kind];
  allocate_arena(tier, kind);
  return &get_arena(tier, kind).memory.get_bytes()[arena_offsets_[bucket_index][kind].value()];
}

bool Storage::uses_direct_io() const {
  return has_files() && std::ranges::all_of(files_, &swap::SwapFile::uses_direct_io);
}

Bytes Storage::get_disk_size() const {
  Bytes size;
  for (const auto& file : files_) size += file->size();
  return size;
}

void Storage::allocate_arena(Tier tier, BufferKind kind) {
  auto& [size, memory] = get_arena(tier, kind);
  if (memory.size() == size) return;
  memory = tier == Tier::kDevice     ? accelerator_.allocate(size)
           : plan_.pins_host_buffers ? accelerator_.allocate_pinned(size, kDiskAlignment)
                                     : accelerator_.allocate_pageable(size);
}

Bytes Storage::get_record_size(const plan::Bucket& bucket, Elements numel, std::size_t kind_count) {
  Bytes size;
  for (const BufferKind kind : std::span(plan::kBufferKinds).first(kind_count)) {
    if (bucket.home_tiers[kind] == Tier::kNvme) {
      size += round_up(bucket.get_buffer_size(kind, numel), kDiskAlignment);
    }
  }
  return size;
}

}  // namespace shardline::offload
