#include "python/bindings/handle.h"

#include <unistd.h>

#include "accelerator/cpu/accelerator.h"
#include "engine/runtime/binding_services.h"

namespace shardline::python {

EngineHandle::CallGuard::CallGuard(EngineHandle& handle, bool is_cleanup) : handle_(handle) {
  if (handle.owner_thread_ == std::this_thread::get_id()) {
    throw UsageError("A comm hook cannot call its engine, nor read a sharded parameter's values.");
  }
  lock_ = std::unique_lock(handle.mutex_);
  handle.owner_thread_ = std::this_thread::get_id();
  if (handle.watchdog_) handle.watchdog_->begin_call(is_cleanup);
}

EngineHandle::CallGuard::~CallGuard() {
  if (handle_.watchdog_) handle_.watchdog_->end_call();
  handle_.owner_thread_ = std::thread::id();
}

EngineHandle::EngineHandle(Model model, const config::ParsedConfig& config,
                           std::shared_ptr<comm::ProcessGroup> group, std::optional<GpuContext> gpu)
    : owner_pid_(getpid()), gpu_(std::move(gpu)) {
  const std::uintptr_t stream = get_current_stream();
  const bool is_single_rank = group->get_world_size() == 1;
  if (!is_single_rank) InterruptWatchdog::install_signal_handler();
  const nb::gil_scoped_release gil_release;
  Resources resources = {std::move(group), accelerator::cpu::create_accelerator()};
  resources.on_warning = [this](const std::string& message) { warnings_.push_back(message); };
  if (gpu_) {
    resources.accelerator = cuda_accelerator_ = accelerator::cuda::create_accelerator(gpu_->index);
    cuda_accelerator_->set_current_stream(stream);
    cuda_accelerator_->set_out_of_memory_callback(
        [release_cached_memory = nb::handle(gpu_->release_cached_memory)] {
          const nb::gil_scoped_acquire gil;  // Only calls from Python allocate.
          release_cached_memory();
        });
  }
  engine_.emplace(std::move(model), config, std::move(resources));
  if (is_single_rank) return;
  watchdog_ =
      std::make_unique<InterruptWatchdog>([abort = runtime::create_abort_callback(*engine_)] {
        abort("Ctrl-C aborted this rank's collectives.");
      });
}

EngineHandle::~EngineHandle() {
  // The watchdog's thread does not exist in a forked child process, so it cannot be joined.
  if (getpid() != owner_pid_) std::ignore = watchdog_.release();
}

TensorView EngineHandle::to_device_view(const Array& array) const {
  std::ignore = to_device_bytes(array);
  return to_tensor_view(array);
}

ByteSpan EngineHandle::to_device_bytes(const Array& array) const {
  const bool is_on_gpu = array.device_type() == nb::device::cuda::value;
  if (is_on_gpu != gpu_.has_value() || (gpu_ && array.device_id() != gpu_->index)) {
    throw UsageError(
        "A tensor is not on the engine's device. Do not move the model after creating the engine.");
  }
  return to_byte_span(array);
}

std::shared_ptr<const void> EngineHandle::borrow_array(std::shared_ptr<const Array> array) const {
  return cuda_accelerator_ ? cuda_accelerator_->retain_external_memory(std::move(array)) : array;
}

void EngineHandle::close() {
  // In a forked child process, mutex_ may have been locked by another thread of the parent.
  if (getpid() != owner_pid_) return;
  const CallGuard guard(*this, /*is_cleanup=*/true);
  engine_.reset();
  watchdog_.reset();
}

std::uintptr_t EngineHandle::get_current_stream() const {
  return gpu_ ? nb::cast<std::uintptr_t>(gpu_->get_current_stream()) : 0;
}

}  // namespace shardline::python
