#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "base/profiler.h"
#include "comm/device_mesh.h"
#include "engine/reducer/comm_hook.h"
#include "engine/reducer/reduce_scatter.h"
#include "ops/cpu/thread_pool.h"

namespace shardline::reducer {

// Collects gradients into bucket groups, and passes each group to the comm hook, overlapped with
// backward.
//
// Gradients may be added in any order, any number of times or not at all, and differently on each
// rank. Collectives are still launched in the same order on all ranks: in plan order as the bucket
// groups become ready or, if Plan::reduces_by_unit(), in end_unit_backward(). Gradients that are
// added after their group was reduced go into a second round, whose bucket groups the ranks agree
// on in end_backward().
//
// Multiple unreduced gradients of one parameter are accumulated in a local fp32 sum, which is sent
// in fp32.
class Reducer {
 public:
  // Consumes `inputs`, which has one entry for each shard slice of `bucket` and is valid once
  // `ready_event` has completed. Each entry adds up to the sum over the bucket's process group.
  // Returns an event that completes when `inputs` is no longer read.
  using GradientSink = std::function<accelerator::Event(
      int bucket, std::vector<ops::ReduceInputs> inputs, const accelerator::Event& ready_event)>;

  struct Context {
    accelerator::Accelerator& accelerator;
    ops::Kernels& kernels;
    const ops::cpu::ThreadPool& thread_pool;
    const comm::DeviceMesh& mesh;
    Profiler& profiler;
  };

  Reducer(const plan::Plan& plan, const Context& context, GradientSink sink);

  CommHook& get_hook() const { return *hook_; }
  // Throws UsageError if `hook` is null, or if a hook other than the default is already registered
  // or configured.
  void set_hook(std::shared_ptr<CommHook> hook);

  // While `is_deferred` and can_defer(), gradients are accumulated locally without communication.
  void set_deferred(bool is_deferred);

  // Throws UsageError unless `parameter` is trainable and `gradient` has its dtype and numel.
  void validate_gradient(int parameter, const Gradient& gradient) const;
  void add_gradient(int parameter, const Gradient& gradient);
  void end_unit_backward(int unit);
  void end_backward();

  // Aborts a backward pass that raised an exception. Launches no new reduction.
  void abort_backward();

  // Reduces the gradients of deferred backward passes.
  void flush();
  // Discards all unreduced gradients.
  void discard_gradients();

  // For checkpoints, between backward passes. The local sum of `bucket_group` is the fp32 gradient
  // that deferred backward passes have accumulated on this rank, in device memory.
  bool has_local_sum(int bucket_group) const { return bucket_groups_[bucket_group].has_local_sum; }
  // A new local sum is zero-filled. All ranks must call this for the same bucket groups.
  std::span<float> get_or_create_local_sum(int bucket_group);
  bool can_defer() const { return !plan_.shards_gradients && communicator_.get_world_size() > 1; }

 private:
  struct BucketGroupState {
    std::vector<Gradient> pending_gradients;  // By slice.
    std::size_t ready_count = 0;
    accelerator::Buffer local_sum;
    bool has_local_sum = false;  // Whether `local_sum` has valid contents.
    accelerator::Event reduced_event;
  };
  // Owns the memory that the reduction of one bucket group reads.
  struct GradientPayload {
    std::vector<Gradient> gradients;
    accelerator::Buffer local_sum;  // Set if the next backward pass does not reuse it.
    std::optional<GradBucketImpl> bucket;
  };
  struct PendingReduction {
    int bucket;
    std::shared_ptr<GradientPayload> payload;
    accelerator::Event received_event;
    accelerator::Event done_event;
  };

  TensorView ensure_local_sum(int bucket_group);
  void add_to_local_sum(int bucket_group, std::size_t slice_index, ConstTensorView values);
  std::vector<Gradient> take_pending_gradients(int bucket_group);
  void launch_reduction(int bucket_group, bool use_local_sum);
  void finish_pending_hook();
  void launch_next_reduction();
  void launch_unreduced_groups();
  void order_caller_after_reductions(std::size_t max_pending_count);
  void reset_backward_state();

  const plan::Plan& plan_;
  Context context_;
  const comm::Communicator& communicator_;
  GradientSink sink_;
  ReduceScatter reduce_scatter_;
  std::vector<Workspace> workspaces_;
  std::shared_ptr<CommHook> hook_;
  bool has_custom_hook_;

  std::vector<BucketGroupState> bucket_groups_;
  // Set from the call of CommHook::reduce() until the result has been passed to `sink_`.
  std::shared_ptr<GradientPayload> hook_payload_;
  std::deque<PendingReduction> pending_reductions_;
  std::size_t launch_count_ = 0;
  int next_bucket_group_ = 0;  // The next bucket group to reduce in the first round.
  bool is_deferring_ = false;
  // Whether a deferred backward pass has left unreduced gradients. Equal on all ranks.
  bool has_deferred_gradients_ = false;
  std::int64_t backward_number_ = 1;
};

}  // namespace shardline::reducer
