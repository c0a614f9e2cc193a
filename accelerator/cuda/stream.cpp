#include "accelerator/cuda/stream.h"

#include "base/error.h"

namespace shardline::accelerator::cuda {
namespace {

// Destroys a CUDA handle and ignores errors, which have already been reported or are irrelevant.
template <auto kDestroy>
struct HandleDeleter {
  void operator()(auto* handle) const noexcept {
    if (device->try_make_current()) kDestroy(handle);
  }
  std::shared_ptr<const Device> device;
};

template <class Handle, auto kDestroy>
using UniqueHandle = std::unique_ptr<std::remove_pointer_t<Handle>, HandleDeleter<kDestroy>>;

class CudaEvent final : public Event::State {
 public:
  CudaEvent(const std::shared_ptr<const Device>& device, cudaStream_t stream)
      : device_(*device), event_(nullptr, {device}) {
    // Waiting threads must block rather than spin, because the CPU optimizer needs their cores.
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync),
               "create an event");
    event_.reset(event);
    check_cuda(cudaEventRecord(event, stream), "record an event");
  }

  // Returns true after an error, which synchronize() reports.
  bool is_done() const override {
    return !device_.try_make_current() || cudaEventQuery(get_handle()) != cudaErrorNotReady;
  }

  void synchronize() const override {
    device_.make_current();
    check_cuda(cudaEventSynchronize(get_handle()), "synchronize an event");
    device_.throw_if_failed();
  }

  cudaEvent_t get_handle() const { return event_.get(); }

 private:
  const Device& device_;
  UniqueHandle<cudaEvent_t, cudaEventDestroy> event_;
};

UniqueHandle<cudaStream_t, cudaStreamDestroy> create_stream_handle(
    const std::shared_ptr<const Device>& device) {
  device->make_current();
  cudaStream_t handle = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking), "create a stream");
  return {handle, {device}};
}

class OwnedStream final : public StreamView {
 public:
  explicit OwnedStream(UniqueHandle<cudaStream_t, cudaStreamDestroy> handle)
      : StreamView(handle.get_deleter().device, handle.get()), owned_handle_(std::move(handle)) {}
  ~OwnedStream() override { synchronize_noexcept(); }

 private:
  UniqueHandle<cudaStream_t, cudaStreamDestroy> owned_handle_;
};

class CapturingStream final : public StreamView {
 public:
  using StreamView::StreamView;

  Event record_event() override { throw_event_in_capture_error(); }
  void wait_event(const Event& /*event*/) override { throw_event_in_capture_error(); }
};

class CudaGraph final : public Graph {
 public:
  explicit CudaGraph(const std::shared_ptr<const Device>& device)
      : device_(device), executable_(nullptr, {device}) {}

  void capture(const std::function<void(Stream&)>& enqueue) override {
    // Uses a dedicated stream, because the default stream cannot be captured. The mode is
    // thread-local, because a global capture would forbid allocation in every other thread.
    const auto stream = create_stream_handle(device_);
    check_cuda(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal),
               "begin a capture");
    std::exception_ptr error;
    try {
      CapturingStream capturing_stream(device_, stream.get());
      enqueue(capturing_stream);
    } catch (...) {
      error = std::current_exception();  // The capture must still be ended.
    }
    cudaGraph_t graph_handle = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream.get(), &graph_handle);
    const UniqueHandle<cudaGraph_t, cudaGraphDestroy> graph(graph_handle, {device_});
    if (error) std::rethrow_exception(error);
    check_cuda(status, "end a capture");

    cudaGraphExec_t executable = nullptr;
    check_cuda(cudaGraphInstantiateWithFlags(&executable, graph.get(), 0), "instantiate a graph");
    executable_.reset(executable);
  }

  void replay(Stream& stream) const override {
    if (!executable_) throw_empty_graph_error();
    check_cuda(cudaGraphLaunch(executable_.get(), get_cuda_stream(stream)), "replay a graph");
  }

 private:
  std::shared_ptr<const Device> device_;
  UniqueHandle<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

}  // namespace

void check_cuda(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  throw Error("CUDA failed to {}: {} ({}).", action, cudaGetErrorString(status),
              cudaGetErrorName(status));
}

void Device::set_sticky_error(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  if (!sticky_error_) sticky_error_ = std::move(error);
}

void Device::throw_if_failed() const {
  const std::lock_guard lock(mutex_);
  if (sticky_error_) std::rethrow_exception(sticky_error_);
}

void StreamView::launch_host_function(std::function<void()> /*function*/) {
  throw UsageError(
      "A CUDA stream does not support launch_host_function(). Call it on a CPU stream that waits "
      "for an event of this stream.");
}

void StreamView::copy(ConstByteSpan source, ByteSpan destination) {
  SHARDLINE_CHECK(source.size() == destination.size());
  if (destination.empty()) return;
  check_cuda(cudaMemcpyAsync(destination.data(), source.data(), destination.size(),
                             cudaMemcpyDefault, get_handle()),
             "copy memory");
}

void StreamView::fill_zero(ByteSpan bytes) {
  if (!bytes.empty()) {
    check_cuda(cudaMemsetAsync(bytes.data(), 0, bytes.size(), get_handle()), "zero memory");
  }
}

Event StreamView::record_event() {
  return Event(std::make_shared<CudaEvent>(device_, get_handle()));
}

void StreamView::wait_event(const Event& event) {
  const auto* cuda_event = dynamic_cast<const CudaEvent*>(event.get_state());
  if (cuda_event == nullptr) return event.synchronize();
  check_cuda(cudaStreamWaitEvent(get_handle(), cuda_event->get_handle(), 0),
             "make a stream wait for an event");
}

cudaStream_t StreamView::get_handle() const {
  device_->make_current();
  return handle_;
}

std::unique_ptr<StreamView> create_stream(const std::shared_ptr<const Device>& device) {
  return std::make_unique<OwnedStream>(create_stream_handle(device));
}

std::unique_ptr<Graph> create_graph(const std::shared_ptr<const Device>& device) {
  return std::make_unique<CudaGraph>(device);
}

cudaStream_t get_cuda_stream(Stream& stream) {
  const auto* stream_view = dynamic_cast<const StreamView*>(&stream);
  SHARDLINE_CHECK(stream_view != nullptr);
  return stream_view->get_handle();
}

}  // namespace shardline::accelerator::cuda
