#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "engine/config/config.h"
#include "tests/cpp/simulator/timeline.h"

// What `make bench-simulated` runs. docs/simulator.md describes it.
namespace shardline::benchmarks {

// A machine. The rates are assumptions about what its hardware sustains, not measurements.
struct Profile {
  std::string_view name;
  simulator::Rates rates;
};

inline constexpr auto kProfiles = std::to_array<Profile>({
    {"datacenter-pcie5", {50e9, 3000e9, 500e12, 100e9}},
    {"consumer-pcie4", {25e9, 900e9, 150e12, 60e9}},
});

// The model is this many units of equal size, each one bf16 parameter.
inline constexpr int kUnitCount = 8;

struct Case {
  std::string_view name;
  int stage;
  Tier optimizer = Tier::kDevice;
  Tier parameters = Tier::kDevice;
  int micro_batch_count = 1;
  bool frozen = false;                // Only the last unit is trainable.
  int cache_bytes_per_parameter = 0;  // For `offload.device_memory`.
  std::optional<double> device_update_fraction;

  constexpr bool is_trainable(int unit) const { return !frozen || unit == kUnitCount - 1; }
};

inline constexpr auto kCases = [] {
  return std::to_array<Case>({
      {"Stage 2, no offload", 2},
      {"Stage 3, no offload", 3},
      {"Optimizer in RAM", 2, Tier::kRam},
      {"Optimizer in RAM, 4 micro-batches", 2, Tier::kRam, Tier::kDevice, 4},
      {"Optimizer in RAM, 8 micro-batches", 2, Tier::kRam, Tier::kDevice, 8},
      {"Optimizer in RAM, half cached", 2, Tier::kRam, Tier::kDevice, 1, false, 6},
      {"The same cache, 4 micro-batches", 2, Tier::kRam, Tier::kDevice, 4, false, 6},
      {"Weights in RAM too", 3, Tier::kRam, Tier::kRam},
      {"Weights in RAM too, 4 micro-batches", 3, Tier::kRam, Tier::kRam, 4},
      {"Frozen weights in RAM", 3, Tier::kRam, Tier::kRam, 1, true},
      {"Optimizer on NVMe", 2, Tier::kNvme},
  });
}();

// The number of tokens in one micro-batch.
inline constexpr std::array kTokenCounts = {2048, 8192, 16384};

// For one parameter and one token. Backward computes the gradient of the input, and that of the
// weight if it is trainable.
inline constexpr double kForwardFlopCount = 2;
constexpr double get_backward_flop_count(bool trainable) {
  return trainable ? 4 : 2;
}

}  // namespace shardline::benchmarks
