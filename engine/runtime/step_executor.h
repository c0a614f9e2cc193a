#pragma once

#include "engine/optim/skipped_step_monitor.h"
#include "engine/runtime/backward_executor.h"
#include "engine/runtime/pending_save.h"
#include "engine/runtime/write_tracker.h"

namespace shardline::runtime {

// Runs Engine::step(), and counts the steps.
class StepExecutor {
 public:
  StepExecutor(RuntimeContext& context, Components& components, BackwardExecutor& backward_executor,
               WriteTracker& write_tracker, PendingSave& pending_save,
               optim::SkippedStepMonitor::WarningHandler on_warning);

  // `groups` must be valid, with an entry for each parameter group.
  StepReport run_step(std::span<const Hyperparameters> groups);

  // Includes skipped steps.
  std::int64_t get_step_count() const { return step_count_; }
  // For a load. It also resets the count of consecutive skipped steps.
  void restore_step_count(std::int64_t step_count);

 private:
  // What the ranks agree on at the start of a step. Each flag is set if it is set on any rank.
  struct StepFlags {
    std::vector<std::uint8_t> has_gradient;  // By parameter.
    std::vector<std::uint8_t> write_marks;   // By parameter.
    std::vector<std::uint8_t> is_unsharded;  // By unit.
    bool waits_for_grad_norm;
    bool waits_for_replica_check;
    bool has_failed_save;
  };

  StepFlags all_reduce_step_flags(std::span<const Hyperparameters> groups) const;
  bool should_wait_for_replica_check() const;
  std::shared_ptr<optim::StepResult> prepare_update(std::span<const Hyperparameters> groups,
                                                    const StepFlags& flags);
  bool is_grad_norm_on_host() const;
  void check_skipped_steps();

  RuntimeContext& context_;
  Components& components_;
  BackwardExecutor& backward_executor_;
  WriteTracker& write_tracker_;
  PendingSave& pending_save_;
  optim::SkippedStepMonitor skipped_step_monitor_;
  std::int64_t step_count_ = 0;
};

}  // namespace shardline::runtime
