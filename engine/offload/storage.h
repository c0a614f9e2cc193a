#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "engine/offload/pipeline.h"

namespace shardline::offload {

// Owns the memory and the swap files of a plan, and maps each tile to its location. In memory, each
// buffer of a shard is contiguous. On disk, the buffers of a tile are adjacent and form a record,
// and records are striped round-robin over the files.
class Storage {
 public:
  Storage(const plan::Plan& plan, accelerator::Accelerator& accelerator,
          std::span<const std::filesystem::path> directories);

  // Sets the device address of a buffer that is not in this storage: weights that the plan stores
  // in their unit, or a cached buffer. Null detaches it.
  void attach_buffer(int bucket_index, BufferKind kind, std::byte* shard) {
    attached_buffers_[bucket_index][kind] = shard;
  }

  // Thread-safe, except for a kGradientAccumulator in memory, which is allocated on first use. For
  // a buffer on NVMe, `range` must be one of the bucket's tiles.
  TileLocation locate_tile(int bucket_index, BufferKind kind, Range range);

  bool has_files() const { return !files_.empty(); }
  bool uses_direct_io() const;
  Bytes get_disk_size() const;

 private:
  struct Arena {
    Bytes size;
    accelerator::Buffer memory;
  };
  // Tile i of a bucket is in file (first_file + i) % files_.size(), after the bucket's earlier
  // tiles in that file.
  struct RecordLayout {
    std::size_t first_file = 0;
    std::vector<Bytes> file_offsets;  // By file: the offset of the bucket's first record.
  };

  Arena& get_arena(Tier tier, BufferKind kind) { return arenas_.at(static_cast<int>(tier))[kind]; }
  std::byte* get_arena_address(int bucket_index, BufferKind kind);
  void allocate_arena(Tier tier, BufferKind kind);
  // Returns the size of the first `kind_count` buffer kinds in the record of a tile of `numel`
  // elements.
  static Bytes get_record_size(const plan::Bucket& bucket, Elements numel, std::size_t kind_count);

  const plan::Plan& plan_;
  accelerator::Accelerator& accelerator_;
  std::array<PerBufferKind<Arena>, 2> arenas_;       // On the device and in RAM.
  std::vector<PerBufferKind<Bytes>> arena_offsets_;  // By bucket, into `arenas_`.
  std::vector<BufferAddresses> attached_buffers_;    // By bucket.
  std::vector<std::unique_ptr<swap::SwapFile>> files_;
  std::vector<RecordLayout> record_layouts_;  // By bucket.
};

}  // namespace shardline::offload
