// The collective protocol that writes and commits one checkpoint.
#include "engine/checkpoint/save.h"

#include <algorithm>

#include "base/hash.h"
#include "engine/checkpoint/io/save_transaction.h"
#include "engine/checkpoint/parameter_checksum.h"
#include "engine/checkpoint/shard_writer.h"

namespace shardline::checkpoint {
namespace {

// Call start() and then finish(), which may run on any thread.
class SaveCoordinator {
 public:
  SaveCoordinator(const EngineView& engine, const SaveOptions& options, SaveScope scope)
      : communicator_(options.blocking ? engine.mesh.get_world()
                                       : engine.mesh.get_world().get_background_communicator()),
        error_scope_(std::make_shared<comm::CollectiveErrorScope>(communicator_)),
        writer_(std::make_shared<ShardWriter>(engine, options, scope, error_scope_)),
        manifest_(create_manifest(engine, options)) {}

  void start(const Path& directory, std::span<const Attachment> attachments) {
    error_scope_->run([&] { writer_->list_tensors(attachments); });
    error_scope_->propagate_error(
        fmt::format("preparing to save step {}", manifest_.counters.step_count));
    if (communicator_.get_rank() == 0) error_scope_->run([&] { transaction_.emplace(directory); });
    error_scope_->propagate_error("opening the checkpoint directory");
    manifest_.id = communicator_.all_gather("broadcasting the checkpoint ID",
                                            transaction_ ? transaction_->get_id() : 0)[0];
    events_ = writer_->start(directory, manifest_.id, attachments);
  }

  void finish(const ProgressCallback& progress) {
    for (const accelerator::Event& event : events_) {
      event.synchronize();
      error_scope_->run([&] { writer_->report_progress(progress); });
    }
    error_scope_->propagate_error("writing a checkpoint");
    manifest_.files = gather_files(writer_->get_files());
    add_checksums();
    if (transaction_) error_scope_->run([&] { transaction_->commit(manifest_); });
    transaction_.reset();
    error_scope_->propagate_error("finishing a checkpoint");
  }

 private:
  Manifest create_manifest(const EngineView& engine, const SaveOptions& options) const {
    const plan::Plan& plan = engine.plan;
    Manifest manifest = {.world_size = communicator_.get_world_size(),
                         .expert_parallel_size = plan.expert_parallel_size,
                         .counters = engine.counters,
                         .layout = options.layout.value_or(ExportLayout())};
    if (writer_->saves_gradients()) manifest.backward_count = engine.gradients.backward_count;
    for (int p = 0; p < std::ssize(plan.parameter_layouts); ++p) {
      const SavedParameter& saved = manifest.parameters.emplace_back(describe_parameter(engine, p));
      if (!options.layout) {
        manifest.layout.items.push_back({saved.name, saved.name, 0, saved.shape});
      }
    }
    return manifest;
  }

  SavedParameter describe_parameter(const EngineView& engine, int index) const {
    const Parameter& parameter = engine.plan.model.parameters[index];
    const plan::ParameterLayout& layout = engine.plan.parameter_layouts[index];
    // With Spread::kLocal, the saved parameter has one partition for each expert-parallel rank.
    const auto gather_partitions = [&](std::int64_t value) {
      if (parameter.spread != Spread::kLocal) return std::vector{value};
      return engine.mesh[comm::ProcessGroupKind::kExpertParallel].all_gather(
          "gathering the experts' update counts and gradient flags", value);
    };
    SavedParameter saved = {
        parameter.name, layout.full_shape, parameter.dtype,
        gather_partitions(writer_->saves_moments(index) ? engine.parameter_step_counts[index] : 0)};
    if (writer_->saves_checksum(index)) saved.checksum = 0;
    if (writer_->saves_gradients() && parameter.group) {
      saved.has_gradient = gather_partitions(engine.gradients.has_gradient[index]);
      saved.gradient_kind = writer_->get_gradient_kind(index);
      saved.has_local_gradient =
          layout.bucket_group >= 0 && engine.gradients.has_local_sum[layout.bucket_group] != 0;
    }
    return saved;
  }

  std::vector<SavedFile> gather_files(std::vector<SavedFile> local_files) const {
    const std::string label = "gathering a checkpoint's file list";
    local_files.resize(std::ranges::max(communicator_.all_gather(label, local_files.size())),
                       {.rank = -1});
    std::vector<SavedFile> files;
    for (const SavedFile& local_file : local_files) {
      std::ranges::copy_if(communicator_.all_gather(label, local_file), std::back_inserter(files),
                           [](const SavedFile& file) { return file.rank >= 0; });
    }
    std::ranges::stable_sort(files, {}, &SavedFile::rank);
    return files;
  }

  // Verifies first that all ranks exclude the same parameters: different `retained_parameters`
  // would leave a parameter incomplete.
  void add_checksums() {
    std::vector<std::uint64_t> checksums;
    std::string exclusion_flags;
    for (std::size_t p = 0; p < manifest_.parameters.size(); ++p) {
      if (manifest_.parameters[p].checksum) {
        checksums.push_back(writer_->get_partial_checksums()[p]);
      }
      exclusion_flags += manifest_.parameters[p].checksum ? '1' : '0';
    }
    const std::vector hashes = communicator_.all_gather("comparing the excluded parameters",
                                                        compute_hash(exclusion_flags));
    if (std::ranges::count(hashes, hashes[0]) != communicator_.get_world_size()) {
      throw CheckpointError(
          "The ranks exclude different frozen parameters from the checkpoint. Pass the same "
          "exclude_frozen_parameters and retained_parameters on all ranks.");
    }
    if (checksums.empty()) return;
    checksums = all_reduce_checksums(communicator_, std::move(checksums));
    auto next_sum = checksums.begin();
    for (SavedParameter& parameter : manifest_.parameters) {
      if (parameter.checksum) parameter.checksum = *next_sum++;
    }
  }

  const comm::Communicator communicator_;
  const std::shared_ptr<comm::CollectiveErrorScope> error_scope_;
  const std::shared_ptr<ShardWriter> writer_;
  Manifest manifest_;
  std::optional<SaveTransaction> transaction_;  // On rank 0.
  std::vector<accelerator::Event> events_;
};

}  // namespace

SaveHandle save_checkpoint(const EngineView& engine, const Path& directory,
                           const SaveOptions& options, SaveScope scope) {
  auto coordinator = std::make_unique<SaveCoordinator>(engine, options, scope);
  try {
    coordinator->start(directory, options.attachments);
    if (options.blocking) {
      coordinator->finish(options.progress);
      return {};
    }
  } catch (...) {
    // Tile tasks must not write after ~SaveTransaction() has removed the files.
    engine.tile_store.drain();
    throw;
  }
  auto finish_save = [coordinator = std::move(coordinator),
                      abort_group = engine.mesh.create_abort_callback()]() mutable {
    try {
      // Destroying the temporary unlocks the directory before the handle is done.
      std::exchange(coordinator, nullptr)->finish({});
    } catch (const CheckpointError&) {
      throw;
    } catch (const std::exception& error) {
      abort_group(error.what());  // Otherwise the other ranks would block in a collective.
      throw;
    }
  };
  return SaveHandle(std::async(std::launch::async, std::move(finish_save)).share());
}

}  // namespace shardline::checkpoint
