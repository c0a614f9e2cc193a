#include "engine/optim/gradient_accumulator.h"

#include <algorithm>

namespace shardline::optim {
namespace {

using plan::BufferKind;

std::int64_t count_blocks(const plan::Bucket& bucket) {
  return ceil_div(bucket.shard.numel, ops::kBlockNumel);
}

std::int64_t count_max_blocks(const plan::Plan& plan) {
  std::int64_t max_block_count = 0;
  for (const plan::Bucket& bucket : plan.buckets) {
    max_block_count = std::max(max_block_count, count_blocks(bucket));
  }
  return max_block_count;
}

}  // namespace

GradientAccumulator::GradientAccumulator(const plan::Plan& plan,
                                         accelerator::Accelerator& accelerator,
                                         ops::Kernels& kernels, offload::TileStore& tile_store,
                                         const comm::Communicator& communicator)
    : plan_(plan),
      kernels_(kernels),
      tile_store_(tile_store),
      communicator_(communicator),
      buffer_kinds_(plan.buckets.size()),
      block_squares_(accelerator.allocate(size_of<double>(count_max_blocks(plan)))),
      bucket_squares_(accelerator.allocate(size_of<double>(std::ssize(plan.buckets)))),
      rank_squares_(accelerator.allocate(size_of<double>(communicator.get_world_size()))),
      total_squares_(accelerator.allocate(size_of<double>())) {
  clear();
  // If the owner's constructor throws, its destructor cannot drain the stream.
  communicator_.device.stream->synchronize();
}

bool GradientAccumulator::needs_fp32_accumulator(int bucket_index) const {
  if (plan_.buckets[bucket_index].dtype == DType::kFloat32) return false;
  return !is_bucket_empty(bucket_index) ||
         plan_.accumulates_first_backward_in_fp32(expects_more_backward_);
}

accelerator::Event GradientAccumulator::add(int bucket_index, std::vector<ops::ReduceInputs> inputs,
                                            const accelerator::Event& ready_event) {
  return accumulate_bucket(bucket_index,
                           needs_fp32_accumulator(bucket_index) ? BufferKind::kGradientAccumulator
                                                                : BufferKind::kGradient,
                           static_cast<float>(communicator_.get_world_size()), std::move(inputs),
                           ready_event);
}

// Accumulating empty inputs recomputes the sum of squares and, if `kind` is the fp32 accumulator,
// the rounded gradient.
void GradientAccumulator::restore_bucket(int bucket_index, BufferKind kind) {
  buffer_kinds_[bucket_index] = kind;
  const float divisor = kind == BufferKind::kGradientAccumulator
                            ? static_cast<float>(communicator_.get_world_size())
                            : 1;
  accumulate_bucket(bucket_index, kind, divisor,
                    std::vector<ops::ReduceInputs>(plan_.buckets[bucket_index].shard_slices.size()),
                    communicator_.device.stream->record_event());
}

accelerator::Event GradientAccumulator::accumulate_bucket(int bucket_index, BufferKind kind,
                                                          float divisor,
                                                          std::vector<ops::ReduceInputs> inputs,
                                                          const accelerator::Event& ready_event) {
  const plan::Bucket& bucket = plan_.buckets[bucket_index];
  const bool uses_accumulator = kind == BufferKind::kGradientAccumulator;
  const std::optional<BufferKind> previous_kind = std::exchange(buffer_kinds_[bucket_index], kind);

  offload::BufferAccess access = {.stores = {BufferKind::kGradient, kind}};
  if (previous_kind) access.loads = {*previous_kind};

  const auto launch_kernels = [&](accelerator::Stream& stream,
                                  std::span<const offload::BufferAddresses> addresses) {
    const offload::BufferAddresses& shard_addresses = addresses[0];
    const TensorView gradient = {shard_addresses[BufferKind::kGradient], bucket.shard.numel,
                                 bucket.dtype};
    const TensorView accumulator = {shard_addresses[BufferKind::kGradientAccumulator],
                                    bucket.shard.numel, DType::kFloat32};
    const std::span<double> block_squares = block_squares_.as<double>().first(count_blocks(bucket));
    std::vector<ops::AccumulateJob> jobs;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const auto& [parameter, parameter_offset, offset, numel] = bucket.shard_slices[i];
      ops::AccumulateJob& job = jobs.emplace_back();
      job.inputs = inputs[i];
      job.divisor = divisor;
      job.result = gradient.slice(offset, numel);
      job.block_square_sums = &block_squares[offset / ops::kBlockNumel];
      if (uses_accumulator) job.accumulator = accumulator.slice(offset, numel).as<float>();
      if (previous_kind == BufferKind::kGradient) {
        job.previous = job.result;
        job.previous_scale = job.divisor;
      }
      if (previous_kind == BufferKind::kGradientAccumulator) {
        job.previous = accumulator.slice(offset, numel);
      }
    }
    kernels_.accumulate(stream, std::move(jobs));
    // If the bucket is replicated over its process group, only rank 0 of the group adds it to the
    // norm.
    if (plan_.shards_optimizer_state || bucket.group_info.rank == 0) {
      kernels_.sum(stream, block_squares, &bucket_squares_.as<double>()[bucket_index]);
    }
  };
  return last_add_event_ =
             tile_store_.run_on_device({&bucket_index, 1}, access, ready_event, launch_kernels);
}

const double* GradientAccumulator::enqueue_sum_of_squares() {
  accelerator::Stream& stream = *communicator_.device.stream;
  const std::span<double> rank_squares = rank_squares_.as<double>();
  stream.wait_event(last_add_event_);
  kernels_.sum(stream, bucket_squares_.as<double>(), &rank_squares[communicator_.get_rank()]);
  communicator_.device.group->all_gather(stream, "all-gathering the gradient norm",
                                         rank_squares_.get_bytes());
  kernels_.sum(stream, rank_squares, total_squares_.as<double>().data());
  return total_squares_.as<double>().data();
}

void GradientAccumulator::clear() {
  std::ranges::fill(buffer_kinds_, std::nullopt);
  communicator_.device.stream->wait_event(last_add_event_);
  communicator_.device.stream->fill_zero(bucket_squares_.get_bytes());
}

}  // namespace shardline::optim
