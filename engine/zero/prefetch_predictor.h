#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "engine/model.h"

namespace shardline::zero {

// Predicts the next units from the order of the previous pass in the same direction. It depends
// only on the recorded sequence, so all ranks predict the same units. A misprediction affects
// performance, never correctness.
class PrefetchPredictor {
 public:
  // Initially predicts ascending unit indices for forward, and descending indices for backward.
  explicit PrefetchPredictor(int unit_count);

  void record_access(int unit, Purpose purpose);

  // Records that the last accessed unit has no successor.
  void end_pass();

  // Returns up to `max_count` distinct units that are predicted to follow the last accessed unit.
  std::vector<int> predict_next_units(int max_count) const;

 private:
  static constexpr int kNoUnit = -1;

  std::array<std::vector<int>, 2> successors_;  // For forward and backward, by unit.
  int last_unit_ = kNoUnit;
  int direction_ = 0;
};

}  // namespace shardline::zero
