#include "accelerator/cuda/accelerator.h"

#include <algorithm>
#include <cctype>
#include <fstream>

#include "accelerator/cpu/memory.h"
#include "accelerator/cuda/stream.h"
#include "base/error.h"
#include "base/host.h"

namespace shardline::accelerator::cuda {
namespace {

std::optional<int> get_device_numa_node(int device_index) {
  std::string pci_bus_id(32, '\0');
  check_cuda(
      cudaDeviceGetPCIBusId(pci_bus_id.data(), static_cast<int>(pci_bus_id.size()), device_index),
      "get the PCI bus ID");
  std::ranges::transform(pci_bus_id, pci_bus_id.begin(),
                         [](unsigned char c) { return std::tolower(c); });
  int node = -1;
  const bool is_known = static_cast<bool>(
      std::ifstream(fmt::format("/sys/bus/pci/devices/{}/numa_node", pci_bus_id.c_str())) >> node);
  return is_known && node >= 0 ? std::optional(node) : std::nullopt;
}

class CudaAccelerator final : public Accelerator {
 public:
  explicit CudaAccelerator(int device_index)
      : device_index_(device_index),
        numa_node_(get_device_numa_node(device_index)),
        device_(std::make_shared<Device>(device_index)),
        current_stream_(std::make_shared<StreamView>(device_, nullptr)) {
    device_->make_current();
    check_cuda(cudaGetDeviceProperties(&properties_, device_index_), "get the device properties");
  }

  std::string_view get_name() const override { return "cuda"; }
  bool shares_host_memory() const override { return false; }
  bool can_access_pinned_memory() const override {
    return properties_.canUseHostPointerForRegisteredMem != 0;
  }
  std::optional<Bytes> get_total_memory() const override {
    return Bytes(static_cast<std::int64_t>(properties_.totalGlobalMem));
  }

  int get_device_index() const override { return device_index_; }
  void make_current() const override { device_->make_current(); }

  std::optional<int> get_numa_node() const override { return numa_node_; }

  std::string get_uuid() const override {
    return {properties_.uuid.bytes, sizeof properties_.uuid.bytes};
  }

  Buffer allocate_impl(Bytes size) override {
    if (size == Bytes()) return {};
    device_->make_current();
    void* data = nullptr;
    cudaError_t status = cudaMalloc(&data, size.value());
    if (status == cudaErrorMemoryAllocation && out_of_memory_callback_) {
      cudaGetLastError();  // Clears the error, which the caller's CUDA calls would report.
      out_of_memory_callback_();
      device_->make_current();
      status = cudaMalloc(&data, size.value());
    }
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      throw OutOfMemoryError(
          "GPU {} is out of memory: cannot allocate {}. Raise zero.stage, offload more, or use "
          "more ranks.",
          device_index_, to_string(size));
    }
    check_cuda(status, "allocate memory");
    // The last reference to a tensor may be released while kernels still read it.
    const auto free_memory = [device = device_](std::byte* memory) {
      if (device->try_make_current() && cudaDeviceSynchronize() == cudaSuccess) cudaFree(memory);
    };
    return {static_cast<std::byte*>(data), size, free_memory};
  }

  // Does not use cudaHostAlloc, whose memory is neither on huge pages nor safe for direct I/O.
  Buffer allocate_pinned_impl(Bytes size, Bytes alignment) override {
    auto mapping = std::make_shared<Buffer>(cpu::map_pinned_memory(size, alignment));
    if (size == Bytes()) return {};
    device_->make_current();
    const NumaScope numa_scope(numa_node_);  // cudaHostRegister faults in the pages.
    std::byte* data = mapping->get_bytes().data();
    check_cuda(
        cudaHostRegister(data, size.value(), cudaHostRegisterPortable | cudaHostRegisterMapped),
        fmt::format("pin {} of RAM (a container may need --ulimit memlock=-1)", to_string(size)));
    const auto unpin_memory = [device = device_, mapping](std::byte* memory) mutable {
      if (device->try_make_current()) cudaHostUnregister(memory);
      mapping.reset();
    };
    return {data, size, unpin_memory};
  }

  std::unique_ptr<Stream> create_stream(std::string_view /*name*/) override {
    return cuda::create_stream(device_);
  }
  Stream& get_current_stream() override { return *current_stream_; }
  std::unique_ptr<Graph> create_graph() override { return cuda::create_graph(device_); }

  void initialize_worker_thread() override {
    device_->make_current();
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    check_cuda(cudaThreadExchangeStreamCaptureMode(&mode), "set a thread's capture mode");
  }

  void set_current_stream(std::uintptr_t handle) override {
    auto* stream = reinterpret_cast<cudaStream_t>(handle);  // NOLINT(performance-no-int-to-ptr)
    if (stream == current_stream_->get_handle()) return;
    const Event previous_stream_event = current_stream_->record_event();
    *current_stream_ = StreamView(device_, stream);
    current_stream_->wait_event(previous_stream_event);
  }

  std::shared_ptr<const void> retain_external_memory(std::shared_ptr<const void> memory) override {
    const void* address = memory.get();
    auto release_memory = [memory = std::move(memory), allocation_stream = *current_stream_,
                           current_stream = current_stream_](const void*) mutable noexcept {
      try {
        if (allocation_stream.get_handle() != current_stream->get_handle()) {
          allocation_stream.wait_event(current_stream->record_event());
        }
      } catch (const Error&) {  // The GPU has failed. The next CUDA call reports the error.
      }
      memory.reset();
    };
    return {address, std::move(release_memory)};
  }

  void set_out_of_memory_callback(std::function<void()> callback) override {
    out_of_memory_callback_ = std::move(callback);
  }
  void set_sticky_error(std::exception_ptr error) override {
    device_->set_sticky_error(std::move(error));
  }

  void manual_seed(std::uint64_t seed) override { seed_ = seed; }
  std::uint64_t get_initial_seed() const override { return seed_; }

 private:
  int device_index_;
  cudaDeviceProp properties_{};
  std::optional<int> numa_node_;
  std::shared_ptr<Device> device_;
  std::shared_ptr<StreamView> current_stream_;
  std::function<void()> out_of_memory_callback_;
  std::uint64_t seed_ = 0;
};

}  // namespace

int get_device_count() {
  int device_count = 0;
  return cudaGetDeviceCount(&device_count) == cudaSuccess ? device_count : 0;
}

std::shared_ptr<Accelerator> create_accelerator(int device_index) {
  int device_count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&device_count); status != cudaSuccess) {
    throw ConfigError(
        "No GPU is available: {}. This build requires a driver for CUDA {}. To train without a "
        "GPU, set device to cpu.",
        cudaGetErrorString(status), CUDART_VERSION / 1000);
  }
  if (device_index < 0 || device_index >= device_count) {
    throw ConfigError("Invalid GPU index {}: the number of GPUs visible to this process is {}.",
                      device_index, device_count);
  }
  return std::make_shared<CudaAccelerator>(device_index);
}

}  // namespace shardline::accelerator::cuda
