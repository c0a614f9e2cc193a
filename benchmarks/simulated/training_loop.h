#pragma once

#include <filesystem>

#include "benchmarks/simulated/cases.h"
#include "engine/engine.h"

namespace shardline::benchmarks {

// One iteration in steady state. Counts are the simulator's, averaged over the iterations.
struct Measurement {
  double h2d_bytes_per_parameter = 0;
  double d2h_bytes_per_parameter = 0;
  double d2d_bytes_per_parameter = 0;
  // These two round up, so an event that occurs in any iteration is never reported as 0.
  std::int64_t blocking_wait_count = 0;
  std::int64_t device_allocation_count = 0;
  simulator::Seconds iteration_time{};  // Median wall-clock time between two gradient norms.
};

// A measurement times `max_count` iterations. It ends earlier once it has timed `min_count` of them
// and they have taken `duration` in all.
struct IntervalLimits {
  int min_count = 1;
  int max_count = 1;
  simulator::Seconds duration{};
};

// Trains a model of zeros with the real engine, as one rank on simulated GPU 0, with clipping.
// It works in timed mode and outside it. One thread must make all the calls.
class TrainingLoop {
 public:
  // Also runs the warm-up iterations, which allocate the engine's buffers and create its state.
  TrainingLoop(const Case& test_case, Elements unit_numel,
               const std::filesystem::path& swap_directory);

  // Runs one untimed iteration, then the timed ones. A micro-batch has `token_count` tokens.
  Measurement measure_iterations(int token_count, const IntervalLimits& limits);

 private:
  void run_iteration(int token_count);
  void enqueue_compute(double flops_per_parameter);

  Case case_;
  Elements unit_numel_;
  Engine engine_;
  std::shared_ptr<accelerator::Buffer> zeros_;  // The initial weights and every gradient.
};

}  // namespace shardline::benchmarks
