#include "tests/cpp/reducer/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/core.h>

#include "base/hash.h"
#include "engine/reducer/cost.h"
#include "ops/compression_jobs.h"

namespace shardline::tests {
namespace {

using config::HookType;

double compute_dot_product(const Doubles& a, const Doubles& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// Returns the absmax of the channel that contains element `index`.
double compute_channel_absmax(const Doubles& values, Elements index, Elements channel_length) {
  const auto channel =
      std::span(values).subspan(index / channel_length * channel_length, channel_length);
  return std::abs(std::ranges::max(channel, {}, [](double value) { return std::abs(value); }));
}

double get_element_or_zero(const Doubles& gradient, Elements index) {
  return gradient.empty() ? 0 : gradient[index];
}

}  // namespace

double round_to_precision(double value, int significand_bits, int min_exponent) {
  if (value == 0) return 0;
  const double ulp =
      std::ldexp(1, std::max(std::ilogb(value), min_exponent) + 1 - significand_bits);
  return std::nearbyint(value / ulp) * ulp;
}

std::vector<int> ReferenceHook::get_group_ranks(int parameter) const {
  const bool is_shared = plan_.model.parameters[parameter].spread == Spread::kShared;
  const int stride = is_shared ? 1 : plan_.expert_parallel_size;
  std::vector<int> group_ranks;
  for (int r = plan_.machine.rank % stride; r < plan_.machine.world_size; r += stride) {
    group_ranks.push_back(r);
  }
  return group_ranks;
}

Elements ReferenceHook::get_column_count(int parameter) const {
  const Parameter& model_parameter = plan_.model.parameters[parameter];
  if (model_parameter.name == "experts") return model_parameter.shape[2];
  return plan::compute_numel(model_parameter.shape) /
         (model_parameter.shape.size() < 2 ? 1 : model_parameter.shape[0]);
}

std::vector<ExpectedValue> ReferenceHook::reduce_cast(const Gradients& gradients, int parameter,
                                                      double loss_scale) const {
  const auto [significand_bits, min_exponent] =
      plan_.hook.type == HookType::kFloat16 ? std::pair(11, -14) : std::pair(8, -126);
  const std::vector<int> group_ranks = get_group_ranks(parameter);
  std::vector<ExpectedValue> means(plan_.parameter_layouts[parameter].numel);
  for (Elements i = 0; i < std::ssize(means); ++i) {
    for (const int rank : group_ranks) {
      means[i].value +=
          round_to_precision(get_element_or_zero(gradients[rank][parameter], i) * loss_scale,
                             significand_bits, min_exponent);
    }
    means[i].value /= loss_scale * static_cast<double>(group_ranks.size());
    // At stage 0 the mean is rounded again for the all-gather.
    if (!plan_.shards_optimizer_state) {
      means[i].tolerance = std::ldexp(std::abs(means[i].value), -significand_bits);
    }
  }
  return means;
}

std::vector<ExpectedValue> ReferenceHook::reduce_quantized(const Gradients& gradients,
                                                           int parameter) const {
  const Elements numel = plan_.parameter_layouts[parameter].numel;
  const Elements channel_length =
      plan_.hook.type == HookType::kInt8PerChannel ? get_column_count(parameter) : numel;
  const std::vector<int> group_ranks = get_group_ranks(parameter);
  const auto group_size = static_cast<double>(group_ranks.size());
  Doubles means(numel);
  Doubles tolerances(numel);
  double scale = 0;
  for (const int rank : group_ranks) {
    const Doubles& values = gradients[rank][parameter];
    for (Elements i = 0; i < std::ssize(values); ++i) {
      if (i % channel_length == 0) scale = compute_channel_absmax(values, i, channel_length) / 127;
      if (scale == 0) continue;
      const double code = std::nearbyint(values[i] / scale);
      means[i] += code * scale / group_size;
      if (std::abs(values[i] / scale - code) > 0.4999) {
        tolerances[i] += scale / group_size;  // A near tie.
      }
    }
  }
  std::vector<ExpectedValue> expected;
  const bool is_all_gathered = !plan_.shards_optimizer_state && group_ranks.size() > 1;
  for (Elements i = 0; i < numel; ++i) {
    if (i % channel_length == 0) {
      scale = is_all_gathered ? compute_channel_absmax(means, i, channel_length) / 127 : 0;
    }
    expected.push_back({means[i], tolerances[i] + 0.51 * scale});
  }
  return expected;
}

// Returns an empty vector if `matrix` is sent uncompressed.
Doubles ReferenceHook::compute_low_rank_approximation(Doubles matrix, Elements column_count,
                                                      int parameter) {
  const Elements numel = std::ssize(matrix);
  const Elements row_count = ceil_div(numel, column_count);
  const Elements rank = std::min({Elements{plan_.hook.rank}, row_count, column_count});
  if (row_count == 1 || step_count_ < plan_.hook.start_step ||
      double(numel) < double((row_count + column_count) * rank) * plan_.hook.min_compression_rate) {
    return {};
  }

  std::vector<Doubles>& right = pending_.factors[parameter];
  if (!plan_.hook.warm_start) right.clear();
  right.resize(rank, Doubles(column_count));
  const auto seed =
      compute_hash(fmt::format("{} {}", plan_.model.parameters[parameter].name, step_count_));
  std::vector<Doubles> left(rank, Doubles(row_count));
  Doubles product(numel);
  for (Elements k = 0; k < rank; ++k) {
    if (compute_dot_product(right[k], right[k]) == 0) {
      for (Elements c = 0; c < column_count; ++c) {
        right[k][c] = ops::generate_noise(seed | 1, k * column_count + c);
      }
    }
    for (Elements i = 0; i < numel; ++i) {
      left[k][i / column_count] += matrix[i] * right[k][i % column_count];
    }
    for (Elements j = 0; j < k; ++j) {
      const double projection = compute_dot_product(left[k], left[j]);
      for (Elements r = 0; r < row_count; ++r) left[k][r] -= projection * left[j][r];
    }
    const double norm = std::sqrt(compute_dot_product(left[k], left[k]));
    for (double& value : left[k]) value = norm > 0 ? value / norm : 0;

    right[k].assign(column_count, 0);
    for (Elements i = 0; i < numel; ++i) {
      right[k][i % column_count] += matrix[i] * left[k][i / column_count];
    }
    for (Elements i = 0; i < numel; ++i) {
      product[i] += left[k][i / column_count] * right[k][i % column_count];
    }
  }
  return product;
}

std::vector<ExpectedValue> ReferenceHook::reduce_low_rank(const Gradients& gradients,
                                                          const std::vector<int>& parameters) {
  const std::vector<int> group_ranks = get_group_ranks(parameters[0]);
  Doubles mean;
  for (const int p : parameters) {
    for (const int rank : group_ranks) {
      pending_.residuals[{p, rank}].resize(plan_.parameter_layouts[p].numel);
    }
    for (Elements i = 0; i < plan_.parameter_layouts[p].numel; ++i) {
      double sum = 0;
      for (const int r : group_ranks) {
        sum += get_element_or_zero(gradients[r][p], i) + pending_.residuals[{p, r}][i];
      }
      mean.push_back(sum / static_cast<double>(group_ranks.size()));
    }
  }
  Elements column_count = get_column_count(
      std::ranges::max(parameters, {}, [&](int p) { return plan_.parameter_layouts[p].numel; }));
  if (plan_.hook.type == HookType::kBatchedPowerSgd) {
    const double square_side = std::ceil(std::sqrt(mean.size()));
    const Elements multiple = std::lround(square_side / static_cast<double>(column_count));
    column_count = multiple > 0 ? column_count * multiple : std::lround(square_side);
  }
  const Doubles product = compute_low_rank_approximation(mean, column_count, parameters[0]);

  std::vector<ExpectedValue> result;
  for (const int p : parameters) {
    const bool has_gradient =
        std::ranges::any_of(group_ranks, [&](int r) { return !gradients[r][p].empty(); });
    used_[p] |= has_gradient;
    for (Elements i = 0; i < plan_.parameter_layouts[p].numel; ++i) {
      result.push_back({has_gradient ? (product.empty() ? mean : product)[result.size()] : 0});
      if (product.empty() || !plan_.hook.error_feedback) continue;
      for (const int r : group_ranks) {
        pending_.residuals[{p, r}][i] +=
            get_element_or_zero(gradients[r][p], i) - result.back().value;
      }
    }
  }
  return result;
}

void ReferenceHook::accumulate_gradients(const Gradients& gradients, double loss_scale,
                                         std::vector<std::vector<ExpectedValue>>& sums) {
  std::vector<std::vector<int>> groups;
  for (const plan::BucketGroup& bucket_group : plan_.bucket_groups) {
    for (const plan::Slice& slice : bucket_group.slices) {
      if (slice.offset == 0 || plan_.hook.type != HookType::kBatchedPowerSgd) groups.emplace_back();
      groups.back().push_back(slice.parameter);
    }
  }
  for (const std::vector<int>& group : groups) {
    const std::vector<ExpectedValue> means =
        plan_.hook.is_low_rank()                  ? reduce_low_rank(gradients, group)
        : reducer::get_communication_dtype(plan_) ? reduce_cast(gradients, group[0], loss_scale)
                                                  : reduce_quantized(gradients, group[0]);
    auto mean = means.begin();
    for (const int p : group) {
      // Expert gradients are also divided by the world size.
      const double weight =
          static_cast<double>(get_group_ranks(p).size()) / plan_.machine.world_size;
      sums[p].resize(plan_.parameter_layouts[p].numel);
      for (ExpectedValue& sum : sums[p]) {
        sum.value += mean->value * weight;
        sum.tolerance += mean++->tolerance * weight;
      }
    }
  }
}

// The factor of a matrix is committed only if one of its parameters had a gradient.
void ReferenceHook::step() {
  committed_.residuals = pending_.residuals;
  for (const auto& [first_parameter, factor] : pending_.factors) {
    bool has_gradient = used_[first_parameter];
    for (const plan::Slice& slice :
         plan_.bucket_groups[plan_.parameter_layouts[first_parameter].bucket_group].slices) {
      has_gradient |= plan_.hook.type == HookType::kBatchedPowerSgd && used_[slice.parameter];
    }
    if (has_gradient) committed_.factors[first_parameter] = factor;
  }
  ++step_count_;
  discard_pending_state();
}

void ReferenceHook::discard_pending_state() {
  pending_ = committed_;
  used_.clear();
}

}  // namespace shardline::tests
