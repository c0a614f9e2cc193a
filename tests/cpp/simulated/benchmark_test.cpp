// The parts of `make bench-simulated` that do not depend on the host's speed.
#include <tuple>

#include <gtest/gtest.h>

#include "benchmarks/simulated/lower_bound.h"
#include "benchmarks/simulated/training_loop.h"
#include "tests/cpp/simulator/timed_mode.h"
#include "tests/cpp/support/temporary_directory.h"

namespace shardline::benchmarks {
namespace {

constexpr Profile kProfile = {"test", {50e9, 3000e9, 500e12, 100e9}};
constexpr double kDiskRate = 5e9;
// For 1B parameters and 8,192 tokens.
constexpr double kForwardMs = 32.768;
constexpr double kBackwardMs = 65.536;

double get_bound_ms(const Case& test_case, int token_count = 8192) {
  return get_lower_bound(test_case, token_count, kProfile, kDiskRate).count() * 1e12;
}

TEST(LowerBound, WithoutOffloadIsComputeOrBackwardPlusUpdate) {
  EXPECT_NEAR(get_bound_ms({.stage = 2}), kForwardMs + kBackwardMs, 1e-6);
  EXPECT_NEAR(get_bound_ms({.stage = 2}, 2048), kBackwardMs / 4 + 26 / 3.0, 1e-6);
}

TEST(LowerBound, SplitsUpdateToBalanceLinkAndDramTime) {
  // With a fraction x on the GPU, the upload takes 40 + 200x ms and DRAM 280 - 60x ms.
  const double update_ms = 40 + 200 * (240.0 / 260);
  EXPECT_NEAR(get_bound_ms({"", 2, Tier::kRam}), kBackwardMs + update_ms, 0.1);
  EXPECT_NEAR(get_bound_ms({"", 2, Tier::kRam, Tier::kDevice, 4}),
              3 * kForwardMs + 4 * kBackwardMs + update_ms, 0.1);
}

TEST(LowerBound, EqualsBottleneckTimeWhenComputeIsShort) {
  // DRAM: 22 bytes for the sum of 4 gradients, and 22 for an update on the GPU.
  EXPECT_NEAR(get_bound_ms({"", 2, Tier::kRam, Tier::kDevice, 4}, 2048), 440, 1e-6);
  // The link: frozen weights are uploaded for forward and again for backward.
  EXPECT_NEAR(get_bound_ms({"", 3, Tier::kRam, Tier::kRam, 1, true}, 2048), 80, 1e-6);
  EXPECT_NEAR(get_bound_ms({"", 2, Tier::kNvme}), kBackwardMs + 18.5 / 5 * 1000, 1e-6);
}

TEST(LowerBound, ExcludesTheTrafficOfCachedState) {
  const double update_ms = 0.4 * (40 + 200 * (240.0 / 260));
  EXPECT_NEAR(get_bound_ms({"", 2, Tier::kRam, Tier::kDevice, 1, false, 6}),
              kBackwardMs + update_ms, 0.1);
}

TEST(TrainingLoop, MovesTheExpectedBytesWithOneBlockingWait) {
  struct Expectation {
    Case test_case;
    double h2d_bytes, d2h_bytes, d2d_bytes;
  };
  constexpr Tier kRam = Tier::kRam;
  constexpr Tier kDevice = Tier::kDevice;
  const tests::TemporaryDirectory directory;
  for (const auto& [test_case, h2d_bytes, d2h_bytes, d2d_bytes] : std::vector<Expectation>{
           {{"stage 3 does not write back unchanged shards", 3}, 0, 0, 4},
           {{"CPU update", 2, kRam, kDevice, 1, false, 0, 0}, 2, 2, 0},
           {{"streamed update", 2, kRam, kDevice, 1, false, 0, 1}, 12, 12, 0},
           {{"half of the state cached", 2, kRam, kDevice, 1, false, 6, 0}, 1, 1, 0},
           {{"accumulators cached", 2, kRam, kDevice, 4, false, 6, 0}, 2, 2, 0},
           {{"accumulators cached, 8 micro-batches", 2, kRam, kDevice, 8, false, 6, 0}, 2, 2, 0},
           {{"weights in RAM", 3, kRam, kRam, 1, false, 0, 0}, 4, 2, 0},
           {{"weights in RAM, accumulators cached", 3, kRam, kRam, 4, false, 6, 0}, 16, 2, 0},
           {{"weights cached", 3, kRam, kRam, 1, false, 2, 0}, 2, 2, 4},
           {{"frozen weights in RAM", 3, kRam, kRam, 1, true, 0, 0}, 4, 0.25, 0}}) {
    SCOPED_TRACE(test_case.name);
    simulator::HostClock clock;
    const simulator::TimedMode timed_mode(0, kProfile.rates, clock);
    const Measurement measurement =
        TrainingLoop(test_case, 256 * 1024, directory.get_path()).measure_iterations(0, {});
    EXPECT_NEAR(measurement.h2d_bytes_per_parameter, h2d_bytes, 0.01);
    EXPECT_NEAR(measurement.d2h_bytes_per_parameter, d2h_bytes, 0.01);
    EXPECT_NEAR(measurement.d2d_bytes_per_parameter, d2d_bytes, 0.01);
    EXPECT_EQ(measurement.blocking_wait_count, 1);
    EXPECT_EQ(measurement.device_allocation_count, 0);
  }
}

// Skipping the tensors must not change a decision of the engine, such as to reload a weight.
TEST(TrainingLoop, CountsAreEqualInTimedModeAndWhenEveryOperationIsExecuted) {
  // Large enough for timed mode to skip a unit's copies.
  constexpr Elements kUnitNumel = simulator::kMaxControlSize / 2 + 2048;
  const tests::TemporaryDirectory directory;
  for (Case test_case : kCases) {
    test_case.device_update_fraction = 0.5;  // A measured split would differ between the modes.
    if (test_case.micro_batch_count > 1) continue;  // Executing their kernels takes too long.
    SCOPED_TRACE(test_case.name);
    const auto measure_counts = [&] {
      const auto [h2d, d2h, d2d, wait_count, allocation_count, iteration_time] =
          TrainingLoop(test_case, kUnitNumel, directory.get_path()).measure_iterations(2048, {});
      EXPECT_EQ(wait_count, 1);
      EXPECT_EQ(allocation_count, 0);
      EXPECT_EQ(d2h > 0.1, test_case.optimizer != Tier::kDevice);
      return std::tuple(h2d, d2h, d2d, wait_count, allocation_count);
    };
    const auto expected = measure_counts();
    simulator::HostClock clock;
    const simulator::TimedMode timed_mode(0, kProfile.rates, clock);
    EXPECT_EQ(measure_counts(), expected);
  }
}

}  // namespace
}  // namespace shardline::benchmarks
