#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "accelerator/accelerator.h"

namespace shardline::optim {

// Selects the fraction of the optimizer state in RAM that the GPU updates while the CPU updates the
// rest. It measures how long each processor takes, and moves the fraction towards the one at which
// they finish together.
class UpdateBalancer {
 public:
  using Clock = std::chrono::steady_clock;

  // One processor's part of an update.
  struct Work {
    Elements numel = 0;
    accelerator::Event done_event;
  };

  // Nothing is measured if `is_fixed`.
  UpdateBalancer(accelerator::Accelerator& accelerator, double initial_fraction, bool is_fixed);

  // Returns the fraction for the next update. It uses the last measurement if that is complete, and
  // does not block.
  double select_fraction();
  // Measures an update that started at `start_time`, in the background.
  void measure_update(Clock::time_point start_time, const Work& cpu_work, const Work& device_work);

 private:
  // Measures the elements per second of one processor.
  class RateMeter {
   public:
    RateMeter(accelerator::Accelerator& accelerator, std::string_view name);
    void start_measurement(Clock::time_point start_time, const Work& work);
    // Returns a completed measurement once.
    std::optional<double> take_rate();

   private:
    std::unique_ptr<accelerator::Stream> stream_;
    std::shared_ptr<double> rate_;
    accelerator::Event rate_event_;
  };

  double fraction_;
  std::optional<RateMeter> cpu_meter_;
  std::optional<RateMeter> device_meter_;
};

// Returns the next fraction, given the current one and the rates that were measured with it.
double compute_balanced_fraction(double fraction, double cpu_rate, double device_rate);

}  // namespace shardline::optim
