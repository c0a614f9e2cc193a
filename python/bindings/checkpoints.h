#pragma once

#include <filesystem>
#include <tuple>

#include "python/bindings/handle.h"

// Helpers shared by the bindings for saving, exporting and importing.
namespace shardline::python {

using Path = std::filesystem::path;
using Shape = std::vector<std::int64_t>;
// The name, dtype, shape, bytes and `shared` of a checkpoint::Attachment.
using AttachmentTuple = std::tuple<std::string, std::string, Shape, Array, bool>;

// `on_progress(completed_bytes, total_bytes)` is borrowed, and is called with the GIL held.
checkpoint::ProgressCallback to_progress_callback(nb::handle on_progress);
checkpoint::SaveOptions to_save_options(const std::vector<AttachmentTuple>& attachments,
                                        const std::optional<checkpoint::ExportLayout>& layout,
                                        nb::handle on_progress);
// Like EngineHandle::run(), but an exception that a Python callback raised, such as
// KeyboardInterrupt, propagates unchanged.
void run_with_callbacks(EngineHandle& self, const std::function<void(Engine&)>& call);

void bind_exports(nb::module_& module, nb::class_<EngineHandle>& engine);

}  // namespace shardline::python
