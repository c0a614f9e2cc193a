#pragma once

#include <memory>
#include <span>

#include "engine/offload/tile_store.h"
#include "engine/optim/gradient_log.h"
#include "ops/cpu/thread_pool.h"

namespace shardline::optim {

// Updates offloaded optimizer state on the CPU, tile by tile, in the tile store's pipeline.
class CpuUpdate {
 public:
  CpuUpdate(const plan::Plan& plan, offload::TileStore& tile_store, GradientLog& gradient_log,
            const ops::cpu::ThreadPool& thread_pool);

  // Enqueues the update of this rank's shard of `bucket`. `step->grad_norm_result` must be set. The
  // event completes after the computation.
  accelerator::Event update_shard(int bucket, const std::shared_ptr<const UpdateStep>& step);

  // Starts to read the state of `buckets`, in that order, until the staging buffers are full.
  // Further calls do nothing until end_prefetch().
  void prefetch_state(std::span<const int> buckets);
  void end_prefetch();

  // Must be called when anything but update_shard() may change the weights of `bucket` or their
  // host copy. The next update then downloads them again.
  void invalidate_host_copy(int bucket) { is_host_copy_current_[bucket] = false; }

  // Enqueues the replay of the bucket's gradient log, and the write of its state slots.
  void flush_log(int bucket);

  // For a tile task. Applies the non-empty `entries` to the staged state slots at `addresses`.
  void replay_log(int bucket, Range tile, const offload::BufferAddresses& addresses,
                  const GradientLog::Entries& entries) const;

 private:
  offload::TileTask create_tile_task(int bucket, Range tile, offload::BufferAccess access,
                                     const std::shared_ptr<const UpdateStep>& step);
  // Replays `entries`, then applies `step` unless it is null.
  void apply_updates(const plan::Bucket& bucket, Range tile,
                     const offload::BufferAddresses& addresses, const GradientLog::Entries& entries,
                     const UpdateStep* step, bool appends_to_log) const;

  const plan::Plan& plan_;
  offload::TileStore& tile_store_;
  GradientLog& gradient_log_;
  const ops::cpu::ThreadPool& thread_pool_;
  std::vector<bool> is_host_copy_current_;  // By bucket. See Bucket::get_host_copy_kind().
  bool is_prefetching_ = false;
};

}  // namespace shardline::optim
