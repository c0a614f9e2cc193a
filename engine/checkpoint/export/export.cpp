// Exports from a checkpoint, and from an engine.
#include "base/paths.h"
#include "comm/collective_error_scope.h"
#include "engine/checkpoint/export/exporter.h"
#include "engine/checkpoint/export/transaction.h"
#include "engine/checkpoint/import/detection.h"
#include "engine/checkpoint/io/save_transaction.h"
#include "engine/checkpoint/save.h"

namespace shardline::checkpoint {
namespace {

// Also removes `directory`, unless it contains other files or another run is saving to it.
void remove_checkpoint(const Path& directory) {
  std::error_code ignored;
  try {
    if (std::filesystem::exists(directory, ignored)) SaveTransaction(directory).remove_checkpoint();
  } catch (const CheckpointError&) {
    return;  // The next export to that directory tries again.
  }
  std::filesystem::remove(directory, ignored);
}

}  // namespace

void export_model(const Path& checkpoint, const Path& directory, std::optional<DType> dtype,
                  const ProgressCallback& progress) {
  const StandaloneStaging staging;
  const Path output_directory = to_local_path(directory);
  Exporter exporter(resolve_checkpoint_directory(to_local_path(checkpoint)), output_directory,
                    {.dtype = dtype});
  ExportTransaction transaction(output_directory);
  exporter.write(0, 1, staging.read_staging, staging.write_staging, progress);
  transaction.publish();
}

// The ranks save their shards to a temporary checkpoint and export from that, so no rank holds an
// unsharded parameter.
void export_model(const EngineView& engine, const Path& directory, std::optional<DType> dtype,
                  const SaveOptions& options) {
  const comm::Communicator& communicator = engine.mesh.get_world();
  const Path shard_directory = directory / ".shardline-export";
  std::optional<ExportTransaction> transaction;  // On rank 0.
  const auto close_transaction = [&] {
    if (transaction) remove_checkpoint(shard_directory);
    transaction.reset();
  };
  try {
    comm::CollectiveErrorScope error_scope(communicator);
    if (communicator.get_rank() == 0) error_scope.run([&] { transaction.emplace(directory); });
    error_scope.propagate_error("opening the export directory");
    save_checkpoint(engine, shard_directory, options,
                    dtype ? SaveScope::kMasters : SaveScope::kWeights);
    error_scope.run([&] {
      const auto& [memory, buffer_count, io_backend] = engine.staging;
      Exporter(shard_directory, directory, {.dtype = dtype, .is_trusted = true})
          .write(communicator.get_rank(), communicator.get_world_size(),
                 {memory.first(memory.size() / 2), buffer_count / 2, io_backend},
                 {memory.last(memory.size() / 2), buffer_count / 2, io_backend}, options.progress);
    });
    error_scope.propagate_error("writing an export");
    if (transaction) error_scope.run([&] { transaction->publish(); });
    close_transaction();
    error_scope.propagate_error("finishing an export");
  } catch (...) {
    close_transaction();
    throw;
  }
}

}  // namespace shardline::checkpoint
