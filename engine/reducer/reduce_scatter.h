#pragma once

#include <array>
#include <vector>

#include "engine/reducer/cost.h"
#include "engine/reducer/grad_bucket_impl.h"

namespace shardline::reducer {

// Sends each partition of a bucket's gradients to the rank that owns it.
//
// The collective is an all-to-all: each rank receives its peers' unreduced partitions, and sums
// them locally in fp32 and in rank order. So 16-bit gradients are sent in 16 bits, with no
// intermediate rounding.
class ReduceScatter {
 public:
  // The result of reduce_bucket() remains valid until this many further calls have been made.
  static constexpr std::size_t kMaxInFlight = kMaxPendingReductions;

  ReduceScatter(const plan::Plan& plan, accelerator::Accelerator& accelerator);

  // Returns the reduction inputs for each of `bucket.shard_slices`. `bucket` is a member of the
  // bucket group of `grad_bucket`, whose hook must have finished. Enqueues the all-to-all if the
  // hook has called use_reduce_scatter(). The local partition is copied only if it must be cast.
  std::vector<ops::ReduceInputs> reduce_bucket(GradBucketImpl& grad_bucket,
                                               const plan::Bucket& bucket);

 private:
  struct Buffers {
    accelerator::Buffer send_buffer;
    accelerator::Buffer receive_buffer;
    accelerator::Buffer sum_buffer;
  };

  static ConstTensorView find_gradient(const GradBucketImpl& grad_bucket, const plan::Slice& slice);
  static std::vector<ops::ReduceInputs> scatter_partitions(GradBucketImpl& grad_bucket,
                                                           const plan::Bucket& bucket,
                                                           DType communication_dtype,
                                                           const Buffers& buffers);
  static std::vector<ops::ReduceInputs> all_gather_sums(GradBucketImpl& grad_bucket,
                                                        const plan::Bucket& bucket,
                                                        std::vector<ops::ReduceInputs> inputs,
                                                        const Buffers& buffers);

  const plan::Plan& plan_;
  accelerator::Accelerator& accelerator_;
  std::array<Buffers, kMaxInFlight> buffers_;
  std::size_t call_count_ = 0;
};

}  // namespace shardline::reducer
