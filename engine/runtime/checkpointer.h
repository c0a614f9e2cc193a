#pragma once

#include "engine/runtime/parameter_initializer.h"
#include "engine/runtime/step_executor.h"

namespace shardline::runtime {

// Connects the engine to the checkpoint layer: it brings the shards up to date, describes them in a
// checkpoint::EngineView, and restores the counters after a load. See the Engine methods of the
// same names.
class Checkpointer {
 public:
  struct Dependencies {
    ParameterInitializer& initializer;
    WriteTracker& write_tracker;
    BackwardExecutor& backward_executor;
    StepExecutor& step_executor;
    PendingSave& pending_save;
  };

  Checkpointer(RuntimeContext& context, Components& components, const Dependencies& dependencies)
      : context_(context), components_(components), dependencies_(dependencies) {}

  checkpoint::SaveHandle save(const std::filesystem::path& directory,
                              const checkpoint::SaveOptions& options);
  void export_model(const std::filesystem::path& directory, std::optional<DType> dtype,
                    const checkpoint::SaveOptions& options);
  std::vector<std::uint64_t> compute_frozen_checksums();
  // It calls RuntimeContext::run_or_abort() itself, because a full load is also accepted in
  // kLoadFailed.
  checkpoint::LoadReport load(const std::filesystem::path& directory,
                              const checkpoint::LoadOptions& options);

 private:
  // Leaves `has_master` and `gradients` of the result empty. `call` is for error messages.
  checkpoint::EngineView create_view(std::string_view call);
  void overwrite_state(checkpoint::LoadTransaction& load, const checkpoint::EngineView& view,
                       bool weights_only);

  RuntimeContext& context_;
  Components& components_;
  Dependencies dependencies_;
  checkpoint::ChecksumBuffers checksum_buffers_;
};

}  // namespace shardline::runtime
