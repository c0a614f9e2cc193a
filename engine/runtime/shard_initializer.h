#pragma once

#include <string>

#include "comm/device_mesh.h"
#include "engine/optim/shard_accessor.h"

namespace shardline::runtime {

// Streams a parameter's initial values from device memory into this rank's shards, on any tier,
// through a fixed amount of pinned memory. Each call blocks until it no longer needs `values`.
//
// `values` has the parameter's Parameter::shape, so it includes all experts for Spread::kSplit. It
// may have any dtype.
class ShardInitializer {
 public:
  ShardInitializer(const plan::Plan& plan, accelerator::Stream& caller_stream,
                   optim::ShardAccessor& shard_accessor, ByteSpan staging);

  // Writes `kinds`, which are BufferKind::kWeight, BufferKind::kMaster or both. Not a collective.
  void write_shards(int parameter, ConstTensorView values, plan::BufferKindSet kinds);

  // Writes the master from the `values` of rank 0 of `communicator`. It is a collective.
  void broadcast_master(int parameter, ConstTensorView values,
                        const comm::Communicator& communicator);

 private:
  ConstTensorView download_chunk(ConstTensorView values);
  void write_chunk(int parameter, Elements offset, ConstTensorView chunk,
                   plan::BufferKindSet kinds);

  const plan::Plan& plan_;
  accelerator::Stream& caller_stream_;
  optim::ShardAccessor& shard_accessor_;
  Elements chunk_numel_;
  std::span<float> download_buffer_;  // In the dtype of `values`.
  std::span<float> fp32_buffer_;
  // Receives the rounded weights that ops::cpu::write_master() also outputs.
  std::span<float> rounded_buffer_;
};

}  // namespace shardline::runtime
