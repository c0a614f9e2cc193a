#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <thread>

#include "accelerator/cuda/accelerator.h"
#include "python/bindings/interrupts.h"
#include "python/bindings/tensors.h"

namespace shardline::python {

// The GPU that the engine shares with torch.
struct GpuContext {
  int index;
  nb::object get_current_stream;  // Returns the calling thread's current CUDA stream handle.
  nb::object release_cached_memory;
};

// Owns an engine until close(), and serializes the calls of Python threads to it.
class EngineHandle {
 public:
  EngineHandle(Model model, const config::ParsedConfig& config,
               std::shared_ptr<comm::ProcessGroup> group, std::optional<GpuContext> gpu);
  EngineHandle(const EngineHandle&) = delete;
  EngineHandle& operator=(const EngineHandle&) = delete;
  ~EngineHandle();

  // Invokes `call(engine)` without the GIL, because any engine call may block. Throws UsageError
  // after close(). For `is_cleanup` see InterruptWatchdog::begin_call().
  template <class Call>
  auto run(const Call& call, bool is_cleanup = false) {
    const std::uintptr_t stream = get_current_stream();
    try {
      const CallGuard guard(*this, is_cleanup);
      if (!engine_) throw UsageError("This engine is closed.");
      if (cuda_accelerator_) cuda_accelerator_->set_current_stream(stream);
      return call(*engine_);
    } catch (const CommError&) {
      // If Ctrl-C caused the error, raise KeyboardInterrupt now, not inside its except block.
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      throw;
    }
  }

  // Both throw UsageError unless `array` is on the engine's device.
  TensorView to_device_view(const Array& array) const;
  ByteSpan to_device_bytes(const Array& array) const;
  // Must be called inside run(). Returns an owner that prevents premature reuse of `array`'s
  // memory.
  std::shared_ptr<const void> borrow_array(std::shared_ptr<const Array> array) const;
  std::optional<int> get_gpu_index() const {
    return gpu_ ? std::optional(gpu_->index) : std::nullopt;
  }
  // Must be called inside run(). Returns and clears the engine's warnings, which are queued because
  // issuing them requires the GIL.
  std::vector<std::string> take_warnings() { return std::exchange(warnings_, {}); }

  void close();

 private:
  // Releases the GIL and locks the engine for the duration of one call.
  class CallGuard {
   public:
    CallGuard(EngineHandle& handle, bool is_cleanup);
    CallGuard(const CallGuard&) = delete;
    CallGuard& operator=(const CallGuard&) = delete;
    ~CallGuard();

   private:
    EngineHandle& handle_;
    nb::gil_scoped_release gil_release_;
    std::unique_lock<std::mutex> lock_;
  };

  std::uintptr_t get_current_stream() const;

  const pid_t owner_pid_;
  std::optional<GpuContext> gpu_;
  std::shared_ptr<accelerator::cuda::Accelerator> cuda_accelerator_;
  std::mutex mutex_;
  std::atomic<std::thread::id> owner_thread_;
  std::unique_ptr<InterruptWatchdog> watchdog_;  // Null if the world size is 1.
  std::vector<std::string> warnings_;            // Guarded by mutex_.
  std::optional<Engine> engine_;
};

void bind_checkpoints(nb::module_& module, nb::class_<EngineHandle>& engine);
void register_comm_hook(EngineHandle& self, nb::handle start_callback, bool overlaps_backward);

}  // namespace shardline::python
