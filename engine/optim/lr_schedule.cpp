#include "engine/optim/lr_schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace shardline::optim {
namespace {

using enum config::ScheduleType;

// Returns 0 at the first step of the warm-up, and increases to at most 1.
double compute_warmup_progress(config::WarmupShape shape, double step, double warmup_steps) {
  if (step <= 0) return 0;
  return shape == config::WarmupShape::kLog ? std::log(step + 1) / std::log(warmup_steps)
                                            : step / warmup_steps;
}

double interpolate_to_one(double min_ratio, double fraction) {
  return min_ratio + (1 - min_ratio) * fraction;
}

}  // namespace

double compute_lr_multiplier(const config::Schedule& schedule, std::int64_t update_count) {
  auto step = static_cast<double>(update_count);
  auto warmup_steps = static_cast<double>(schedule.warmup_steps);
  double step_offset = 0;
  if (schedule.convention == config::Convention::kDeepSpeed) {
    // DeepSpeed counts steps from -1. Its cosine schedule is 0 at that step, and is one step ahead
    // after the warm-up.
    if (schedule.type == kCosine && update_count == 0) return 0;
    step -= 1;
    warmup_steps = std::max(warmup_steps, 2.0);
    step_offset = schedule.type == kCosine ? 1 : 0;
  }
  if (step < warmup_steps) {
    return interpolate_to_one(schedule.warmup_min_ratio,
                              compute_warmup_progress(schedule.warmup_shape, step, warmup_steps));
  }
  if (schedule.type == kConstant) return 1;

  const auto total_steps = static_cast<double>(schedule.total_steps);
  const double decay_steps = std::max(total_steps - warmup_steps, 1.0);
  if (schedule.type == kLinear) {
    return interpolate_to_one(schedule.min_lr_ratio,
                              std::max(total_steps - step, 0.0) / decay_steps);
  }
  const double progress = std::min((step - warmup_steps + step_offset) / decay_steps, 1.0);
  return interpolate_to_one(schedule.min_lr_ratio, (1 + std::cos(std::numbers::pi * progress)) / 2);
}

}  // namespace shardline::optim
