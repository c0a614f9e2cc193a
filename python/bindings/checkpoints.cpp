#include "python/bindings/checkpoints.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/paths.h"
#include "engine/checkpoint/format/safetensors.h"
#include "engine/checkpoint/io/files.h"
#include "engine/runtime/binding_services.h"

namespace shardline::python {

using checkpoint::ExportLayout;

checkpoint::ProgressCallback to_progress_callback(nb::handle on_progress) {
  return [on_progress](Bytes completed_bytes, Bytes total_bytes) {
    const nb::gil_scoped_acquire gil;
    on_progress(completed_bytes.value(), total_bytes.value());
  };
}

checkpoint::SaveOptions to_save_options(const std::vector<AttachmentTuple>& attachments,
                                        const std::optional<ExportLayout>& layout,
                                        nb::handle on_progress) {
  checkpoint::SaveOptions options = {.layout = layout,
                                     .progress = to_progress_callback(on_progress)};
  for (const auto& [name, dtype, shape, array, is_shared] : attachments) {
    options.attachments.push_back({name, dtype, shape, to_byte_span(array), nullptr, is_shared});
  }
  return options;
}

void run_with_callbacks(EngineHandle& self, const std::function<void(Engine&)>& call) {
  try {
    self.run(call);
  } catch (const CheckpointError& error) {
    try {
      std::rethrow_if_nested(error);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the outer error has its message.
    }
    throw;
  }
}

namespace {

using namespace nb::literals;

checkpoint::SaveHandle save_checkpoint(
    EngineHandle& self, const Path& directory, const std::vector<AttachmentTuple>& attachments,
    const std::optional<ExportLayout>& layout, nb::handle on_progress, bool blocking,
    const std::optional<std::set<std::string>>& retained_frozen) {
  checkpoint::SaveOptions options = to_save_options(attachments, layout, on_progress);
  options.blocking = blocking;
  options.exclude_frozen_parameters = retained_frozen.has_value();
  options.retained_parameters = retained_frozen.value_or(std::set<std::string>());
  checkpoint::SaveHandle handle;
  run_with_callbacks(self, [&](Engine& engine) { handle = engine.save(directory, options); });
  return handle;
}

void load_checkpoint(EngineHandle& self, const Path& directory, nb::handle accept_state,
                     nb::handle on_progress, bool weights_only) {
  const auto call_accept_state = [accept_state](checkpoint::LoadReport report) {
    const nb::gil_scoped_acquire gil;
    const nb::dict attachments;
    for (const checkpoint::Attachment& attachment : std::exchange(report.attachments, {})) {
      attachments[attachment.name.c_str()] =
          nb::bytearray(attachment.bytes.data(), attachment.bytes.size());
    }
    accept_state(attachments, std::move(report));
  };
  run_with_callbacks(self, [&](Engine& engine) {
    engine.load(directory, {call_accept_state, to_progress_callback(on_progress), weights_only});
  });
}

// Checks for signals periodically, so that Ctrl-C interrupts the wait. The save continues.
void wait_for_save(const checkpoint::SaveHandle& handle) {
  const auto poll_completion = [&] {
    const nb::gil_scoped_release gil_release;
    return handle.is_done(std::chrono::milliseconds(50));
  };
  while (!poll_completion()) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  handle.wait();
}

void propagate_error(EngineHandle& self, const std::string& label,
                     const std::optional<std::string>& local_error) {
  self.run([&](Engine& engine) { runtime::propagate_error(engine, label, local_error); });
}

void replace_file(const Path& path, nb::handle write) {
  const nb::gil_scoped_release gil_release;
  checkpoint::replace_file(path, [write](const Path& temporary_path) {
    const nb::gil_scoped_acquire gil;
    write(temporary_path);
  });
}

}  // namespace

void bind_checkpoints(nb::module_& module, nb::class_<EngineHandle>& engine) {
  using checkpoint::LoadReport;
  using checkpoint::SaveHandle;
  nb::class_<SaveHandle>(module, "SaveHandle")
      .def("wait", wait_for_save,
           "Returns when the checkpoint is complete, or raises the save's error.")
      .def(
          "done", [](const SaveHandle& self) { return self.is_done(); },
          "Whether wait() would return or raise without blocking.")
      .def("has_unreported_error",
           [](const SaveHandle& self) { return self.get_unreported_error() != nullptr; });
  nb::class_<LoadReport>(module, "LoadReport")
      .def_ro("has_same_world_size", &LoadReport::has_same_world_size)
      .def_ro("omits_frozen", &LoadReport::omits_frozen)
      .def_ro("step_count", &LoadReport::step_count)
      .def_ro("update_count", &LoadReport::update_count)
      .def_ro("backward_count", &LoadReport::backward_count)
      .def_ro("parameters_with_gradient", &LoadReport::parameters_with_gradient);
  bind_exports(module, engine);
  engine
      .def("save", save_checkpoint, "directory"_a, "attachments"_a, "layout"_a.none(),
           "on_progress"_a, "blocking"_a, "retained_frozen"_a.none())
      .def("load", load_checkpoint)
      .def("compute_frozen_checksums",
           [](EngineHandle& self) {
             return self.run(
                 [](Engine& engine) { return runtime::compute_frozen_checksums(engine); });
           })
      .def("get_backward_count",
           [](EngineHandle& self) {
             return self.run([](Engine& engine) { return engine.get_backward_count(); });
           })
      .def("propagate_error", propagate_error, "label"_a, "local_error"_a.none());

  module.def("to_local_path", to_local_path);
  module.def("replace_file", replace_file);
  module.def("find_safetensors_name", checkpoint::find_safetensors_name);
  module.def("inspect_checkpoint", [](const Path& directory, nb::handle on_progress) {
    return checkpoint::inspect_checkpoint(directory, to_progress_callback(on_progress));
  });
}

}  // namespace shardline::python
