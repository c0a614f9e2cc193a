#include "engine/zero/prefetch_predictor.h"

#include <algorithm>

namespace shardline::zero {

PrefetchPredictor::PrefetchPredictor(int unit_count) {
  for (int unit = 0; unit < unit_count; ++unit) {
    successors_[0].push_back(unit + 1 < unit_count ? unit + 1 : kNoUnit);
    successors_[1].push_back(unit - 1);
  }
}

void PrefetchPredictor::record_access(int unit, Purpose purpose) {
  if (purpose == Purpose::kAccess) return;
  const int direction = purpose == Purpose::kForward ? 0 : 1;
  if (direction != direction_) end_pass();
  if (last_unit_ != kNoUnit) successors_.at(direction)[last_unit_] = unit;
  last_unit_ = unit;
  direction_ = direction;
}

void PrefetchPredictor::end_pass() {
  if (last_unit_ != kNoUnit) successors_.at(direction_)[last_unit_] = kNoUnit;
  last_unit_ = kNoUnit;
}

std::vector<int> PrefetchPredictor::predict_next_units(int max_count) const {
  std::vector<int> units;
  for (int unit = last_unit_; unit != kNoUnit && std::ssize(units) < max_count;) {
    unit = successors_.at(direction_)[unit];
    if (unit == kNoUnit || unit == last_unit_ || std::ranges::count(units, unit) > 0) break;
    units.push_back(unit);
  }
  return units;
}

}  // namespace shardline::zero
