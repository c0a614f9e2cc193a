#include "python/bindings/handle.h"

namespace shardline::python {
namespace {

// The deleter acquires the GIL, because the engine may release the last reference without it.
std::shared_ptr<nb::object> make_shared_object(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* pointer) {
            const nb::gil_scoped_acquire gil;
            delete pointer;
          }};
}

// `start_callback(index, is_last, parameters, buffer)` calls the user's hook, and returns a
// function that waits for the result.
class PythonHook final : public CommHook {
 public:
  PythonHook(const EngineHandle& handle, accelerator::Accelerator& accelerator,
             nb::handle start_callback, bool overlaps_backward)
      : handle_(handle),
        accelerator_(accelerator),
        start_callback_(start_callback),
        overlaps_backward_(overlaps_backward) {}

  void reduce(GradBucket& bucket) override {
    const SharedTensor buffer = bucket.buffer();
    accelerator_.get_current_stream().wait_event(bucket.stream().record_event());
    const auto finish_reduction = [&handle = handle_, wait_for_result = start_hook(bucket, buffer)](
                                      GradBucket& reduced_bucket) {
      const nb::gil_scoped_acquire gil;
      const auto result = std::make_shared<Array>(nb::cast<Array>((*wait_for_result)(), false));
      reduced_bucket.set_buffer({handle.to_device_view(*result), handle.borrow_array(result)});
    };
    overlaps_backward_ ? bucket.then(finish_reduction) : finish_reduction(bucket);
  }

 private:
  std::shared_ptr<nb::object> start_hook(const GradBucket& bucket,
                                         const SharedTensor& buffer) const {
    const nb::gil_scoped_acquire gil;
    nb::list parameters;
    for (const GradBucket::Entry& entry : bucket.get_entries()) parameters.append(entry.parameter);
    const std::array shape = {bucket.get_numel()};
    return make_shared_object(start_callback_(bucket.index(), bucket.is_last(), parameters,
                                              to_torch(buffer, shape, handle_.get_gpu_index())));
  }

  const EngineHandle& handle_;
  accelerator::Accelerator& accelerator_;
  // Borrowed. The Python engine owns it, so that the garbage collector can detect a cycle.
  nb::handle start_callback_;
  bool overlaps_backward_;
};

}  // namespace

void register_comm_hook(EngineHandle& self, nb::handle start_callback, bool overlaps_backward) {
  self.run([&](Engine& engine) {
    engine.register_comm_hook(std::make_shared<PythonHook>(self, engine.get_accelerator(),
                                                           start_callback, overlaps_backward));
  });
}

}  // namespace shardline::python
