#pragma once

#include <functional>

#include "engine/checkpoint/engine_view.h"

namespace shardline::checkpoint {

// Below stage 3 an asynchronous save reads weights from memory that the caller can write at any
// time. This class computes their checksums when the save begins, so that a later write fails the
// save instead of being stored in the checkpoint.
class WeightVerifier {
 public:
  // Receives consecutive `weights` of a slice, starting at element `offset` of that slice.
  using Consumer = std::function<void(ConstTensorView weights, Elements offset)>;

  // Enqueues the checksums of this rank's saved ranges, after the work on the caller's stream and
  // before later reads of the tile store.
  explicit WeightVerifier(const EngineView& engine);

  // Passes verified copies of `range` of `slice` to `consumer`. `weights` is the address of the
  // slice within its tile. Throws CheckpointError if the weights have changed. Not thread-safe.
  void read_verified(int bucket, const plan::Slice& slice, const std::byte* weights, Range range,
                     const Consumer& consumer);

 private:
  const plan::Plan& plan_;
  // By bucket: the index in `checksums_` of a chunk, minus the index of that chunk in the shard.
  std::vector<std::int64_t> index_offsets_;
  std::span<std::uint64_t> checksums_;
  std::vector<std::byte> chunk_;
};

}  // namespace shardline::checkpoint
