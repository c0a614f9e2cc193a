#include "tests/cpp/simulator/timed_mode.h"

#include "base/error.h"
#include "tests/cpp/simulator/device.h"

namespace shardline::simulator {

TimedMode::TimedMode(int device_index, const Rates& rates, HostClock& clock)
    : device_index_(device_index) {
  Device& device = Device::get_instance(device_index_);
  const std::lock_guard lock(device.mutex);
  SHARDLINE_CHECK(!device.timing);
  SHARDLINE_CHECK(rates.dram_bytes_per_second >= 2 * rates.link_bytes_per_second);
  device.timing.emplace(TimedModeState{Timeline(rates), &clock});
}

TimedMode::~TimedMode() {
  Device& device = Device::get_instance(device_index_);
  const std::lock_guard lock(device.mutex);
  device.timing.reset();
}

cudaError_t enqueue_compute(cudaStream_t stream, double flop_count) {
  return enqueue_work(stream, {.name = "the model's computation",
                               .run = [] {},
                               .cost = Cost{Resource::kCompute, flop_count}});
}

void run_host_kernel(int device_index, Bytes traffic, const std::function<void()>& kernel) {
  Device& device = Device::get_instance(device_index);
  HostClock* clock = device.get_host_clock();
  SHARDLINE_CHECK(clock != nullptr);
  const Seconds start_time = clock->get_time();
  kernel();

  const auto get_end_time = [&] {
    const std::lock_guard lock(device.mutex);
    if (!device.timing) return start_time;
    return device.timing->timeline.get_host_kernel_end_time(start_time,
                                                            static_cast<double>(traffic.value()));
  };
  // Copies that are enqueued during the wait extend it.
  for (Seconds end_time = get_end_time(); clock->get_time() < end_time; end_time = get_end_time()) {
    clock->spin_until(end_time);
  }
}

}  // namespace shardline::simulator
