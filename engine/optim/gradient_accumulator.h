#pragma once

#include <optional>
#include <vector>

#include "comm/communicator.h"
#include "engine/offload/tile_store.h"
#include "ops/kernels.h"

namespace shardline::optim {

// This rank's shards of the step's gradient: the sum over backward passes and ranks, divided by the
// world size, also for expert parameters.
//
// BufferKind::kGradient always stores that gradient rounded to the parameter's dtype, and its
// squares are summed as it is written. For 16-bit parameters, BufferKind::kGradientAccumulator
// stores the undivided fp32 sum as soon as rounding would lose precision that a later backward pass
// could need.
class GradientAccumulator {
 public:
  GradientAccumulator(const plan::Plan& plan, accelerator::Accelerator& accelerator,
                      ops::Kernels& kernels, offload::TileStore& tile_store,
                      const comm::Communicator& communicator);

  // While `expects_more_backward` is true, each backward pass is expected to be followed by another
  // in the same step.
  void set_expects_more_backward(bool expects_more_backward) {
    expects_more_backward_ = expects_more_backward;
  }

  // Implements reducer::Reducer::GradientSink.
  accelerator::Event add(int bucket_index, std::vector<ops::ReduceInputs> inputs,
                         const accelerator::Event& ready_event);

  bool is_bucket_empty(int bucket_index) const { return !buffer_kinds_[bucket_index]; }
  // By bucket: the buffer with the most precise value of the gradient, or nullopt if the bucket is
  // empty.
  const std::vector<std::optional<plan::BufferKind>>& get_buffer_kinds() const {
    return buffer_kinds_;
  }
  // Call it after a checkpoint load has written the buffer `kind` of an empty bucket.
  void restore_bucket(int bucket_index, plan::BufferKind kind);

  // Enqueues the sum of squares of the full gradient on the communicator's device stream, and
  // returns its address in device memory. It is a collective.
  const double* enqueue_sum_of_squares();

  void clear();

 private:
  bool needs_fp32_accumulator(int bucket_index) const;
  // Adds `inputs` and makes `kind` the most precise buffer of the bucket. BufferKind::kGradient
  // receives the sum divided by `divisor`.
  accelerator::Event accumulate_bucket(int bucket_index, plan::BufferKind kind, float divisor,
                                       std::vector<ops::ReduceInputs> inputs,
                                       const accelerator::Event& ready_event);

  const plan::Plan& plan_;
  ops::Kernels& kernels_;
  offload::TileStore& tile_store_;
  const comm::Communicator& communicator_;
  std::vector<std::optional<plan::BufferKind>> buffer_kinds_;
  bool expects_more_backward_ = false;
  accelerator::Event last_add_event_;

  // Sums of squares in device memory. Each is a reduction of the previous one.
  accelerator::Buffer block_squares_;
  accelerator::Buffer bucket_squares_;
  accelerator::Buffer rank_squares_;
  accelerator::Buffer total_squares_;
};

}  // namespace shardline::optim
