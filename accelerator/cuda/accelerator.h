#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <string>

#include "accelerator/accelerator.h"

// This header does not require the CUDA headers. A build without CUDA reports no devices.
namespace shardline::accelerator::cuda {

// One GPU. Every call makes it the calling thread's current device. Its streams are non-blocking,
// so they are ordered against others only by events.
class Accelerator : public accelerator::Accelerator {
 public:
  virtual int get_device_index() const = 0;
  virtual void make_current() const = 0;

  // Returns an identifier that is equal in two processes if and only if they use the same GPU.
  virtual std::string get_uuid() const = 0;

  // Makes the cudaStream_t `handle` the current stream, and orders it after the previous one. The
  // initial current stream is the default stream. `handle` must outlive the accelerator.
  virtual void set_current_stream(std::uintptr_t handle) = 0;

  // Retains `memory` from a caching allocator, which reuses it in the order of the stream that is
  // current at this call. Before the returned pointer releases `memory`, that stream waits for the
  // stream that is current at the release, like Tensor.record_stream() in PyTorch.
  virtual std::shared_ptr<const void> retain_external_memory(
      std::shared_ptr<const void> memory) = 0;

  // `callback` is called once when a device allocation runs out of memory, before the allocation is
  // retried. It may empty another allocator's cache.
  virtual void set_out_of_memory_callback(std::function<void()> callback) = 0;

  // Marks all results as invalid after work was aborted: from now on, Event::synchronize() throws
  // `error` for every event. Thread-safe.
  virtual void set_sticky_error(std::exception_ptr error) = 0;
};

// Returns 0 if there is no GPU or no driver, or if the build has no CUDA support.
int get_device_count();

// Throws ConfigError, with the reason, if GPU `device_index` is not available.
std::shared_ptr<Accelerator> create_accelerator(int device_index);

}  // namespace shardline::accelerator::cuda
