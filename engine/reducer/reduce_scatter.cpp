#include "engine/reducer/reduce_scatter.h"

#include "engine/reducer/cost.h"
#include "ops/conversions.h"

namespace shardline::reducer {

ReduceScatter::ReduceScatter(const plan::Plan& plan, accelerator::Accelerator& accelerator)
    : plan_(plan), accelerator_(accelerator) {
  const Bytes size = get_communication_buffer_size(plan);
  for (Buffers& buffers : buffers_) {
    buffers = {accelerator.allocate(size), accelerator.allocate(size),
               accelerator.allocate(plan.shards_optimizer_state ? Bytes() : size)};
  }
}

std::vector<ops::ReduceInputs> ReduceScatter::reduce_bucket(GradBucketImpl& grad_bucket,
                                                            const plan::Bucket& bucket) {
  if (grad_bucket.get_communication_dtype()) {
    Buffers& buffers = buffers_.at(call_count_++ % kMaxInFlight);
    // At world size 1 a send buffer is required only if the hook casts the gradients.
    if (*grad_bucket.get_communication_dtype() != grad_bucket.get_gradient_dtype() &&
        buffers.send_buffer.size() == Bytes()) {
      buffers.send_buffer = accelerator_.allocate(get_max_bucket_size(plan_));
    }
    std::vector<ops::ReduceInputs> inputs =
        scatter_partitions(grad_bucket, bucket, *grad_bucket.get_communication_dtype(), buffers);
    if (plan_.shards_optimizer_state || bucket.group_info.world_size == 1) return inputs;
    return all_gather_sums(grad_bucket, bucket, std::move(inputs), buffers);
  }

  const TensorView average = grad_bucket.buffer().values;
  std::vector<ops::ReduceInputs> inputs;
  inputs.reserve(bucket.shard_slices.size());
  for (const plan::Slice& slice : bucket.shard_slices) {
    const Elements offset = grad_bucket.find_entry(slice.parameter).offset + slice.parameter_offset;
    inputs.push_back({.dtype = average.dtype,
                      .local = average.slice(offset, 0).data,
                      .scale = static_cast<float>(bucket.group_info.world_size)});
  }
  return inputs;
}

// An empty result represents zeros.
ConstTensorView ReduceScatter::find_gradient(const GradBucketImpl& grad_bucket,
                                             const plan::Slice& slice) {
  const ConstTensorView full_gradient = grad_bucket.find_entry(slice.parameter).gradient;
  return full_gradient.empty() ? full_gradient
                               : full_gradient.slice(slice.parameter_offset, slice.numel);
}

std::vector<ops::ReduceInputs> ReduceScatter::scatter_partitions(GradBucketImpl& grad_bucket,
                                                                 const plan::Bucket& bucket,
                                                                 DType communication_dtype,
                                                                 const Buffers& buffers) {
  const auto [kind, rank, world_size] = bucket.group_info;
  const bool needs_cast = communication_dtype != grad_bucket.get_gradient_dtype();
  const auto get_partition = [&](const accelerator::Buffer& buffer, int owner) {
    return TensorView{buffer.get_bytes().data(), bucket.numel, communication_dtype}.slice(
        bucket.partition_numel * owner, bucket.partition_numel);
  };

  // A partition that is a single slice and needs no cast is sent in place. Any other is packed into
  // the send buffer. Padding is sent but never read.
  std::vector<comm::SendRecvBuffers> peer_buffers(world_size);
  ops::ConversionBatch conversions;
  for (int peer = 0; peer < world_size; ++peer) {
    if (peer == rank && !needs_cast) continue;
    const TensorView packed = get_partition(buffers.send_buffer, peer);
    peer_buffers[peer].send = packed.get_bytes();
    if (peer != rank) {
      peer_buffers[peer].receive = get_partition(buffers.receive_buffer, peer).get_bytes();
    }
    for (const plan::Slice& slice : bucket.get_partition_slices(peer)) {
      const ConstTensorView source = find_gradient(grad_bucket, slice);
      if (source.numel == bucket.partition_numel && !needs_cast) {
        peer_buffers[peer].send = source.get_bytes();
      } else {
        conversions.add(source, packed.slice(slice.offset, slice.numel));
      }
    }
  }
  conversions.enqueue(grad_bucket.get_kernels(), grad_bucket.stream());
  grad_bucket.get_process_group().all_to_all(grad_bucket.stream(), grad_bucket.get_label(),
                                             std::move(peer_buffers));

  std::vector<ops::ReduceInputs> inputs;
  for (const plan::Slice& slice : bucket.get_partition_slices(rank)) {
    inputs.push_back(
        {.dtype = communication_dtype,
         .local = needs_cast ? get_partition(buffers.send_buffer, rank).slice(slice.offset, 0).data
                             : find_gradient(grad_bucket, slice).data,
         .local_index = rank,
         .input_count = world_size,
         .received = world_size > 1
                         ? get_partition(buffers.receive_buffer, 0).slice(slice.offset, 0).data
                         : nullptr,
         .stride = get_size_in_bytes(bucket.partition_numel, communication_dtype)});
  }
  return inputs;
}

// At stage 0 the shard is the full bucket, so each rank sums its partition and all-gathers the
// result. Sums are sent in fp32. If the hook compresses, means are sent in the communication dtype
// instead, because they cannot overflow.
std::vector<ops::ReduceInputs> ReduceScatter::all_gather_sums(GradBucketImpl& grad_bucket,
                                                              const plan::Bucket& bucket,
                                                              std::vector<ops::ReduceInputs> inputs,
                                                              const Buffers& buffers) {
  const float divisor =
      grad_bucket.is_compressed() ? static_cast<float>(bucket.group_info.world_size) : 1;
  const TensorView sums = {buffers.sum_buffer.get_bytes().data(), bucket.numel,
                           grad_bucket.is_compressed()
                               ? grad_bucket.get_communication_dtype().value_or(bucket.dtype)
                               : DType::kFloat32};
  const Elements local_offset = bucket.get_partition(bucket.group_info.rank).offset;
  std::vector<ops::AccumulateJob> jobs;
  for (const plan::Slice& slice : bucket.get_partition_slices(bucket.group_info.rank)) {
    jobs.push_back({.inputs = inputs[jobs.size()],
                    .divisor = divisor,
                    .result = sums.slice(local_offset + slice.offset, slice.numel)});
  }
  grad_bucket.get_kernels().accumulate(grad_bucket.stream(), std::move(jobs));
  grad_bucket.get_process_group().all_gather(grad_bucket.stream(), grad_bucket.get_label(),
                                             sums.get_bytes());

  inputs.clear();
  for (const plan::Slice& slice : bucket.shard_slices) {
    inputs.push_back(
        {.dtype = sums.dtype, .local = sums.slice(slice.offset, 0).data, .scale = divisor});
  }
  return inputs;
}

}  // namespace shardline::reducer
