#include "benchmarks/simulated/training_loop.h"

#include <algorithm>
#include <chrono>

#include "accelerator/cuda/accelerator.h"
#include "accelerator/cuda/stream.h"
#include "comm/gloo/group.h"
#include "tests/cpp/simulator/simulator.h"
#include "tests/cpp/simulator/timed_mode.h"

namespace shardline::benchmarks {
namespace {

constexpr int kWarmupIterationCount = 2;
// More iterations, in which the split of the update between the CPU and the GPU converges.
constexpr int kBalancingIterationCount = 4;
constexpr DType kDType = DType::kBFloat16;

Model make_model(const Case& test_case, Elements unit_numel) {
  Model model = {.units = {}};
  for (int unit = 0; unit < kUnitCount; ++unit) {
    model.units.push_back(fmt::format("block.{}", unit));
    model.parameters.push_back({model.units.back(), {unit_numel}, kDType, unit});
    if (!test_case.is_trainable(unit)) model.parameters.back().group.reset();
  }
  return model;
}

Config make_config(const Case& test_case, Elements unit_numel,
                   const std::filesystem::path& swap_directory) {
  Config config = {
      .zero = {.stage = test_case.stage},
      .max_grad_norm = 1.0,
      .offload = {.optimizer = test_case.optimizer, .parameters = test_case.parameters}};
  if (config.offload.uses_tier(Tier::kNvme)) config.offload.paths = {swap_directory};
  if (test_case.cache_bytes_per_parameter > 0) {
    config.offload.device_memory =
        Bytes(test_case.cache_bytes_per_parameter * unit_numel * kUnitCount);
  }
  config.offload.device_update_fraction = test_case.device_update_fraction;
  return config;
}

}  // namespace

TrainingLoop::TrainingLoop(const Case& test_case, Elements unit_numel,
                           const std::filesystem::path& swap_directory)
    : case_(test_case),
      unit_numel_(unit_numel),
      engine_(make_model(test_case, unit_numel), make_config(test_case, unit_numel, swap_directory),
              {comm::create_single_rank_group(), accelerator::cuda::create_accelerator(0)}),
      zeros_(std::make_shared<accelerator::Buffer>(
          engine_.get_accelerator().allocate(get_size_in_bytes(unit_numel, kDType)))) {
  engine_.get_accelerator().get_current_stream().fill_zero(zeros_->get_bytes());
  const ConstTensorView weights = {zeros_->get_bytes().data(), unit_numel_, kDType};
  for (int unit = 0; unit < kUnitCount; ++unit) engine_.initialize(unit, {&weights, 1});
  const bool is_balanced = test_case.optimizer == Tier::kRam && !test_case.device_update_fraction;
  const int iteration_count = kWarmupIterationCount + (is_balanced ? kBalancingIterationCount : 0);
  for (int iteration = 0; iteration < iteration_count; ++iteration) run_iteration(0);
  engine_.synchronize();
}

Measurement TrainingLoop::measure_iterations(int token_count, const IntervalLimits& limits) {
  SHARDLINE_CHECK(0 < limits.min_count && limits.min_count <= limits.max_count);
  const simulator::Counters before = simulator::get_counters(0);
  run_iteration(token_count);  // No update precedes it, so its time is not representative.
  std::vector<simulator::Seconds> intervals;
  simulator::Seconds elapsed{};
  while (std::ssize(intervals) <
         (elapsed < limits.duration ? limits.max_count : limits.min_count)) {
    const auto start = std::chrono::steady_clock::now();
    run_iteration(token_count);
    elapsed += intervals.emplace_back(std::chrono::steady_clock::now() - start);
  }
  std::ranges::sort(intervals);

  // synchronize() lets the last update enqueue its copies. Its own waits are not the loop's.
  const std::int64_t wait_count = simulator::get_counters(0).blocking_wait_count;
  engine_.synchronize();
  const simulator::Counters after = simulator::get_counters(0);

  const std::int64_t iteration_count = std::ssize(intervals) + 1;
  const auto get_bytes_per_parameter = [&](std::int64_t simulator::Counters::*counter) {
    return static_cast<double>(after.*counter - before.*counter) /
           static_cast<double>(iteration_count * kUnitCount * unit_numel_);
  };
  return {get_bytes_per_parameter(&simulator::Counters::host_to_device_bytes),
          get_bytes_per_parameter(&simulator::Counters::device_to_host_bytes),
          get_bytes_per_parameter(&simulator::Counters::device_to_device_bytes),
          ceil_div(wait_count - before.blocking_wait_count, iteration_count),
          ceil_div(after.device_allocation_count - before.device_allocation_count, iteration_count),
          intervals[intervals.size() / 2]};
}

void TrainingLoop::run_iteration(int token_count) {
  const Gradient gradient = {{zeros_->get_bytes().data(), unit_numel_, kDType}, zeros_};
  for (int micro_batch = 0; micro_batch < case_.micro_batch_count; ++micro_batch) {
    for (int unit = 0; unit < kUnitCount; ++unit) {
      engine_.acquire(unit, Purpose::kForward);
      enqueue_compute(kForwardFlopCount * token_count);
      engine_.release(unit);
    }
    for (int unit = kUnitCount - 1; unit >= 0; --unit) {
      engine_.acquire(unit, Purpose::kBackward);
      enqueue_compute(get_backward_flop_count(case_.is_trainable(unit)) * token_count);
      if (case_.is_trainable(unit)) engine_.add_gradient(unit, gradient);
      engine_.release(unit);
    }
    engine_.end_backward();
  }
  // A skipped step would have no update to time.
  const StepReport report = engine_.step();
  SHARDLINE_CHECK(!report.skipped());
}

void TrainingLoop::enqueue_compute(double flops_per_parameter) {
  cudaStream_t stream =
      accelerator::cuda::get_cuda_stream(engine_.get_accelerator().get_current_stream());
  accelerator::cuda::check_cuda(
      simulator::enqueue_compute(stream, flops_per_parameter * static_cast<double>(unit_numel_)),
      "enqueue the model's computation");
}

}  // namespace shardline::benchmarks
