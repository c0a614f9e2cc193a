#pragma once

#include "comm/device_mesh.h"
#include "engine/checkpoint/format/manifest.h"
#include "engine/checkpoint/io/staging.h"
#include "engine/optim/shard_accessor.h"
#include "engine/reducer/reducer.h"

namespace shardline::checkpoint {

// The gradients of the step in progress.
struct GradientState {
  std::int64_t backward_count = 0;  // If it is zero, the vectors are empty.
  // By parameter: whether any rank that holds it has a gradient for it.
  std::vector<std::uint8_t> has_gradient;
  // See GradientAccumulator::get_buffer_kinds().
  std::vector<std::optional<plan::BufferKind>> buffer_kinds;
  // By bucket group: whether any rank has a local sum. See Reducer::get_or_create_local_sum().
  std::vector<std::uint8_t> has_local_sum;
};

// A WeightVerifier allocates these on first use. The engine owns them, so that only its caller's
// thread frees device memory.
struct ChecksumBuffers {
  accelerator::Buffer device;
  accelerator::Buffer host;
};

// The engine state that a save reads and a load writes. Every function that takes an EngineView is
// a collective. A CheckpointError, or an exception from a callback, is thrown on all ranks or on
// none.
struct EngineView {
  const plan::Plan& plan;
  const comm::DeviceMesh& mesh;
  accelerator::Accelerator& accelerator;
  ops::Kernels& kernels;
  const ops::cpu::ThreadPool& thread_pool;
  offload::TileStore& tile_store;
  optim::ShardAccessor& shard_accessor;
  reducer::Reducer& reducer;
  StagingBuffers staging;
  ChecksumBuffers& checksum_buffers;

  TrainingCounters counters;
  std::vector<std::int64_t> parameter_step_counts;  // By parameter.
  // By parameter: whether this rank's kMaster buffer is valid. If not, the master equals the
  // weight.
  std::vector<bool> has_master;
  GradientState gradients;
};

// Returns the range of the shard of `bucket` that this rank saves. It is only this rank's
// partition, even at stage 0, where the shard is the full bucket.
inline Range get_saved_range(const plan::Bucket& bucket) {
  const Elements begin =
      std::min(bucket.get_partition(bucket.group_info.rank).offset - bucket.shard.offset,
               bucket.shard.numel);
  return {begin, std::min(bucket.partition_numel, bucket.shard.numel - begin)};
}

// Returns the range of `slice` in its full parameter, which includes the experts of all ranks.
inline Range get_parameter_range(const plan::Plan& plan, const plan::Slice& slice) {
  return {plan.parameter_layouts[slice.parameter].full_offset + slice.parameter_offset,
          slice.numel};
}

void export_model(const EngineView& engine, const std::filesystem::path& directory,
                  std::optional<DType> dtype, const SaveOptions& options);

}  // namespace shardline::checkpoint
