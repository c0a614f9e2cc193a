#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "engine/checkpoint/import/builder.h"
#include "engine/checkpoint/import/detection.h"
#include "python/bindings/checkpoints.h"

namespace shardline::python {
namespace {

using namespace nb::literals;
using checkpoint::ImportedParameter;

// The fields of config::LossScale::State.
using LossScaleFields = std::tuple<double, std::int64_t, std::int64_t>;

// `read_chunk` returns the DLPack capsule of the next chunk, or None at the end.
void build_checkpoint(const Path& directory, const std::vector<ImportedParameter>& parameters,
                      std::int64_t step_count, std::int64_t update_count,
                      const std::optional<LossScaleFields>& loss_scale, bool omits_frozen,
                      const std::vector<AttachmentTuple>& attachments,
                      const checkpoint::ExportLayout& layout, nb::handle read_chunk) {
  checkpoint::ImportedState state = {
      .counters = {.step_count = step_count, .update_count = update_count},
      .parameters = parameters,
      .omits_frozen = omits_frozen,
      .layout = layout};
  if (loss_scale) {
    const auto [scale, steps_since_overflow, overflow_count] = *loss_scale;
    state.counters.loss_scale = {scale, steps_since_overflow, overflow_count};
  }
  for (const auto& [name, dtype, shape, array, is_shared] : attachments) {
    state.attachments.push_back({name, dtype, shape, to_byte_span(array), nullptr, is_shared});
  }
  Array chunk;
  checkpoint::build_checkpoint(directory, state, [&]() -> ConstByteSpan {
    const nb::object capsule = read_chunk();
    if (capsule.is_none()) return {};
    chunk = nb::cast<Array>(capsule);
    return to_byte_span(chunk);
  });
}

}  // namespace

void bind_imports(nb::module_& module) {
  nb::class_<ImportedParameter>(module, "ImportedParameter")
      .def(nb::init<std::string, Shape, DType, std::int64_t, DType>());
  module.def("build_checkpoint", build_checkpoint, "directory"_a, "parameters"_a, "step_count"_a,
             "update_count"_a, "loss_scale"_a.none(), "omits_frozen"_a, "attachments"_a, "layout"_a,
             "read_chunk"_a);
  module.def("resolve_checkpoint_directory", checkpoint::resolve_checkpoint_directory);
  module.def("describe_foreign_format", checkpoint::describe_foreign_format);
}

}  // namespace shardline::python
