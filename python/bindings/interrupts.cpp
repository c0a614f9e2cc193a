#include "python/bindings/interrupts.h"

#include <condition_variable>
#include <csignal>
#include <mutex>

#include "python/bindings/bindings.h"

namespace shardline::python {
namespace {

using namespace std::chrono_literals;

// Global, because a signal handler has no context argument.
std::atomic<std::chrono::steady_clock::time_point> last_interrupt_time;
std::atomic<void (*)(int)> previous_handler;

void handle_interrupt(int signal_number) {
  last_interrupt_time = std::chrono::steady_clock::now();
  previous_handler.load()(signal_number);
}

}  // namespace

void InterruptWatchdog::install_signal_handler() {
  const nb::module_ signal = nb::module_::import_("signal");
  if (!signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"))) return;
  struct sigaction action {};
  sigaction(SIGINT, nullptr, &action);
  if ((action.sa_flags & SA_SIGINFO) != 0 || action.sa_handler == handle_interrupt ||
      action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
    return;
  }
  previous_handler = std::exchange(action.sa_handler, handle_interrupt);
  sigaction(SIGINT, &action, nullptr);
}

InterruptWatchdog::InterruptWatchdog(std::function<void()> abort)
    : thread_([this, abort = std::move(abort)](const std::stop_token& stop_token) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        while (!stop_token.stop_requested()) {
          std::condition_variable_any().wait_for(lock, stop_token, 500ms, [] { return false; });
          const Clock::time_point start_time = call_start_time_;
          const Clock::time_point interrupt_time = last_interrupt_time;
          const bool applies_to_call = interrupt_time > start_time - (is_cleanup_call_ ? 30s : 0s);
          if (applies_to_call && Clock::now() - std::max(start_time, interrupt_time) > 2s) {
            return abort();
          }
        }
      }) {}

void InterruptWatchdog::begin_call(bool is_cleanup) {
  is_cleanup_call_ = is_cleanup;
  call_start_time_ = Clock::now();
}

}  // namespace shardline::python
