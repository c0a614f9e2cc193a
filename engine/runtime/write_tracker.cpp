#include "engine/runtime/write_tracker.h"

#include <algorithm>

namespace shardline::runtime {

void WriteTracker::mark_written(std::span<const int> parameters) {
  // All indices are validated first, so that a UsageError changes nothing.
  for (const int p : parameters) std::ignore = context_.plan.get_parameter(p);
  for (const int p : parameters) marks_[p] = 1;
}

void WriteTracker::clear_marks() {
  std::ranges::fill(marks_, 0);
}

void WriteTracker::apply_marks(std::span<const std::uint8_t> reduced_marks) {
  for (int p = 0; p < std::ssize(reduced_marks); ++p) {
    if (reduced_marks[p] != 0) components_.optimizer.set_has_master(p, false);
  }
  clear_marks();
}

void WriteTracker::verify_replicas() {
  if (context_.communicator.get_world_size() == 1) return;
  zero::WeightChecksums& checksums = components_.weight_checksums;
  const std::string label = "comparing weights";
  const auto stall = context_.profiler.start_stall(Stall::kNetwork, label);
  context_.communicator.verify_collective_order(label);
  checksums.check_previous_step();
  components_.parameter_coordinator.record_checksums();
  checksums.enqueue_comparison(std::nullopt);
  checksums.check_comparison();
}

std::vector<bool> WriteTracker::find_valid_masters(const std::string& label,
                                                   std::optional<int> parameter) {
  zero::WeightChecksums& checksums = components_.weight_checksums;
  apply_marks(context_.all_reduce_parameter_flags(label, marks_));
  checksums.check_previous_step();
  // Below stage 3 only `parameter` is read, or else reading the state of all would take quadratic
  // time.
  if (context_.plan.shards_weights || checksums.has_known_mismatch()) parameter.reset();
  if (!context_.plan.shards_weights) components_.parameter_coordinator.record_checksums(parameter);
  checksums.enqueue_comparison(parameter);
  checksums.check_comparison();

  std::vector<bool> is_valid = components_.optimizer.get_master_flags();
  for (int p = 0; p < std::ssize(is_valid); ++p) {
    if (p != parameter.value_or(p) || checksums.is_written(p)) is_valid[p] = false;
  }
  return is_valid;
}

}  // namespace shardline::runtime
