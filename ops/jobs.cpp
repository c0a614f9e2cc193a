#include "ops/jobs.h"

#include <cmath>

namespace shardline::ops {

AdamScalars compute_adam_scalars(const AdamOptions& options, std::int64_t step) {
  const auto& [lr, beta1, beta2, eps, weight_decay, decoupled] = options;
  const auto exponent = static_cast<double>(step);
  return {
      .is_active = true,
      .is_first_step = step == 1,
      .ignores_master = step == 1,
      .coupled_weight_decay = static_cast<float>(decoupled ? 0 : weight_decay),
      .decay_multiplier = static_cast<float>(decoupled ? 1 - lr * weight_decay : 1),
      .one_minus_beta1 = static_cast<float>(1 - beta1),
      .beta2 = static_cast<float>(beta2),
      .one_minus_beta2 = static_cast<float>(1 - beta2),
      .step_size = static_cast<float>(lr / (1 - std::pow(beta1, exponent))),
      .bias_correction2_rsqrt = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, exponent))),
      .eps = static_cast<float>(eps),
      .seed = static_cast<std::int32_t>(generate_random_bits(step, 1) >> 32),
  };
}

}  // namespace shardline::ops
