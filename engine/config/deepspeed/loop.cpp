#include "engine/config/deepspeed/loop.h"

#include <algorithm>

#include "base/error.h"

namespace shardline::config::deepspeed {

Batch LoopSettings::batch(int world_size) const {
  if (world_size < 1) {
    throw UsageError("batch: the world size must be 1 or more, got {}.", world_size);
  }
  auto [total, micro, accumulation] = explicit_batch;
  const int known_count = (total > 0 ? 1 : 0) + (micro > 0 ? 1 : 0) + (accumulation > 0 ? 1 : 0);
  if (known_count < 2 && !unresolved_auto_error.empty()) {
    throw ConfigError("{}", unresolved_auto_error);
  }
  if (total == 0 && micro == 0) {
    throw ConfigError(
        "{}: there is no batch size. Set train_micro_batch_size_per_gpu or train_batch_size.",
        origin);
  }

  if (accumulation == 0) accumulation = known_count == 2 ? total / micro / world_size : 1;
  accumulation = std::max<std::int64_t>(accumulation, 1);
  if (micro == 0) micro = std::max<std::int64_t>(total / accumulation / world_size, 1);
  std::int64_t product = 0;
  if (__builtin_mul_overflow(micro, accumulation, &product) ||
      __builtin_mul_overflow(product, world_size, &product)) {
    throw ConfigError("{}: the batch size is out of range.", origin);
  }
  if (total != 0 && total != product) {
    throw ConfigError(
        "{}: train_batch_size is {}, but train_micro_batch_size_per_gpu x "
        "gradient_accumulation_steps x world size is {} x {} x {} = {}. Make them equal, or omit "
        "train_batch_size.",
        origin, total, micro, accumulation, world_size, product);
  }
  return {product, micro, accumulation};
}

}  // namespace shardline::config::deepspeed
