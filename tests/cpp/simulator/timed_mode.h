#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <functional>
#include <thread>

#include "base/bytes.h"
#include "tests/cpp/simulator/timeline.h"

namespace shardline::simulator {

// The time since construction. Tests override it to make the timeline deterministic.
class HostClock {
 public:
  virtual ~HostClock() = default;

  virtual Seconds get_time() const { return std::chrono::steady_clock::now() - start_; }
  virtual void sleep_until(Seconds time) { std::this_thread::sleep_for(time - get_time()); }
  // For delays that may be shorter than a thread's wake-up latency.
  virtual void spin_until(Seconds time) {
    while (get_time() < time) std::this_thread::yield();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// In timed mode, copies and fills up to this many bytes are executed. They carry control data.
inline constexpr std::size_t kMaxControlSize = std::size_t{64} * 1024;

// While it exists, operations on one GPU take the time that a Timeline gives them: an event is
// complete when `clock` reaches its time, and a host wait sleeps until then. No thread runs them.
//
// Note [Zero tensors]: weights, gradients and optimizer state must be all zeros, as new device
// memory is in this mode. Copies and kernels leave such tensors unchanged, so they are skipped.
// Only control data is computed and copied (scalars, checksums, the norm), at the time of the
// enqueue. The engine therefore takes the same decisions as when every operation is executed.
//
// The GPU must be idle at construction. Its buffers, streams and events must not be used across
// construction or destruction. An operation without a Cost, such as a collective, is a violation.
class TimedMode {
 public:
  TimedMode(int device_index, const Rates& rates, HostClock& clock);
  TimedMode(const TimedMode&) = delete;
  TimedMode& operator=(const TimedMode&) = delete;
  ~TimedMode();

 private:
  int device_index_;
};

// Simulates the model's forward or backward. It accesses no memory, and takes time only in timed
// mode.
cudaError_t enqueue_compute(cudaStream_t stream, double flop_count);

// Runs `kernel`, which reads and writes `traffic` bytes of DRAM, on the calling thread. Then waits
// until DRAM could have served both it and the GPU's concurrent copies. The GPU must be in timed
// mode.
void run_host_kernel(int device_index, Bytes traffic, const std::function<void()>& kernel);

}  // namespace shardline::simulator
