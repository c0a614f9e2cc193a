#include "engine/checkpoint/shard_writer.h"

#include <algorithm>
#include <set>

#include "engine/checkpoint/parameter_checksum.h"
#include "ops/cpu/simd.h"

namespace shardline::checkpoint {

using plan::BufferKind;

ShardWriter::ShardWriter(EngineView engine, const SaveOptions& options, SaveScope scope,
                         std::shared_ptr<comm::CollectiveErrorScope> error_scope)
    : engine_(std::move(engine)),
      plan_(engine_.plan),
      scope_(scope),
      verifies_weights_(!options.blocking && !plan_.shards_weights),
      error_scope_(std::move(error_scope)),
      partial_checksums_(plan_.parameter_layouts.size()) {
  std::set<std::string_view> exported_names;
  if (options.layout) {
    for (const ExportLayout::Item& item : options.layout->items) exported_names.insert(item.source);
  }
  for (const Parameter& parameter : plan_.model.parameters) {
    Contents& contents = contents_.emplace_back(Contents::kValues);
    if (scope != SaveScope::kFullState) {
      if (options.layout && !exported_names.contains(parameter.name)) contents = Contents::kNone;
    } else if (options.exclude_frozen_parameters && !parameter.group &&
               !options.retained_parameters.contains(parameter.name)) {
      contents = Contents::kChecksum;
    }
  }
}

bool ShardWriter::saves_moments(int parameter) const {
  return scope_ != SaveScope::kWeights && engine_.parameter_step_counts[parameter] > 0;
}

bool ShardWriter::saves_gradients() const {
  return scope_ == SaveScope::kFullState && engine_.gradients.backward_count > 0;
}

// All buckets of a parameter are reduced together.
std::optional<BufferKind> ShardWriter::get_gradient_kind(int parameter) const {
  const std::vector<int>& buckets = plan_.parameter_layouts[parameter].buckets;
  if (!saves_gradients() || buckets.empty()) return std::nullopt;
  return engine_.gradients.buffer_kinds[buckets[0]];
}

void ShardWriter::list_tensors(std::span<const Attachment> attachments) {
  std::set<std::string> names;
  for (const Attachment& attachment : attachments) {
    const TensorInfo& tensor =
        tensors_.emplace_back(TensorInfo{get_attachment_key(attachment.name, attachment.shared),
                                         attachment.dtype, attachment.shape});
    if (tensor.size() != Bytes(std::ssize(attachment.bytes)) || !names.insert(tensor.name).second ||
        (attachment.shared &&
         plan_.get_group_info(comm::ProcessGroupKind::kExpertDataParallel).rank > 0)) {
      throw CheckpointError(
          "Invalid attachment '{}' on rank {}: its name must be unique, its size ({} bytes) must "
          "match its shape ({} bytes) and, if it is shared, the rank must be less than {}.",
          attachment.name, plan_.machine.rank, attachment.bytes.size(), tensor.size().value(),
          plan_.expert_parallel_size);
    }
  }
  if (scope_ == SaveScope::kFullState) list_rank_states();
  for (const RankState& state : rank_states_) {
    tensors_.push_back(
        {fmt::format("{}/{}", state.key, state.get_offset(plan_)), "F32", {state.numel}});
  }
  for (const Pass pass : {Pass::kState, Pass::kGradients}) {
    for (int b = 0; b < std::ssize(plan_.buckets); ++b) {
      for (const plan::Slice& slice :
           engine_.shard_accessor.list_tile_slices(b, get_saved_range(plan_.buckets[b]))) {
        for (const BufferKind kind : get_buffer_kinds(pass, slice.parameter)) {
          tensors_.push_back(describe_tensor(plan_.buckets[b], slice, kind));
        }
      }
    }
  }
}

std::vector<accelerator::Event> ShardWriter::start(const Path& directory, std::uint64_t id,
                                                   std::span<const Attachment> attachments) {
  error_scope_->run([&] {
    file_writer_ = std::make_unique<RankFileWriter>(directory, id, plan_.machine.rank,
                                                    std::move(tensors_), engine_.staging);
    for (const Attachment& attachment : attachments) {
      file_writer_->write_tensor(create_copy_callback(attachment.bytes.data()));
    }
    accelerator::Stream& stream = engine_.accelerator.get_current_stream();
    for (const RankState& state : rank_states_) {
      file_writer_->write_tensor([&](ByteSpan bytes, Bytes offset) {
        stream.copy(std::as_bytes(state.values).subspan(offset.value(), bytes.size()), bytes);
        stream.synchronize();
      });
    }
  });
  std::vector<accelerator::Event> events;
  if (error_scope_->has_failed()) return events;
  if (verifies_weights_) verifier_ = std::make_unique<WeightVerifier>(engine_);
  for (const Pass pass : {Pass::kState, Pass::kGradients}) {
    for (int b = 0; b < std::ssize(plan_.buckets); ++b) events.push_back(enqueue_bucket(pass, b));
  }
  return events;
}

void ShardWriter::report_progress(const ProgressCallback& progress) const {
  if (file_writer_) file_writer_->report_progress(progress);
}

std::vector<SavedFile> ShardWriter::get_files() const {
  return file_writer_->get_finished_files();
}

std::vector<BufferKind> ShardWriter::get_buffer_kinds(Pass pass, int parameter) const {
  if (pass == Pass::kGradients) {
    const std::optional<BufferKind> kind = get_gradient_kind(parameter);
    return kind ? std::vector{*kind} : std::vector<BufferKind>();
  }
  if (contents_[parameter] != Contents::kValues) return {};
  if (!saves_moments(parameter)) {
    const bool saves_master = scope_ != SaveScope::kWeights && engine_.has_master[parameter];
    return {saves_master ? BufferKind::kMaster : BufferKind::kWeight};
  }
  if (scope_ == SaveScope::kMasters) return {BufferKind::kMaster};
  return list_state_kinds(plan_.get_state_slots(parameter));
}

TensorInfo ShardWriter::describe_tensor(const plan::Bucket& bucket, const plan::Slice& slice,
                                        BufferKind kind) const {
  // The values of a parameter without updates are stored under the weight key, in any dtype.
  const BufferKind key_kind =
      kind == BufferKind::kMaster && !saves_moments(slice.parameter) ? BufferKind::kWeight : kind;
  const std::string name = fmt::format(
      "{}/{}",
      get_buffer_key(plan_.model.parameters[slice.parameter].name, key_kind, bucket.state_slots),
      get_parameter_range(plan_, slice).offset);
  if (kind == BufferKind::kWeight || kind == BufferKind::kGradient) {
    return {name, to_safetensors_name(bucket.dtype), {slice.numel}};
  }
  const plan::StateSlot* slot = bucket.find_state_slot(kind);
  if (slot == nullptr || !slot->is_quantized) return {name, "F32", {slice.numel}};
  return {name, "U8", {ceil_div(slice.numel, ops::kBlockNumel), sizeof(ops::MomentBlock)}};
}

void ShardWriter::list_rank_states() {
  CommHook& hook = engine_.reducer.get_hook();
  for (const auto& state : hook.state()) {
    rank_states_.push_back(describe_hook_state(plan_, state, /*is_pending=*/false));
  }
  if (!saves_gradients()) return;
  for (const auto& state : hook.get_pending_state()) {
    rank_states_.push_back(describe_hook_state(plan_, state, /*is_pending=*/true));
  }
  for (int bucket_group = 0; bucket_group < std::ssize(plan_.bucket_groups); ++bucket_group) {
    if (engine_.gradients.has_local_sum[bucket_group] == 0) continue;
    const std::span<float> local_sum = engine_.reducer.get_or_create_local_sum(bucket_group);
    for (const plan::Slice& slice : plan_.bucket_groups[bucket_group].slices) {
      rank_states_.push_back(describe_local_gradient(plan_, slice, local_sum));
    }
  }
}

accelerator::Event ShardWriter::enqueue_bucket(Pass pass, int bucket) {
  const Range range = get_saved_range(plan_.buckets[bucket]);
  plan::BufferKindSet kinds;
  for (const plan::Slice& slice :
       plan::intersect_slices(plan_.buckets[bucket].shard_slices, range)) {
    for (const BufferKind kind : get_buffer_kinds(pass, slice.parameter)) {
      kinds = kinds | plan::BufferKindSet{kind};
    }
    if (pass == Pass::kState && contents_[slice.parameter] != Contents::kNone) {
      kinds = kinds | plan::BufferKindSet{BufferKind::kWeight};
    }
  }
  if (kinds.empty()) return {};
  return engine_.shard_accessor.read_range(
      bucket, range, kinds,
      [self = shared_from_this(), pass, bucket](const plan::Slice& slice,
                                                const offload::BufferAddresses& addresses) {
        self->error_scope_->run([&] { self->write_slice(pass, bucket, slice, addresses); });
      },
      [error_scope = error_scope_] { return error_scope->has_failed(); });
}

void ShardWriter::write_slice(Pass pass, int bucket, const plan::Slice& slice,
                              const offload::BufferAddresses& addresses) {
  const plan::Bucket& bucket_plan = plan_.buckets[bucket];
  if (pass == Pass::kState && saves_checksum(slice.parameter)) {
    read_weights(
        bucket, slice, addresses, {0, slice.numel}, [&](ConstTensorView weights, Elements offset) {
          partial_checksums_[slice.parameter] +=
              compute_partial_checksum(weights, get_parameter_range(plan_, slice).offset + offset);
        });
  }
  for (const BufferKind kind : get_buffer_kinds(pass, slice.parameter)) {
    if (kind != BufferKind::kWeight && kind != BufferKind::kMaster) {
      file_writer_->write_tensor(create_copy_callback(addresses[kind]));
      continue;
    }
    const bool adds_low_bits = kind == BufferKind::kMaster && engine_.has_master[slice.parameter];
    const DType dtype = kind == BufferKind::kMaster ? DType::kFloat32 : bucket_plan.dtype;
    file_writer_->write_tensor([&](ByteSpan bytes, Bytes byte_offset) {
      const Bytes element_size = get_size_in_bytes(1, dtype);
      const Range range = {byte_offset / element_size, Bytes(std::ssize(bytes)) / element_size};
      read_weights(bucket, slice, addresses, range, [&](ConstTensorView weights, Elements offset) {
        const TensorView output = TensorView{bytes.data(), range.numel, dtype}.slice(
            offset - range.offset, weights.numel);
        if (!adds_low_bits) return ops::cpu::convert_tensor(weights, output);
        ops::cpu::read_master(weights,
                              offload::get_slice_addresses(bucket_plan, {.offset = offset},
                                                           addresses)[BufferKind::kMaster],
                              {output.as<float>(), static_cast<std::size_t>(output.numel)});
      });
    });
  }
}

void ShardWriter::read_weights(int bucket, const plan::Slice& slice,
                               const offload::BufferAddresses& addresses, Range range,
                               const WeightVerifier::Consumer& consumer) {
  if (verifier_) {
    return verifier_->read_verified(bucket, slice, addresses[BufferKind::kWeight], range, consumer);
  }
  const ConstTensorView weights = {addresses[BufferKind::kWeight], slice.numel,
                                   plan_.buckets[bucket].dtype};
  consumer(weights.slice(range.offset, range.numel), range.offset);
}

}  // namespace shardline::checkpoint
