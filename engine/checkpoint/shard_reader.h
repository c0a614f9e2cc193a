#pragma once

#include "engine/checkpoint/engine_view.h"
#include "engine/checkpoint/format/checkpoint_index.h"
#include "engine/checkpoint/parameter_sources.h"

namespace shardline::checkpoint {

// Reads this rank's shards from a checkpoint of any layout. All methods throw CheckpointError.
class ShardReader {
 public:
  // Adds to `checkpoint_index` the files with this rank's shards and attachments, or all files if
  // `reads_all_ranks`. The files of `saved_rank` are searched first.
  ShardReader(const EngineView& engine, std::span<const ParameterSource> sources,
              CheckpointIndex& checkpoint_index, FileReader& reader, int saved_rank,
              bool reads_all_ranks);

  // By parameter: whether its master has more bits than its weight.
  const std::vector<bool>& get_master_flags() const { return has_master_; }
  // Returns the buffer that the gradients of `bucket` are loaded into. Empty if none were saved.
  std::optional<plan::BufferKind> get_gradient_kind(int bucket) const {
    return gradient_kinds_[bucket];
  }

  // Both call FileReader::schedule_read() for all slices of all buckets, in order.
  void schedule_state_reads();
  void schedule_gradient_reads();
  // Both write one `slice` at `addresses`. read_gradient() multiplies the gradient by `scale`.
  void read_state(const plan::Bucket& bucket, const plan::Slice& slice,
                  const offload::BufferAddresses& addresses);
  void read_gradient(int bucket, const plan::Slice& slice,
                     const offload::BufferAddresses& addresses, double scale);

 private:
  void read_headers(int saved_rank, bool reads_all_ranks);
  void find_masters();
  void read_and_encode(const plan::Bucket& bucket, const plan::Slice& slice, plan::BufferKind kind,
                       const offload::BufferAddresses& addresses);
  std::vector<plan::Slice> list_shard_slices(int bucket) const;
  std::vector<plan::BufferKind> get_state_kinds(int parameter) const;
  std::optional<plan::BufferKind> get_saved_gradient_kind(int parameter) const;
  std::vector<TensorChunk> locate_chunks(const plan::Slice& slice, plan::BufferKind kind);

  const EngineView& engine_;
  const plan::Plan& plan_;
  std::span<const ParameterSource> sources_;
  CheckpointIndex& checkpoint_index_;
  FileReader& reader_;
  std::vector<bool> has_master_;
  std::vector<std::optional<plan::BufferKind>> gradient_kinds_;  // By bucket.
  std::vector<float> tile_buffer_;                               // One tile.
};

// Whether `rank` of the saved run had rank 0 in its expert-data-parallel group.
bool is_first_replica(const Manifest& manifest, int rank);

}  // namespace shardline::checkpoint
