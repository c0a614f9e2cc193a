#include "engine/runtime/shard_initializer.h"

#include <algorithm>

#include "ops/cpu/simd.h"

namespace shardline::runtime {
namespace {

using plan::BufferKind;

// Returns the slices of `parameter` in this rank's shards, as (bucket index, slice) pairs.
std::vector<std::pair<int, plan::Slice>> find_local_slices(const plan::Plan& plan, int parameter) {
  std::vector<std::pair<int, plan::Slice>> local_slices;
  for (const int bucket : plan.parameter_layouts[parameter].buckets) {
    const std::vector<plan::Slice>& shard_slices = plan.buckets[bucket].shard_slices;
    const auto slice = std::ranges::find(shard_slices, parameter, &plan::Slice::parameter);
    if (slice != shard_slices.end()) local_slices.emplace_back(bucket, *slice);
  }
  return local_slices;
}

}  // namespace

ShardInitializer::ShardInitializer(const plan::Plan& plan, accelerator::Stream& caller_stream,
                                   optim::ShardAccessor& shard_accessor, ByteSpan staging)
    : plan_(plan),
      caller_stream_(caller_stream),
      shard_accessor_(shard_accessor),
      chunk_numel_(std::ssize(staging) / size_of<float>(3 * ops::kBlockNumel).value() *
                   ops::kBlockNumel),
      download_buffer_(reinterpret_cast<float*>(staging.data()), chunk_numel_),
      fp32_buffer_(download_buffer_.data() + chunk_numel_, chunk_numel_),
      rounded_buffer_(fp32_buffer_.data() + chunk_numel_, chunk_numel_) {}

void ShardInitializer::write_shards(int parameter, ConstTensorView values,
                                    plan::BufferKindSet kinds) {
  for (const auto& [bucket, slice] : find_local_slices(plan_, parameter)) {
    const Elements begin = plan_.get_local_offset(parameter) + slice.parameter_offset;
    for (Elements offset = 0; offset < slice.numel; offset += chunk_numel_) {
      const Elements numel = std::min(chunk_numel_, slice.numel - offset);
      write_chunk(parameter, begin + offset, download_chunk(values.slice(begin + offset, numel)),
                  kinds);
    }
  }
}

void ShardInitializer::broadcast_master(int parameter, ConstTensorView values,
                                        const comm::Communicator& communicator) {
  const Parameter& descriptor = plan_.model.parameters[parameter];
  const std::string label =
      fmt::format("broadcasting the master of '{}' from rank 0", descriptor.name);
  const Elements numel = plan::compute_numel(descriptor.shape);
  for (Elements offset = 0; offset < numel; offset += chunk_numel_) {
    const TensorView chunk = view_of(fp32_buffer_.first(std::min(chunk_numel_, numel - offset)));
    if (communicator.get_rank() == 0) {
      ops::cpu::convert_tensor(download_chunk(values.slice(offset, chunk.numel)), chunk);
    }
    communicator.host.group->broadcast(*communicator.host.stream, label, chunk.get_bytes());
    communicator.host.stream->synchronize();
    write_chunk(parameter, offset, chunk, {BufferKind::kMaster});
  }
}

ConstTensorView ShardInitializer::download_chunk(ConstTensorView values) {
  const TensorView chunk = {view_of(download_buffer_).data, values.numel, values.dtype};
  caller_stream_.copy(values.get_bytes(), chunk.get_bytes());
  caller_stream_.synchronize();
  return chunk;
}

// `chunk` is host memory, and starts at element `offset` of the tensor that the caller passed.
void ShardInitializer::write_chunk(int parameter, Elements offset, ConstTensorView chunk,
                                   plan::BufferKindSet kinds) {
  const DType dtype = plan_.model.parameters[parameter].dtype;
  const Elements chunk_begin = offset - plan_.get_local_offset(parameter);
  const auto write_slice = [&](const plan::Slice& slice,
                               const offload::BufferAddresses& addresses) {
    const ConstTensorView values = chunk.slice(slice.parameter_offset - chunk_begin, slice.numel);
    if (kinds.contains(BufferKind::kWeight)) {
      ops::cpu::convert_tensor(values, {addresses[BufferKind::kWeight], slice.numel, dtype});
    }
    if (!kinds.contains(BufferKind::kMaster)) return;
    const float* master = values.as<float>();
    if (values.dtype != DType::kFloat32) {
      ops::cpu::convert_tensor(values, view_of(fp32_buffer_.first(slice.numel)));
      master = fp32_buffer_.data();
    }
    ops::cpu::write_master({master, master + slice.numel},
                           {view_of(rounded_buffer_).data, slice.numel, dtype},
                           addresses[BufferKind::kMaster]);
  };

  for (const auto& [bucket, slice] : find_local_slices(plan_, parameter)) {
    const Elements begin = std::max(chunk_begin, slice.parameter_offset);
    const Elements end = std::min(chunk_begin + chunk.numel, slice.parameter_offset + slice.numel);
    if (begin >= end) continue;
    const Range range = {slice.offset + begin - slice.parameter_offset, end - begin};
    shard_accessor_.write_range(bucket, range, kinds, write_slice).synchronize();
  }
}

}  // namespace shardline::runtime
