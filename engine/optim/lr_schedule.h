#pragma once

#include <cstdint>

#include "engine/config/config.h"

namespace shardline::optim {

// Returns the multiplier of each group's lr after `update_count` steps that were not skipped.
double compute_lr_multiplier(const config::Schedule& schedule, std::int64_t update_count);

}  // namespace shardline::optim
