#pragma once

#include <cuda_runtime_api.h>

#include <exception>
#include <memory>
#include <mutex>

#include "accelerator/accelerator.h"

namespace shardline::accelerator::cuda {

// Throws Error unless `status` is cudaSuccess. `action` completes the message "CUDA failed to ...".
void check_cuda(cudaError_t status, std::string_view action);

// The state that an accelerator shares with its streams, events and buffers, which may outlive it.
class Device {
 public:
  explicit Device(int index) : index_(index) {}

  // The current device is thread-local, and several engine threads call CUDA.
  void make_current() const { check_cuda(cudaSetDevice(index_), "select the GPU"); }
  // A non-throwing variant for destructors, which may run after CUDA has failed or is unloading.
  bool try_make_current() const noexcept { return cudaSetDevice(index_) == cudaSuccess; }

  void set_sticky_error(std::exception_ptr error);
  void throw_if_failed() const;

 private:
  int index_;
  mutable std::mutex mutex_;
  std::exception_ptr sticky_error_;
};

// Enqueues work on a cudaStream_t that it does not own.
class StreamView : public Stream {
 public:
  StreamView(std::shared_ptr<const Device> device, cudaStream_t handle)
      : device_(std::move(device)), handle_(handle) {}

  void launch_host_function(std::function<void()> function) override;
  void copy(ConstByteSpan source, ByteSpan destination) override;
  void fill_zero(ByteSpan bytes) override;
  Event record_event() override;
  void wait_event(const Event& event) override;

  // Also makes the stream's device the calling thread's current device.
  cudaStream_t get_handle() const;

 private:
  std::shared_ptr<const Device> device_;
  cudaStream_t handle_;
};

std::unique_ptr<StreamView> create_stream(const std::shared_ptr<const Device>& device);
std::unique_ptr<Graph> create_graph(const std::shared_ptr<const Device>& device);

// Returns the handle of `stream`, which must be a StreamView, for kernel launches and NCCL calls.
cudaStream_t get_cuda_stream(Stream& stream);

}  // namespace shardline::accelerator::cuda
