#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

namespace shardline::python {

// Aborts an engine call that is still running 2 s after Ctrl-C. Python handles a signal only after
// the call returns, which an unresponsive rank could delay until the timeout.
class InterruptWatchdog {
 public:
  // Requires the GIL. Does nothing if the application has installed a SIGINT handler.
  static void install_signal_handler();

  // `abort` is called on another thread.
  explicit InterruptWatchdog(std::function<void()> abort);

  // If `is_cleanup`, a Ctrl-C up to 30 s before the call also aborts it. Other calls ignore an
  // earlier Ctrl-C, so that the application can catch KeyboardInterrupt and save a checkpoint.
  void begin_call(bool is_cleanup);
  void end_call() { call_start_time_ = Clock::time_point::max(); }

 private:
  using Clock = std::chrono::steady_clock;

  std::atomic<Clock::time_point> call_start_time_ = Clock::time_point::max();
  std::atomic<bool> is_cleanup_call_ = false;
  std::jthread thread_;
};

}  // namespace shardline::python
