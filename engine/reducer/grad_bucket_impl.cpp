#include "engine/reducer/grad_bucket_impl.h"

#include <algorithm>

#include "base/hash.h"
#include "ops/conversions.h"

namespace shardline::reducer {

GradBucketImpl::GradBucketImpl(const Context& context, int index, DType gradient_dtype,
                               std::span<const ConstTensorView> gradients, std::string label)
    : context_(context), index_(index), gradient_dtype_(gradient_dtype), label_(std::move(label)) {
  for (const plan::Slice& slice : get_bucket_group().slices) {
    entries_.push_back({slice.parameter,
                        context.plan.parameter_layouts[slice.parameter].local_shape, slice.offset,
                        slice.numel, gradients[entries_.size()]});
  }
}

const SharedTensor& GradBucketImpl::buffer() {
  if (!buffers_.empty()) return buffers_.back();
  const auto memory =
      context_.workspace.acquire_buffer(get_size_in_bytes(get_numel(), get_dtype()));
  const TensorView flat_gradients = {memory->get_bytes().data(), get_numel(), get_dtype()};
  ops::ConversionBatch conversions;
  for (const Entry& entry : entries_) {
    conversions.add(entry.gradient, flat_gradients.slice(entry.offset, entry.numel));
  }
  conversions.enqueue(get_kernels(), stream());
  return buffers_.emplace_back(SharedTensor{flat_gradients, memory});
}

void GradBucketImpl::set_buffer(SharedTensor values) {
  if (values.values.numel != get_numel()) {
    throw Error(
        "Comm hook result size mismatch for bucket {}: expected {} elements, got {}. The hook "
        "must return the averaged gradient, with the size of the bucket's buffer.",
        index_, get_numel(), values.values.numel);
  }
  buffers_.push_back(std::move(values));
}

void GradBucketImpl::average(TensorView values) {
  const auto [kind, rank, world_size] = get_bucket_group().group_info;
  const Elements partition_numel = ceil_div(values.numel, world_size);
  const auto get_partition = [&](int owner) {
    const Elements begin = std::min(partition_numel * owner, values.numel);
    return values.slice(begin, std::min(partition_numel, values.numel - begin));
  };
  const TensorView local_partition = get_partition(rank);
  const Bytes stride = get_size_in_bytes(partition_numel, values.dtype);
  const ByteSpan received = allocate_scratch(stride * world_size);

  std::vector<comm::SendRecvBuffers> scatter_buffers;
  std::vector<comm::SendRecvBuffers> gather_buffers;
  for (int peer = 0; peer < world_size; ++peer) {
    scatter_buffers.push_back(
        {get_partition(peer).get_bytes(),
         received.subspan((stride * peer).value(), local_partition.get_bytes().size())});
    gather_buffers.push_back({local_partition.get_bytes(), get_partition(peer).get_bytes()});
  }
  get_process_group().all_to_all(stream(), label_, std::move(scatter_buffers));
  get_kernels().accumulate(
      stream(),
      {{.inputs = {values.dtype, local_partition.data, rank, world_size, received.data(), stride},
        .divisor = static_cast<float>(world_size),
        .result = local_partition}});
  get_process_group().all_to_all(stream(), label_, std::move(gather_buffers));
}

std::vector<std::vector<Range>> GradBucketImpl::get_owned_ranges() const {
  std::vector<std::vector<Range>> rounds;
  Elements offset = 0;
  for (const int bucket_index : get_bucket_group().buckets) {
    const plan::Bucket& bucket = context_.plan.buckets[bucket_index];
    std::vector<Range>& round = rounds.emplace_back();
    for (int rank = 0; rank < bucket.group_info.world_size; ++rank) {
      Elements numel = 0;
      for (const plan::Slice& slice : bucket.get_partition_slices(rank)) numel += slice.numel;
      round.push_back({std::exchange(offset, offset + numel), numel});
    }
  }
  return rounds;
}

const GradBucket::Entry& GradBucketImpl::find_entry(int parameter) const {
  return entries_[plan::find_slice_index(get_bucket_group().slices, parameter)];
}

void GradBucketImpl::reconcile_replicas() {
  constexpr Bytes kChecksumChunkSize = kKiB * 256;
  const TensorView hook_result = buffer().values;
  const TensorView result = {allocate_scratch(Bytes(std::ssize(hook_result.get_bytes()))).data(),
                             get_numel(), hook_result.dtype};
  stream().copy(hook_result.get_bytes(), result.get_bytes());
  set_buffer({result});

  const Bytes checksums_size =
      size_of<std::uint64_t>(ceil_div(std::ssize(result.get_bytes()), kChecksumChunkSize.value()));
  const ByteSpan checksums = allocate_scratch(checksums_size);
  const auto host_checksums =
      context_.workspace.get_accelerator().allocate_pinned(checksums_size, kDiskAlignment);
  get_kernels().compute_checksums(stream(), {{result.get_bytes(), kChecksumChunkSize,
                                              reinterpret_cast<std::uint64_t*>(checksums.data())}});
  stream().copy(checksums, host_checksums.get_bytes());
  stream().synchronize();
  const std::vector hashes = context_.communicator.all_gather(
      fmt::format("{}, with a {} hook result", label_, to_string(hook_result.dtype)),
      compute_hash(host_checksums.get_bytes()));
  if (std::ranges::count(hashes, hashes[0]) == std::ssize(hashes)) return;

  const auto get_range_bytes = [&](Range range) {
    return result.slice(range.offset, range.numel).get_bytes();
  };
  for (const std::vector<Range>& round : get_owned_ranges()) {
    std::vector<comm::SendRecvBuffers> peer_buffers;
    peer_buffers.reserve(round.size());
    for (const Range range : round) {
      peer_buffers.push_back(
          {get_range_bytes(round[get_process_group().get_rank()]), get_range_bytes(range)});
    }
    get_process_group().all_to_all(stream(), label_, std::move(peer_buffers));
  }
}

}  // namespace shardline::reducer
