#pragma once

#include "engine/checkpoint/load.h"
#include "engine/runtime/components.h"

namespace shardline::runtime {

// Runs the backward passes of one step: it passes gradients to the reducer, counts the passes, and
// makes the transitions among kIdle, kInBackward and kBackwardAborted. See the Engine methods of
// the same names.
class BackwardExecutor {
 public:
  BackwardExecutor(RuntimeContext& context, Components& components);

  void register_comm_hook(std::shared_ptr<CommHook> hook);
  void set_sync(bool sync);
  void add_gradient(int parameter, const Gradient& gradient);
  void end_backward();
  void abort_backward();
  void discard_gradients();

  // Starts the next step's gradient, without notifying the comm hook. The gradient buffers remain
  // valid for the current step's update.
  void clear_gradients();
  // Calls CommHook::settle(), if the hook keeps state. See CommHook::Progress for `applied`.
  void notify_comm_hook(std::span<const std::uint8_t> applied = {});

  std::int64_t get_backward_count() const { return backward_count_; }
  // By parameter: whether this rank has added a gradient in this step.
  const std::vector<std::uint8_t>& get_gradient_flags() const { return has_gradient_; }

  // Collectives for a checkpoint inside an accumulation window. restore_gradients() must follow
  // clear_gradients().
  checkpoint::GradientState get_gradient_state();
  void restore_gradients(checkpoint::LoadTransaction& load, const checkpoint::EngineView& view);

 private:
  RuntimeContext& context_;
  Components& components_;
  std::vector<std::uint8_t> has_gradient_;
  std::int64_t backward_count_ = 0;
};

}  // namespace shardline::runtime
