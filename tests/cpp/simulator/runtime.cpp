// The functions of the CUDA runtime that Shardline calls.
#include <unistd.h>

#include <cstring>

#include <fmt/core.h>

#include "tests/cpp/simulator/device.h"

namespace sim = shardline::simulator;

// NOLINTBEGIN(readability-identifier-naming): these are the runtime's names.
struct CUstream_st : sim::Stream {
  using Stream::Stream;
};
struct CUevent_st {
  sim::Device& device;
  std::optional<sim::RecordedEvent> recorded;
};
struct CUgraph_st {
  std::vector<sim::Work> work;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

thread_local int current_device_index = 0;
thread_local bool is_capturing = false;

sim::Device& get_current_device() {
  return sim::Device::get_instance(current_device_index);
}

// Reports a violation and returns true if this thread is capturing, when CUDA forbids `call`.
bool check_capture_violation(const char* call) {
  if (is_capturing) sim::report_violation(fmt::format("{} is called during a capture", call));
  return is_capturing;
}

template <class Call>
cudaError_t run_on_stream(cudaStream_t handle, const Call& call) {
  sim::Stream& stream = handle != nullptr ? *handle : get_current_device().get_default_stream();
  if (&stream.get_device() != &get_current_device()) {
    sim::report_violation("a stream is used while another GPU is current");
    return cudaErrorInvalidResourceHandle;
  }
  const std::lock_guard lock(stream.get_device().mutex);
  return call(stream);
}

cudaError_t run_on_uncaptured_stream(cudaStream_t handle,
                                     const std::function<void(sim::Stream&)>& call) {
  return run_on_stream(handle, [&](sim::Stream& stream) {
    if (stream.captured_work) {
      sim::report_violation("an event or a graph launch uses a stream that is being captured");
      return cudaErrorStreamCaptureIsolation;
    }
    call(stream);
    return cudaSuccess;
  });
}

// A copy or a fill of `size` bytes, which timed mode executes only if it may be control data.
sim::Work make_transfer(const char* name, std::size_t size, sim::Cost cost,
                        const std::function<void()>& run) {
  return {name, run, cost, size <= sim::kMaxControlSize ? run : nullptr};
}

sim::Cost get_copy_cost(bool from_device, bool to_device, std::size_t size) {
  const auto bytes = static_cast<double>(size);
  if (from_device && to_device) return {sim::Resource::kDeviceMemory, 2 * bytes};
  return {to_device ? sim::Resource::kHostToDevice : sim::Resource::kDeviceToHost, bytes};
}

// Faults in each page, as the driver does. Unwritten pages would all map to the zero page, which
// stays in the CPU's cache.
void populate_pages(void* address, std::size_t size) {
  auto* bytes = static_cast<volatile unsigned char*>(address);
  const auto page_size = static_cast<std::size_t>(getpagesize());
  for (std::size_t offset = 0; offset < size; offset += page_size) bytes[offset] = bytes[offset];
}

}  // namespace

cudaError_t sim::enqueue_work(cudaStream_t handle, sim::Work work) {
  return run_on_stream(handle, [&](sim::Stream& stream) {
    stream.enqueue(std::move(work));
    return cudaSuccess;
  });
}

extern "C" {

const char* cudaGetErrorString(cudaError_t /*error*/) {
  return "a simulated error";
}
const char* cudaGetErrorName(cudaError_t /*error*/) {
  return "cudaError";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = sim::kDeviceCount;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device_index;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= sim::kDeviceCount) return cudaErrorInvalidDevice;
  current_device_index = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  properties->totalGlobalMem = std::size_t{1} << 30;
  properties->canUseHostPointerForRegisteredMem = 1;
  properties->uuid.bytes[0] = static_cast<char>(device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* address, int length, int device) {
  *fmt::format_to_n(address, length - 1, "FFFF:FF:{:02X}.0", device).out = '\0';
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t size) {
  if (check_capture_violation("cudaMalloc")) return cudaErrorStreamCaptureUnsupported;
  *address = get_current_device().memory.allocate(size, get_current_device().is_timed());
  if (*address == nullptr) return cudaErrorMemoryAllocation;
  const std::lock_guard lock(get_current_device().mutex);
  ++get_current_device().counters.device_allocation_count;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  return cudaSuccess;
}

// Adds no ordering, so that code that relies on it before freeing in-use memory is reported.
cudaError_t cudaDeviceSynchronize() {
  if (check_capture_violation("cudaDeviceSynchronize")) return cudaErrorStreamCaptureUnsupported;
  get_current_device().count_blocking_wait();
  get_current_device().sleep_until_idle();
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  if (check_capture_violation("cudaFree")) return cudaErrorStreamCaptureUnsupported;
  get_current_device().memory.release_range(address, get_current_device().get_host_vector_clock());
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t size, unsigned /*flags*/) {
  if (check_capture_violation("cudaHostRegister")) return cudaErrorStreamCaptureUnsupported;
  get_current_device().memory.pin(address, size);
  if (get_current_device().is_timed()) populate_pages(address, size);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  return cudaFree(address);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  if (flags != cudaStreamNonBlocking) {
    sim::report_violation("a stream is created without cudaStreamNonBlocking");
  }
  *stream = new CUstream_st(get_current_device());
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st{get_current_device()};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  if (&event->device != &get_current_device()) {
    sim::report_violation("an event is recorded on another GPU");
  }
  return run_on_uncaptured_stream(handle,
                                  [&](sim::Stream& stream) { event->recorded = stream.record(); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned /*flags*/) {
  if (!event->recorded) sim::report_violation("a stream waits for an event that was not recorded");
  return run_on_uncaptured_stream(handle, [&](sim::Stream& stream) {
    stream.wait(event->recorded.value_or(sim::RecordedEvent()));
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (check_capture_violation("cudaEventQuery")) return cudaErrorStreamCaptureUnsupported;
  return event->device.query(event->recorded.value_or(sim::RecordedEvent())) ? cudaSuccess
                                                                             : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (check_capture_violation("cudaEventSynchronize")) return cudaErrorStreamCaptureUnsupported;
  event->device.count_blocking_wait();
  event->device.synchronize(event->recorded.value_or(sim::RecordedEvent()));
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t size,
                            cudaMemcpyKind /*kind*/, cudaStream_t handle) {
  const bool to_device = sim::MemoryTracker::is_device_address(destination);
  const bool from_device = sim::MemoryTracker::is_device_address(source);
  if ((!to_device && !get_current_device().memory.contains(destination, size)) ||
      (!from_device && !get_current_device().memory.contains(source, size))) {
    sim::report_violation("an asynchronous copy uses host memory that is not pinned");
    return cudaSuccess;
  }
  sim::Work work = make_transfer("a copy", size, get_copy_cost(from_device, to_device, size), [=] {
    std::memcpy(sim::access_memory(destination, size, true),
                sim::access_memory(source, size, false), size);
  });
  if (from_device && to_device) work.device_to_device_bytes = static_cast<std::int64_t>(size);
  if (!from_device && !to_device) work.cost.reset();
  return sim::enqueue_work(handle, std::move(work));
}

cudaError_t cudaMemsetAsync(void* destination, int value, size_t size, cudaStream_t handle) {
  if (!sim::MemoryTracker::is_device_address(destination)) {
    sim::report_violation("cudaMemsetAsync is called on host memory");
  }
  const sim::Cost cost = {sim::Resource::kDeviceMemory, static_cast<double>(size)};
  const auto fill_memory = [=] {
    std::memset(sim::access_memory(destination, size, true), value, size);
  };
  return sim::enqueue_work(handle, make_transfer("a fill", size, cost, fill_memory));
}

cudaError_t cudaLaunchKernel(const void* entry, dim3 grid, dim3 /*block*/, void** arguments,
                             size_t /*shared*/, cudaStream_t handle) {
  if (grid.x == 0) return cudaErrorInvalidConfiguration;
  return run_on_stream(handle, [&](sim::Stream& stream) {
    if (!stream.captured_work) ++stream.get_device().counters.kernel_launch_count;
    stream.enqueue((*static_cast<const sim::KernelEntryPoint*>(entry))(arguments[0], grid.x));
    return cudaSuccess;
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  if (handle == nullptr || mode != cudaStreamCaptureModeThreadLocal ||
      check_capture_violation("cudaStreamBeginCapture")) {
    sim::report_violation(
        "cudaStreamBeginCapture requires a non-default stream, "
        "cudaStreamCaptureModeThreadLocal and no active capture");
    return cudaErrorStreamCaptureUnsupported;
  }
  is_capturing = true;
  handle->captured_work.emplace();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  if (!std::exchange(is_capturing, false)) return cudaErrorStreamCaptureWrongThread;
  *graph =
      new CUgraph_st{std::exchange(handle->captured_work, {}).value_or(std::vector<sim::Work>())};
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  return run_on_uncaptured_stream(handle, [&](sim::Stream& stream) {
    ++stream.get_device().counters.graph_launch_count;
    for (const sim::Work& work : executable->work) stream.enqueue(work);
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
