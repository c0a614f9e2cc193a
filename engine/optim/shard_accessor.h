#pragma once

#include <functional>
#include <vector>

#include "engine/optim/cpu_update.h"

namespace shardline::optim {

// Reads and writes this rank's shards on the CPU, on any tier, with the gradient log applied.
// Checkpoints, initialization and Engine::full_state() use it.
//
// Order: calls only enqueue tile tasks, which run in the order of the calls. A returned event
//        completes after the last call of the visitor.
class ShardAccessor {
 public:
  // Receives a slice of one parameter within one tile, and its addresses in host memory. It is
  // called on another thread. An exception from it puts the tile store into a permanent error
  // state.
  using SliceVisitor =
      std::function<void(const plan::Slice& slice, const offload::BufferAddresses& addresses)>;

  ShardAccessor(const plan::Plan& plan, offload::TileStore& tile_store, GradientLog& gradient_log,
                CpuUpdate& cpu_update);

  // Returns the slices that a visitor of `range` receives, in order, with offsets in the shard.
  std::vector<plan::Slice> list_tile_slices(int bucket, Range range) const;

  // Reads `kinds` in `range` of the shard, which starts at a block. `visitor` must not write to
  // them. Once `is_cancelled` returns true, on any thread, the remaining tiles are skipped.
  accelerator::Event read_range(int bucket, Range range, plan::BufferKindSet kinds,
                                SliceVisitor visitor, std::function<bool()> is_cancelled = {});
  // Overwrites `kinds`, which must not include a state slot, in `range` of the shard.
  accelerator::Event write_range(int bucket, Range range, plan::BufferKindSet kinds,
                                 SliceVisitor visitor);
  // Overwrites `stores` in the entire shard. They include the weights, and all state slots or none.
  // `visitor` receives the previous values only of `loads`.
  accelerator::Event write_shard(int bucket, plan::BufferKindSet loads, plan::BufferKindSet stores,
                                 SliceVisitor visitor);

 private:
  void visit_slices(int bucket, Range tile, Range range, const offload::BufferAddresses& addresses,
                    const SliceVisitor& visitor) const;

  const plan::Plan& plan_;
  offload::TileStore& tile_store_;
  GradientLog& gradient_log_;
  CpuUpdate& cpu_update_;
};

}  // namespace shardline::optim
