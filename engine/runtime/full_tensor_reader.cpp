#include "engine/runtime/full_tensor_reader.h"

#include <algorithm>

#include "engine/optim/buffer_codec.h"

namespace shardline::runtime {

using plan::BufferKind;
using plan::BufferKindSet;

void FullTensorReader::check_output(int parameter, std::span<float> output) const {
  const Parameter& metadata = plan_.get_parameter(parameter);
  if (!metadata.group) {
    throw UsageError("'{}' is frozen, so it has no gradient and no optimizer state.",
                     metadata.name);
  }
  const Elements numel = plan::compute_numel(metadata.shape);
  if (std::ssize(output) != numel) {
    throw UsageError(
        "Output buffer size mismatch for parameter '{}': expected {} elements, got {}.",
        metadata.name, numel, output.size());
  }
}

void FullTensorReader::read_gradient(int parameter, std::span<float> output) {
  components_.reducer.flush();
  const auto loss_scale = static_cast<float>(components_.optimizer.get_loss_scale());
  std::ranges::fill(output, 0);
  gather_outputs(parameter, "gradient", {{BufferKind::kGradient, output}});
  for (float& value : output) value /= loss_scale;
}

std::int64_t FullTensorReader::read_state(int parameter, std::span<float> master,
                                          std::span<const std::span<float>> slots) {
  components_.parameter_coordinator.end_pass();
  const std::string label =
      fmt::format("reading the state of '{}'", plan_.model.parameters[parameter].name);
  const bool has_master = write_tracker_.find_valid_masters(label, parameter)[parameter];
  Outputs outputs = {{has_master ? BufferKind::kMaster : BufferKind::kWeight, master}};

  // The state slots are uninitialized memory until the parameter's first update.
  const std::int64_t update_count = components_.optimizer.get_parameter_step_counts()[parameter];
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (update_count == 0) {
      std::ranges::fill(slots[i], 0);
    } else {
      outputs.emplace_back(plan::kStateSlotKinds[i], slots[i]);
    }
  }
  gather_outputs(parameter, "state", outputs);
  return update_count;
}

void FullTensorReader::gather_outputs(int parameter, std::string_view description,
                                      const Outputs& outputs) {
  read_local_slices(parameter, outputs);
  const std::string label =
      fmt::format("reading the {} of '{}'", description, plan_.model.parameters[parameter].name);
  for (const auto& [kind, output] : outputs) all_gather_slices(parameter, label, output);
}

void FullTensorReader::read_local_slices(int parameter, const Outputs& outputs) {
  BufferKindSet kinds;
  for (const auto& [kind, output] : outputs) kinds = kinds | BufferKindSet{kind};
  if (kinds.contains(BufferKind::kMaster)) kinds = kinds | BufferKindSet{BufferKind::kWeight};

  context_.accelerator->get_current_stream().synchronize();
  accelerator::Event last_read;
  for (const int b : plan_.parameter_layouts[parameter].buckets) {
    const plan::Bucket& bucket = plan_.buckets[b];
    const auto local_slice =
        std::ranges::find(bucket.shard_slices, parameter, &plan::Slice::parameter);
    if (local_slice == bucket.shard_slices.end()) continue;
    if (kinds.contains(BufferKind::kGradient) &&
        components_.gradient_accumulator.is_bucket_empty(b)) {
      continue;
    }
    const auto decode_slice = [&bucket, outputs, offset = plan_.get_local_offset(parameter)](
                                  const plan::Slice& slice,
                                  const offload::BufferAddresses& addresses) {
      for (const auto& [kind, output] : outputs) {
        optim::decode_buffer(bucket, kind, addresses,
                             output.subspan(offset + slice.parameter_offset, slice.numel));
      }
    };
    last_read = components_.shard_accessor.read_range(b, {local_slice->offset, local_slice->numel},
                                                      kinds, decode_slice);
  }
  last_read.synchronize();
}

void FullTensorReader::all_gather_slices(int parameter, const std::string& label,
                                         std::span<float> output) {
  const std::span<float> local_output = output.subspan(plan_.get_local_offset(parameter));
  accelerator::Stream& stream = *context_.communicator.host.stream;
  for (const int b : plan_.parameter_layouts[parameter].buckets) {
    if (!plan_.shards_optimizer_state) break;
    const plan::Bucket& bucket = plan_.buckets[b];
    const std::span slice(&bucket.slices[plan::find_slice_index(bucket.slices, parameter)], 1);
    std::vector<comm::SendRecvBuffers> buffers(bucket.group_info.world_size);
    for (int peer = 0; peer < bucket.group_info.world_size; ++peer) {
      for (const plan::Slice& peer_slice :
           plan::intersect_slices(slice, bucket.get_partition(peer))) {
        buffers[peer].receive = std::as_writable_bytes(
            local_output.subspan(peer_slice.parameter_offset, peer_slice.numel));
      }
    }
    for (comm::SendRecvBuffers& peer_buffers : buffers) {
      peer_buffers.send = buffers[bucket.group_info.rank].receive;
    }
    context_.mesh[bucket.group_info.kind].host.group->all_to_all(stream, label, std::move(buffers));
  }
  if (plan_.model.parameters[parameter].spread == Spread::kSplit) {
    context_.mesh[comm::ProcessGroupKind::kExpertParallel].host.group->all_gather(
        stream, label, std::as_writable_bytes(output));
  }
  stream.synchronize();
}

}  // namespace shardline::runtime
