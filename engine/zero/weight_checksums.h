#pragma once

#include <optional>
#include <vector>

#include "comm/communicator.h"
#include "engine/plan/plan.h"
#include "ops/kernels.h"

namespace shardline::zero {

// Detects the caller's writes to weights, from a checksum of each unsharded parameter. The records
// stay in device memory, and detect four conditions:
//
// - A 16-bit weight has changed since its last update, so the low bits of its master are stale.
// - The CPU update's copy of a weight on a GPU is stale.
// - A sharded weight has changed since it was last stored, so it must be written back.
// - The replicas of a weight differ. Below stage 3 the ranks compare their latest checksums. At
//   stage 3 an all-gather makes the replicas equal, which hides a write on one rank. So the ranks
//   compare history = sum(checksum delta * factor), where the factor changes at each all-gather of
//   the unit. The sum does not depend on how often a rank records checksums between all-gathers.
//
// A parameter to which no condition applies is never read. `memory` is the start of the unsharded
// unit, and is read on the caller's stream. A method blocks only if its comment says so.
class WeightChecksums {
 public:
  WeightChecksums(const plan::Plan& plan, accelerator::Accelerator& accelerator,
                  ops::Kernels& kernels, const comm::Communicator& communicator);

  // Call it before the caller can write to `unit`. It reads only parameters without a baseline.
  void record_baselines(int unit, const std::byte* memory);
  // Records the checksums of `unit`. If `parameter` is set, only that parameter is read.
  void record_unit(int unit, const std::byte* memory, ops::ChecksumEvent event,
                   std::optional<int> parameter = {});
  // Both must follow record_unit() with ChecksumEvent::kWriteBack, and tell whether a shard of that
  // unit has changed since it was last stored. get_store_condition() is for a kernel on the
  // caller's stream, and returns nullopt if the shard is empty or its writes are not tracked.
  // select_changed_buckets() blocks, and requires that they are.
  std::optional<ops::CopyCondition> get_store_condition(int bucket) const;
  std::vector<int> select_changed_buckets(int unit, std::vector<int> buckets);
  // Whether record_unit() could affect the next comparison.
  bool needs_record(int unit) const;

  void increment_all_gather_count(int unit) { ++all_gather_counts_[unit]; }
  // Call it after a step, which may have updated any trainable parameter.
  void expire_baselines();
  // Call these after weights and masters were replaced on all ranks.
  void reset_parameter(int parameter);
  void reset_all();

  // Both are collectives on the communicator's device stream. enqueue_comparison() compares
  // `parameter`, or all parameters if it is not set. enqueue_step_comparison() compares all, and
  // updates `scalars` and `grad_norm_result` in device memory as ops::CompareReplicasJob describes.
  void enqueue_comparison(std::optional<int> parameter);
  void enqueue_step_comparison(ops::AdamScalars* scalars, ops::GradNormResult* grad_norm_result);

  // Blocks until the last comparison is complete, unless it has already been checked. Throws
  // UsageError on a mismatch.
  void check_comparison() { throw_on_mismatch(/*is_previous_step=*/false); }
  // The same for the comparison that the previous step left unchecked. A mismatch has skipped that
  // step.
  void check_previous_step() { throw_on_mismatch(/*is_previous_step=*/true); }
  // Whether check_comparison() has thrown, and no later comparison of all parameters has passed.
  bool has_known_mismatch() const { return has_known_mismatch_; }
  // Returns a device pointer to whether the last comparison found a mismatch, or null once that
  // comparison has been checked.
  const bool* get_unchecked_mismatch() const;
  // Requires that the last comparison is complete and included `parameter`.
  bool is_written(int parameter) const;

 private:
  void throw_on_mismatch(bool is_previous_step);
  void enqueue_checksums(int unit, const std::byte* memory, ops::ChecksumEvent event,
                         const std::vector<int>& parameters);
  void enqueue_comparison(ops::CompareReplicasJob job);
  accelerator::Stream& get_stream_after_comparison();
  std::span<std::uint64_t> get_local_summaries() const;

  const plan::Plan& plan_;
  accelerator::Accelerator& accelerator_;
  ops::Kernels& kernels_;
  const comm::Communicator& communicator_;

  std::vector<std::vector<int>> tracked_parameters_;  // By unit.
  std::vector<std::uint64_t> all_gather_counts_;      // By unit. Equal on all ranks.
  std::vector<bool> needs_baseline_;                  // By parameter. May be a false positive.
  bool is_enabled_ = false;

  accelerator::Buffer chunk_checksums_;
  accelerator::Buffer records_;
  accelerator::Buffer host_records_;
  accelerator::Buffer summaries_;
  accelerator::Buffer scopes_;
  accelerator::Buffer result_;  // An ops::ReplicaMismatch, then a `written` flag per parameter.
  accelerator::Buffer host_result_;

  accelerator::Event records_free_event_;
  std::optional<accelerator::Event> unchecked_comparison_;
  bool compared_all_ = false;
  bool has_known_mismatch_ = false;
};

}  // namespace shardline::zero
