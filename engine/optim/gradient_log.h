#pragma once

#include <memory>
#include <vector>

#include "engine/optim/update_step.h"

namespace shardline::optim {

// Reduces NVMe writes. A tile whose state slots are on NVMe writes them only in one of
// ops::kGradientLogDepth + 1 updates. In the others it writes the update's 16-bit gradient, which
// has a quarter of their size, to one of plan::kGradientLogKinds. The next reader of the tile
// replays those updates on the stale slots. Weights and masters are always current.
//
// This class records which updates each tile has logged.
//
// Threads: only the thread that runs the tile store's task factories.
class GradientLog {
 public:
  // The logged updates of one tile, oldest first.
  using Entries = std::vector<std::shared_ptr<const UpdateStep>>;

  explicit GradientLog(const plan::Plan& plan);

  // Empty for a bucket that does not use the log.
  Entries get_entries(int bucket, Range tile) const;
  // Appends `step` and returns true, or clears the entries and returns false if the tile must write
  // its slots in this update. Those writes are staggered over the tiles, so every step has the same
  // I/O.
  bool try_append(int bucket, Range tile, std::shared_ptr<const UpdateStep> step);
  void clear_entries(int bucket, Range tile);

 private:
  std::int64_t get_tile_index(int bucket, Range tile) const;

  const plan::Plan& plan_;
  std::vector<std::int64_t> first_tile_indices_;  // By bucket, into `entries_`.
  std::vector<Entries> entries_;
};

// Returns the buffers that store the first `entry_count` entries.
plan::BufferKindSet get_log_kinds(std::size_t entry_count);
// Returns `kinds`, with the log's buffers added if `bucket` uses the log and `kinds` includes its
// state slots.
plan::BufferKindSet add_log_kinds(const plan::Bucket& bucket, plan::BufferKindSet kinds);

}  // namespace shardline::optim
