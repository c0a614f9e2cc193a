// Tests the learning rate and loss scale sequences that a config produces.

#include <cmath>

#include <fmt/format.h>

#include "engine/optim/loss_scaler.h"
#include "engine/optim/lr_schedule.h"
#include "tests/cpp/config/expect_error.h"

namespace shardline::config {
namespace {

using optim::compute_lr_multiplier;
using optim::LossScaler;
using testing::ElementsAre;

void expect_learning_rates(const ParsedConfig& config, const std::vector<double>& expected) {
  for (const ParsedConfig& candidate : {config, parse(to_yaml(config))}) {
    for (int update_index = 0; update_index < std::ssize(expected); ++update_index) {
      EXPECT_NEAR(
          candidate.optimizer.defaults.lr * compute_lr_multiplier(candidate.schedule, update_index),
          expected[update_index], 1e-12)
          << "update " << update_index << " of\n"
          << to_yaml(candidate);
    }
  }
}

ParsedConfig parse_scheduler_config(std::string_view type, std::string_view params) {
  return parse(fmt::format(
      "{{optimizer: {{type: Adam, params: {{lr: 2}}}}, scheduler: {{type: {}, params: {{{}}}}}}}",
      type, params));
}

// Returns the loss scale after each of `steps`, in which 'x' is a step that overflows.
std::vector<double> run_scaler_steps(LossScaler& scaler, std::string_view steps) {
  std::vector<double> values;
  for (const char step : steps) {
    scaler.update_scale(step == 'x');
    values.push_back(scaler.get_scale());
  }
  return values;
}

LossScaler create_scaler(std::string_view extra_entries) {
  return {parse(fmt::format("{{zero_optimization: {{stage: 1}}, fp16: {{enabled: true, "
                            "initial_scale_power: 3, loss_scale_window: 2, {}}}}}",
                            extra_entries))
              .loss_scale,
          {}};
}

TEST(Schedule, DeepSpeedWarmupUsesMinimumLrForTwoUpdates) {
  expect_learning_rates(parse_scheduler_config("WarmupLR", "warmup_num_steps: 4, warmup_min_lr: 1"),
                        {1, 1, 1.5, 1 + std::log(3) / std::log(4), 2, 2});
  expect_learning_rates(
      parse_scheduler_config("WarmupLR", "warmup_num_steps: 0, warmup_type: linear"), {0, 0, 1, 2});
}

TEST(Schedule, WarmupDecayLrEndsAtMinimumLr) {
  const std::string params = "warmup_type: linear, warmup_num_steps: 4, total_num_steps: ";
  expect_learning_rates(parse_scheduler_config("WarmupDecayLR", params + "10, warmup_max_lr: 1"),
                        {0, 0, 0.25, 0.5, 0.75, 1, 5. / 6, 4. / 6, 3. / 6, 2. / 6, 1. / 6, 0, 0});
  expect_learning_rates(
      parse_scheduler_config("WarmupDecayLR", params + "6, warmup_min_lr: 1, warmup_max_lr: 5"),
      {1, 1, 2, 3, 4, 5, 3, 1, 1});
  expect_learning_rates(parse_scheduler_config("WarmupDecayLR", params + "3"),
                        {0, 0, 2.5e-4, 5e-4, 7.5e-4, 0});
}

TEST(Schedule, WarmupCosineLrStartsAtZeroAndSkipsPeakLr) {
  expect_learning_rates(
      parse_scheduler_config("WarmupCosineLR",
                             "warmup_type: linear, warmup_num_steps: 2, total_num_steps: 5, "
                             "warmup_min_ratio: 0.25, cos_min_ratio: 0.5"),
      {0, 0.5, 1.25, 1.75, 1.25, 1, 1});
}

TEST(Schedule, NativeWarmupAppliesShapeAndMinRatio) {
  expect_learning_rates(parse("{optimizer: {lr: 2}, schedule: {warmup_steps: 4, warmup_shape: log, "
                              "warmup_min_ratio: 0.5}}"),
                        {1, 1.5, 1 + std::log(3) / std::log(4), 2, 2});
}

TEST(Schedule, HysteresisDelaysHalvingAndResetsOnGrowth) {
  LossScaler scaler = create_scaler("hysteresis: 2");
  EXPECT_THAT(run_scaler_steps(scaler, "x.xx.....xx"),
              ElementsAre(8, 8, 4, 2, 2, 2, 4, 4, 8, 8, 4));
  LossScaler consecutive = create_scaler("consecutive_hysteresis: true");
  EXPECT_THAT(run_scaler_steps(consecutive, "x.x.xx"), ElementsAre(8, 8, 8, 8, 8, 4));
}

TEST(Schedule, OnlyDeepSpeedScalerThrowsAtMinimumScale) {
  LossScaler scaler = create_scaler("min_loss_scale: 4");
  EXPECT_THAT(run_scaler_steps(scaler, "xx"), ElementsAre(8, 4));
  EXPECT_THAT([&] { scaler.update_scale(true); },
              tests::throws_with_message<Error>("smallest loss scale, 4"));
  LossScaler native({.type = LossScaleType::kDynamic, .initial = 2, .growth_interval = 2}, {});
  EXPECT_THAT(run_scaler_steps(native, "xx....."), ElementsAre(1, 1, 1, 2, 2, 4, 4));
}

TEST(Schedule, RestoredScalerMatchesOriginal) {
  LossScaler source = create_scaler("hysteresis: 2");
  run_scaler_steps(source, "xx..");
  for (const char* steps : {".x", "x."}) {
    LossScaler original = source;
    LossScaler restored = create_scaler("hysteresis: 2");
    restored.restore_state(source.get_state());
    EXPECT_EQ(run_scaler_steps(restored, steps), run_scaler_steps(original, steps));
  }
}

}  // namespace
}  // namespace shardline::config
