#include "engine/optim/update_balancer.h"

#include <algorithm>
#include <cmath>

#include "accelerator/cpu/stream.h"

namespace shardline::optim {

UpdateBalancer::UpdateBalancer(accelerator::Accelerator& accelerator, double initial_fraction,
                               bool is_fixed)
    : fraction_(initial_fraction) {
  if (is_fixed) return;
  cpu_meter_.emplace(accelerator, "cpu-rate");
  device_meter_.emplace(accelerator, "device-rate");
}

double UpdateBalancer::select_fraction() {
  if (!cpu_meter_ || !device_meter_) return fraction_;
  const std::optional<double> cpu_rate = cpu_meter_->take_rate();
  const std::optional<double> device_rate = device_meter_->take_rate();
  if (cpu_rate && device_rate)
    fraction_ = compute_balanced_fraction(fraction_, *cpu_rate, *device_rate);
  return fraction_;
}

void UpdateBalancer::measure_update(Clock::time_point start_time, const Work& cpu_work,
                                    const Work& device_work) {
  if (!cpu_meter_ || !device_meter_ || cpu_work.numel == 0 || device_work.numel == 0) return;
  cpu_meter_->start_measurement(start_time, cpu_work);
  device_meter_->start_measurement(start_time, device_work);
}

UpdateBalancer::RateMeter::RateMeter(accelerator::Accelerator& accelerator, std::string_view name)
    : stream_(accelerator::cpu::create_thread_stream(name)) {
  stream_->launch_host_function([&accelerator] { accelerator.initialize_worker_thread(); });
}

void UpdateBalancer::RateMeter::start_measurement(Clock::time_point start_time, const Work& work) {
  rate_ = std::make_shared<double>();
  stream_->launch_host_function([rate = rate_, start_time, work] {
    work.done_event.synchronize_noexcept();  // The tile store reports its errors.
    *rate = static_cast<double>(work.numel) /
            std::chrono::duration<double>(Clock::now() - start_time).count();
  });
  rate_event_ = stream_->record_event();
}

std::optional<double> UpdateBalancer::RateMeter::take_rate() {
  if (!rate_ || !rate_event_.is_done()) return std::nullopt;
  return *std::exchange(rate_, nullptr);
}

double compute_balanced_fraction(double fraction, double cpu_rate, double device_rate) {
  // With enough buckets each processor keeps some work, so that its rate can be measured.
  constexpr double kMinFraction = 0.1;
  // A bucket that returns to the CPU downloads its weights again, so noise must not move any.
  constexpr double kMinChange = 0.05;
  const double balanced_fraction =
      std::clamp(device_rate / (cpu_rate + device_rate), kMinFraction, 1 - kMinFraction);
  return std::abs(balanced_fraction - fraction) < kMinChange ? fraction : balanced_fraction;
}

}  // namespace shardline::optim
