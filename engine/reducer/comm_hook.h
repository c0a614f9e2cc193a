#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/reducer/grad_bucket.h"

namespace shardline {

// A communication hook, as in PyTorch's DDP: computes the average over the ranks of the gradients
// in a GradBucket.
//
// Ownership: register_comm_hook() shares ownership of the hook.
// Ordering:  reduce() is called for the same buckets in the same order on all ranks.
// Threads:   all methods are called on the thread that calls the engine.
// Failure:   an exception from a hook aborts the engine, and every later engine call throws.
class CommHook {
 public:
  // One tensor of the hook's state for one parameter. Checkpoints save and load it.
  struct State {
    int parameter;  // An index into Model::parameters.
    std::string name;
    std::span<float> values;  // Owned by the hook, in device memory or pinned host memory.
    // Whether `values` has one value per element of the parameter. When a checkpoint is loaded at a
    // different world size, an elementwise state becomes the mean over the saved ranks. Any other
    // state becomes that of the first saved rank, or zero.
    bool elementwise;
  };

  // The argument of settle().
  struct Progress {
    // By parameter: nonzero if the optimizer applied the gradient that was reduced since the last
    // settle(). Empty if it applied none, as after a skipped step. Valid only during the call.
    std::span<const std::uint8_t> applied;
    std::int64_t updates = 0;  // The number of optimizer updates so far.
    double loss_scale = 1;     // The loss scale of the next gradients.
  };

  virtual ~CommHook() = default;

  // Enqueues the reduction of `bucket` on bucket.stream(). See GradBucket for how to return the
  // result.
  virtual void reduce(GradBucket& bucket) = 0;

  // Returns true if the result of reduce() is guaranteed to be bitwise identical on all ranks.
  // Otherwise, at stage 0, the engine compares the results of the ranks.
  virtual bool ranks_agree() const { return false; }

  // Returns true if the hook is stateful and requires calls to settle(). On a GPU, Engine::step()
  // then blocks until the gradient norm is known.
  virtual bool keeps_state() const { return false; }
  // Commits or discards the state changes that reduce() has made since the last call. If
  // keeps_state(), it is called at the start of training, after each step, and when gradients are
  // discarded.
  virtual void settle(const Progress& /*progress*/) {}
  // Returns the state as of the last settle(). Its values are valid once GradBucket::stream() is
  // idle.
  virtual std::vector<State> state() { return {}; }
  // Returns the states that reduce() has changed since the last settle(). Called to save a
  // checkpoint during gradient accumulation.
  virtual std::vector<State> get_pending_state() { return {}; }
  // Marks `committed_state`, an entry of state(), as changed, and returns the memory for its
  // pending values. Called to load a checkpoint that was saved during gradient accumulation.
  virtual std::span<float> create_pending_state(const State& /*committed_state*/) { return {}; }
  // Returns the total bytes of state copied from RAM to a GPU. The same amount is copied back.
  virtual Bytes get_staged_bytes() const { return {}; }
};

}  // namespace shardline
