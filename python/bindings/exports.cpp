#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "engine/checkpoint/export/file_names.h"
#include "python/bindings/checkpoints.h"

namespace shardline::python {
namespace {

using namespace nb::literals;
using checkpoint::ExportLayout;
using FileTable = std::map<std::string, std::string>;

void export_model(EngineHandle& self, const Path& directory, std::optional<DType> dtype,
                  const std::vector<AttachmentTuple>& attachments,
                  const std::optional<ExportLayout>& layout, nb::handle on_progress) {
  const checkpoint::SaveOptions options = to_save_options(attachments, layout, on_progress);
  run_with_callbacks(self, [&](Engine& engine) { engine.export_model(directory, dtype, options); });
}

}  // namespace

void bind_exports(nb::module_& module, nb::class_<EngineHandle>& engine) {
  nb::class_<ExportLayout::Item>(module, "ExportItem")
      .def(nb::init<std::string, std::string, Elements, Shape, std::string, bool>(), "key"_a,
           "source"_a, "offset"_a, "shape"_a, "file"_a = "", "is_computed"_a = false);
  nb::class_<ExportLayout>(module, "ExportLayout")
      .def(nb::init<bool, std::vector<ExportLayout::Item>, FileTable, FileTable>(), "adapter"_a,
           "items"_a, "files"_a, "attached_files"_a = FileTable());
  module.def("is_data_file", checkpoint::is_data_file);
  engine.def("export", export_model, "directory"_a, "dtype"_a.none(), "attachments"_a,
             "layout"_a.none(), "on_progress"_a);
  module.def(
      "export_checkpoint",
      [](const Path& checkpoint_directory, const Path& output_directory, std::optional<DType> dtype,
         nb::handle on_progress) {
        checkpoint::export_model(checkpoint_directory, output_directory, dtype,
                                 to_progress_callback(on_progress));
      },
      "checkpoint"_a, "directory"_a, "dtype"_a.none(), "on_progress"_a);
}

}  // namespace shardline::python
