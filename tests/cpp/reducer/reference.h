#pragma once

#include <map>
#include <vector>

#include "engine/plan/plan.h"

namespace shardline::tests {

using Doubles = std::vector<double>;

// The engine's result must be within `tolerance` of `value`, in addition to fp32 rounding error.
struct ExpectedValue {
  double value = 0;
  double tolerance = 0;
};

// An fp64 reference implementation of the lossy hooks, for rank `plan.machine.rank`. It uses only
// the plan's config and, for batched PowerSGD, its bucket groups.
class ReferenceHook {
 public:
  // Unscaled gradients, by rank and parameter. Empty if a rank has no gradient for the parameter.
  using Gradients = std::vector<std::vector<Doubles>>;

  explicit ReferenceHook(plan::Plan plan) : plan_(std::move(plan)) {}

  // Adds the averaged gradients of one backward pass to `sums`, which is indexed by parameter.
  void accumulate_gradients(const Gradients& gradients, double loss_scale,
                            std::vector<std::vector<ExpectedValue>>& sums);
  void step();
  void discard_pending_state();

 private:
  struct State {
    std::map<std::pair<int, int>, Doubles> residuals;  // By parameter and rank.
    std::map<int, std::vector<Doubles>> factors;
  };

  std::vector<int> get_group_ranks(int parameter) const;
  Elements get_column_count(int parameter) const;
  std::vector<ExpectedValue> reduce_cast(const Gradients& gradients, int parameter,
                                         double loss_scale) const;
  std::vector<ExpectedValue> reduce_quantized(const Gradients& gradients, int parameter) const;
  std::vector<ExpectedValue> reduce_low_rank(const Gradients& gradients,
                                             const std::vector<int>& parameters);
  Doubles compute_low_rank_approximation(Doubles matrix, Elements column_count, int parameter);

  plan::Plan plan_;
  int step_count_ = 0;
  State committed_;
  State pending_;
  std::map<int, bool> used_;
};

// Rounds `value` to nearest even, in a format with `significand_bits` and `min_exponent`.
double round_to_precision(double value, int significand_bits, int min_exponent = -126);

}  // namespace shardline::tests
