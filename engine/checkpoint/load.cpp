#include "engine/checkpoint/load.h"

#include <algorithm>
#include <deque>

#include "base/strings.h"
#include "engine/checkpoint/parameter_checksum.h"

namespace shardline::checkpoint {

using plan::BufferKind;

LoadTransaction::LoadTransaction(EngineView& engine, const Path& directory,
                                 const LoadOptions& options,
                                 const std::vector<bool>& initialized_units)
    : engine_(engine),
      plan_(engine.plan),
      options_(options),
      error_scope_(engine.mesh.get_world()) {
  error_scope_.run([&] {
    open_checkpoint(directory);
    if (options.validate) options.validate(report_);
  });
  error_scope_.propagate_error(options.weights_only ? "opening a checkpoint for its weights"
                                                    : "opening a checkpoint");
  const std::vector ids = engine.mesh.get_world().all_gather("comparing checkpoint IDs",
                                                             checkpoint_index_->get_manifest().id);
  if (std::ranges::count(ids, ids[0]) != std::ssize(ids)) {
    throw CheckpointError(
        "The ranks have opened different checkpoints: this rank opened '{}', with ID {}. Pass the "
        "same directory on all ranks.",
        escape_string(directory.native()), to_hex(checkpoint_index_->get_manifest().id));
  }
  verify_live_weights(directory, initialized_units);
}

void LoadTransaction::read_states() {
  for_each_bucket([&](int b) {
    const plan::Bucket& bucket = plan_.buckets[b];
    const auto kept_count = std::ranges::count_if(
        bucket.shard_slices,
        [&](const plan::Slice& slice) { return sources_[slice.parameter].keeps_live_weight(); });
    if (kept_count == std::ssize(bucket.shard_slices)) return accelerator::Event();
    plan::BufferKindSet stores = {BufferKind::kWeight, BufferKind::kMaster};
    if (!options_.weights_only) stores = optim::kUpdateOutputs;
    engine_.tile_store.prefault_buffers(b, stores);
    return engine_.shard_accessor.write_shard(
        b, kept_count > 0 ? plan::BufferKindSet{BufferKind::kWeight} : plan::BufferKindSet(),
        stores,
        [this, &bucket](const plan::Slice& slice, const offload::BufferAddresses& addresses) {
          error_scope_.run([&] { shard_reader_->read_state(bucket, slice, addresses); });
        });
  });
  for (const CommHook::State& state : hook_states_) {
    error_scope_.run(
        [&] { rank_state_reader_->read(describe_hook_state(plan_, state, /*is_pending=*/false)); });
  }
  error_scope_.propagate_error("reading a checkpoint");

  engine_.has_master = shard_reader_->get_master_flags();
  if (options_.weights_only) return;
  engine_.counters = checkpoint_index_->get_manifest().counters;
  std::ranges::transform(sources_, engine_.parameter_step_counts.begin(),
                         &ParameterSource::update_count);
}

void LoadTransaction::read_reduced_gradients(double loss_scale) {
  GradientState& gradients = engine_.gradients;
  gradients = {report_.backward_count, std::vector<std::uint8_t>(sources_.size())};
  for (const int parameter : report_.parameters_with_gradient) {
    gradients.has_gradient[parameter] = 1;
  }
  gradients.buffer_kinds.resize(plan_.buckets.size());
  const double scale = get_gradient_scale(loss_scale);
  for_each_bucket([&](int b) {
    const std::optional<BufferKind> kind = gradients.buffer_kinds[b] =
        shard_reader_->get_gradient_kind(b);
    const Elements numel = plan_.buckets[b].shard.numel;
    if (!kind || numel == 0) return accelerator::Event();
    engine_.tile_store.prefault_buffers(b, {*kind});
    return engine_.shard_accessor.write_range(
        b, {0, numel}, {*kind},
        [this, b, scale](const plan::Slice& slice, const offload::BufferAddresses& addresses) {
          error_scope_.run([&] { shard_reader_->read_gradient(b, slice, addresses, scale); });
        });
  });
  error_scope_.propagate_error("reading a checkpoint's gradients");
}

void LoadTransaction::read_unreduced_gradients(double loss_scale) {
  reducer::Reducer& reducer = engine_.reducer;
  for (CommHook::State& state : pending_hook_states_) {
    state.values = reducer.get_hook().create_pending_state(state);
    if (state.values.empty()) continue;
    error_scope_.run(
        [&] { rank_state_reader_->read(describe_hook_state(plan_, state, /*is_pending=*/true)); });
  }
  const double scale = get_gradient_scale(loss_scale);
  for (int bucket_group = 0; bucket_group < std::ssize(plan_.bucket_groups); ++bucket_group) {
    const std::vector<plan::Slice> slices = list_local_gradients(bucket_group);
    if (slices.empty()) continue;
    const std::span<float> local_sum = reducer.get_or_create_local_sum(bucket_group);
    for (const plan::Slice& slice : slices) {
      error_scope_.run([&] {
        rank_state_reader_->read_gradient(describe_local_gradient(plan_, slice, local_sum), scale);
      });
    }
    if (!reducer.can_defer()) reducer.flush();
  }
  error_scope_.propagate_error("reading a checkpoint's local gradients");
}

// Schedules every read of the load, in order, which also detects missing tensors.
void LoadTransaction::open_checkpoint(const Path& directory) {
  checkpoint_index_ = std::make_unique<CheckpointIndex>(directory);
  reader_ = std::make_unique<FileReader>(engine_.staging);
  const Manifest& manifest = checkpoint_index_->get_manifest();
  sources_ = match_parameters(plan_, manifest, options_.weights_only, directory);
  for (std::size_t i = plan_.machine.rank; i < manifest.files.size();
       i += plan_.machine.world_size) {
    checkpoint_index_->check_file_size(manifest.files[i]);
  }

  report_ = {.has_same_world_size = manifest.world_size == plan_.machine.world_size,
             .omits_frozen = manifest.omits_frozen,
             .step_count = manifest.counters.step_count,
             .update_count = manifest.counters.update_count,
             .backward_count = options_.weights_only ? 0 : manifest.backward_count};
  for (int p = 0; p < std::ssize(sources_); ++p) {
    if (!sources_[p].loads_gradient) continue;
    const SavedParameter& saved = *sources_[p].saved;
    const auto [first, end] = saved.find_partitions(plan_.parameter_layouts[p].full_offset,
                                                    plan_.parameter_layouts[p].numel);
    if (*std::max_element(saved.has_gradient.begin() + first, saved.has_gradient.begin() + end) >
        0) {
      report_.parameters_with_gradient.push_back(p);
    }
  }

  if (!options_.weights_only) hook_states_ = engine_.reducer.get_hook().state();
  const int saved_rank = report_.has_same_world_size ? plan_.machine.rank : 0;
  const bool has_same_layout =
      report_.has_same_world_size && manifest.expert_parallel_size == plan_.expert_parallel_size;
  const bool has_rank_states = !hook_states_.empty() || report_.backward_count > 0;
  shard_reader_ = std::make_unique<ShardReader>(engine_, sources_, *checkpoint_index_, *reader_,
                                                saved_rank, has_rank_states && !has_same_layout);
  rank_state_reader_ =
      std::make_unique<RankStateReader>(engine_, *checkpoint_index_, *reader_,
                                        has_same_layout ? std::optional(saved_rank) : std::nullopt);
  read_attachments(saved_rank);
  shard_reader_->schedule_state_reads();
  for (const CommHook::State& state : hook_states_) {
    rank_state_reader_->schedule_read(describe_hook_state(plan_, state, /*is_pending=*/false));
  }
  if (report_.backward_count > 0) schedule_gradient_reads();
}

void LoadTransaction::read_attachments(int saved_rank) {
  FileReader reader(engine_.staging);
  std::vector<const SavedAttachment*> attachments;
  for (const SavedAttachment& attachment : checkpoint_index_->get_attachments()) {
    if (attachment.shared ? !is_first_replica(checkpoint_index_->get_manifest(), attachment.rank)
                          : attachment.rank != saved_rank) {
      continue;
    }
    if (attachment.file_range.size > plan_.machine.host_memory - reader.get_scheduled_bytes()) {
      throw CheckpointError(
          "The attachments in '{}' exceed this rank's {} of host memory at attachment {}.",
          escape_string(attachment.file_range.file->path.native()),
          to_string(plan_.machine.host_memory), quote_string(attachment.tensor.name));
    }
    reader.schedule_read(attachment.file_range);
    attachments.push_back(&attachment);
  }
  for (const SavedAttachment* attachment : attachments) {
    // Uninitialized, so that pages are committed only for data whose checksum has been verified.
    const std::shared_ptr<std::byte[]> bytes(new std::byte[attachment->file_range.size.value()]);
    reader.read(attachment->file_range, bytes.get());
    const auto& [name, dtype, shape, offset] = attachment->tensor;
    report_.attachments.push_back({name, dtype, shape,
                                   make_span(bytes.get(), attachment->file_range.size), bytes,
                                   attachment->shared});
  }
}

void LoadTransaction::schedule_gradient_reads() {
  shard_reader_->schedule_gradient_reads();
  for (const CommHook::State& state : hook_states_) {
    const RankState pending_state = describe_hook_state(plan_, state, /*is_pending=*/true);
    if (checkpoint_index_->get_chunks(pending_state.key).empty()) continue;
    pending_hook_states_.push_back(state);
    rank_state_reader_->schedule_read(pending_state);
  }
  for (int bucket_group = 0; bucket_group < std::ssize(plan_.bucket_groups); ++bucket_group) {
    for (const plan::Slice& slice : list_local_gradients(bucket_group)) {
      rank_state_reader_->schedule_read(describe_local_gradient(plan_, slice, {}));
    }
  }
}

void LoadTransaction::verify_live_weights(const Path& directory,
                                          const std::vector<bool>& initialized_units) {
  if (std::ranges::none_of(sources_, &ParameterSource::keeps_live_weight)) return;
  const auto throw_mismatch = [&](std::size_t parameter, const std::string& reason) {
    throw CheckpointError(
        "The checkpoint '{}' excludes the frozen parameter '{}', {}. Before the load, initialize "
        "the model with the frozen weights of the saved run, in the same precision. If they cannot "
        "be reproduced, save with exclude_frozen_parameters=False.",
        escape_string(directory.native()), escape_string(plan_.model.parameters[parameter].name),
        reason);
  };
  for (std::size_t p = 0; p < sources_.size(); ++p) {
    const Parameter& parameter = plan_.model.parameters[p];
    if (!sources_[p].keeps_live_weight()) continue;
    if (!initialized_units[parameter.unit]) throw_mismatch(p, "whose unit is not initialized");
    if (sources_[p].saved != nullptr && sources_[p].saved->dtype != parameter.dtype) {
      throw_mismatch(p,
                     fmt::format("which is {} in the checkpoint but {} in the model",
                                 to_string(sources_[p].saved->dtype), to_string(parameter.dtype)));
    }
  }

  const std::vector live_checksums = compute_live_checksums(engine_, [&](int p) {
    return sources_[p].saved != nullptr && sources_[p].saved->checksum.has_value();
  });
  for (std::size_t p = 0; p < sources_.size(); ++p) {
    const SavedParameter* saved = sources_[p].saved;
    if (saved != nullptr && saved->checksum.value_or(live_checksums[p]) != live_checksums[p]) {
      throw_mismatch(p, "which has different values in the model");
    }
  }
}

void LoadTransaction::for_each_bucket(
    const std::function<accelerator::Event(int bucket)>& enqueue_bucket) {
  constexpr std::size_t kMaxPendingBuckets = 4;
  std::deque<accelerator::Event> pending_events;
  const auto wait_for_oldest = [&] {
    pending_events.front().synchronize();
    pending_events.pop_front();
    if (!options_.progress) return;
    error_scope_.run(
        [&] { options_.progress(reader_->get_bytes_read(), reader_->get_scheduled_bytes()); });
  };
  try {
    for (int b = 0; b < std::ssize(plan_.buckets) && !error_scope_.has_failed(); ++b) {
      pending_events.push_back(enqueue_bucket(b));
      if (pending_events.size() == kMaxPendingBuckets) wait_for_oldest();
    }
    while (!pending_events.empty()) wait_for_oldest();
    engine_.tile_store.synchronize();
  } catch (...) {
    engine_.tile_store.drain();  // Its tasks refer to this object.
    throw;
  }
}

std::vector<plan::Slice> LoadTransaction::list_local_gradients(int bucket_group) const {
  std::vector<plan::Slice> slices = plan_.bucket_groups[bucket_group].slices;
  std::erase_if(slices, [&](const plan::Slice& slice) {
    const ParameterSource& source = sources_[slice.parameter];
    return !source.loads_gradient || !source.saved->has_local_gradient;
  });
  return slices;
}

double LoadTransaction::get_gradient_scale(double loss_scale) const {
  const auto& saved_loss_scale = checkpoint_index_->get_manifest().counters.loss_scale;
  return saved_loss_scale ? loss_scale / saved_loss_scale->scale : loss_scale;
}

}  // namespace shardline::checkpoint
