#include "engine/checkpoint/import/builder.h"

#include <algorithm>

#include "base/strings.h"
#include "engine/checkpoint/format/checkpoint_index.h"
#include "engine/checkpoint/io/rank_file_writer.h"
#include "engine/checkpoint/io/save_transaction.h"
#include "engine/optim/adam.h"

namespace shardline::checkpoint {
namespace {

using plan::BufferKind;

// Adapts the chunks of a ChunkReader to the sizes of the staging buffers.
class ChunkStream {
 public:
  explicit ChunkStream(const ChunkReader& read_chunk) : read_chunk_(read_chunk) {}

  bool is_at_end() {
    if (chunk_.empty()) chunk_ = read_chunk_();
    return chunk_.empty();
  }

  void read_into(ByteSpan destination) {
    while (!destination.empty()) {
      if (is_at_end()) throw CheckpointError("The imported data ends before the last parameter.");
      const std::size_t size = std::min(chunk_.size(), destination.size());
      std::copy_n(chunk_.data(), size, destination.data());
      chunk_ = chunk_.subspan(size);
      destination = destination.subspan(size);
    }
  }

 private:
  const ChunkReader& read_chunk_;
  ConstByteSpan chunk_;
};

std::vector<TensorInfo> list_parameter_tensors(const ImportedState& state) {
  const std::vector<plan::StateSlot> slots = optim::create_adam_spec().state_slots;
  std::vector<TensorInfo> tensors;
  for (const ImportedParameter& parameter : state.parameters) {
    const Elements numel = plan::compute_numel(parameter.shape);
    if (numel == 0) continue;
    const auto add_tensor = [&](BufferKind kind, DType dtype) {
      tensors.push_back({get_buffer_key(parameter.name, kind, slots) + "/0",
                         to_safetensors_name(dtype),
                         {numel}});
    };
    if (parameter.update_count == 0) {
      add_tensor(BufferKind::kWeight, parameter.value_dtype);
      continue;
    }
    for (const BufferKind kind : list_state_kinds(slots)) {
      add_tensor(kind, DType::kFloat32);
    }
  }
  return tensors;
}

TensorInfo describe_attachment(const Attachment& attachment) {
  TensorInfo tensor = {get_attachment_key(attachment.name, attachment.shared), attachment.dtype,
                       attachment.shape};
  if (tensor.size() != Bytes(std::ssize(attachment.bytes))) {
    throw CheckpointError("The attachment {} has {} bytes, but its shape requires {}.",
                          quote_string(attachment.name), attachment.bytes.size(),
                          tensor.size().value());
  }
  return tensor;
}

Manifest create_manifest(const ImportedState& state, std::uint64_t id) {
  Manifest manifest;
  manifest.id = id;
  manifest.counters = state.counters;
  manifest.layout = state.layout;
  manifest.omits_frozen = state.omits_frozen;
  for (const ImportedParameter& parameter : state.parameters) {
    manifest.parameters.push_back(
        {parameter.name, parameter.shape, parameter.dtype, {parameter.update_count}});
  }
  return manifest;
}

}  // namespace

void build_checkpoint(const Path& directory, const ImportedState& state,
                      const ChunkReader& read_chunk) {
  std::vector<TensorInfo> tensors = list_parameter_tensors(state);
  const std::size_t parameter_tensor_count = tensors.size();
  std::ranges::transform(state.attachments, std::back_inserter(tensors), describe_attachment);

  const SaveTransaction transaction(directory);
  const StandaloneStaging staging;
  RankFileWriter file_writer(directory, transaction.get_id(), 0, std::move(tensors),
                             staging.write_staging);
  ChunkStream stream(read_chunk);
  for (std::size_t index = 0; index < parameter_tensor_count; ++index) {
    file_writer.write_tensor(
        [&](ByteSpan destination, Bytes /*offset*/) { stream.read_into(destination); });
  }
  if (!stream.is_at_end()) {
    throw CheckpointError("The imported data continues after the last parameter.");
  }
  for (const Attachment& attachment : state.attachments) {
    file_writer.write_tensor(create_copy_callback(attachment.bytes.data()));
  }

  Manifest manifest = create_manifest(state, transaction.get_id());
  manifest.files = file_writer.get_finished_files();
  transaction.commit(manifest);
}

}  // namespace shardline::checkpoint
