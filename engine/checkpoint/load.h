#pragma once

#include <memory>

#include "comm/collective_error_scope.h"
#include "engine/checkpoint/rank_state.h"
#include "engine/checkpoint/shard_reader.h"

namespace shardline::checkpoint {

// The phases of one load. All ranks call the methods in the order of their declarations, with no
// asynchronous work pending. Each throws CheckpointError on all ranks or on none.
class LoadTransaction {
 public:
  // Performs every validation that does not read the shards, and does not modify `engine`. The
  // units of the parameters that keep their live weights must be set in `initialized_units`.
  LoadTransaction(EngineView& engine, const Path& directory, const LoadOptions& options,
                  const std::vector<bool>& initialized_units);

  const LoadReport& get_report() const { return report_; }

  // Overwrites the shards and the hook's state, and sets the counters and `has_master` in `engine`.
  void read_states();
  // Both require a checkpoint with `backward_count` > 0, and rescale its gradients to `loss_scale`.
  // read_reduced_gradients() writes the gradient buffers and sets `engine.gradients`.
  // read_unreduced_gradients() may add to the gradient accumulator, so call it after that has been
  // restored.
  void read_reduced_gradients(double loss_scale);
  void read_unreduced_gradients(double loss_scale);

 private:
  void open_checkpoint(const Path& directory);
  void read_attachments(int saved_rank);
  void schedule_gradient_reads();
  void verify_live_weights(const Path& directory, const std::vector<bool>& initialized_units);
  void for_each_bucket(const std::function<accelerator::Event(int bucket)>& enqueue_bucket);
  std::vector<plan::Slice> list_local_gradients(int bucket_group) const;
  double get_gradient_scale(double loss_scale) const;

  EngineView& engine_;
  const plan::Plan& plan_;
  const LoadOptions& options_;
  comm::CollectiveErrorScope error_scope_;
  std::unique_ptr<CheckpointIndex> checkpoint_index_;
  std::unique_ptr<FileReader> reader_;
  std::vector<ParameterSource> sources_;
  std::unique_ptr<ShardReader> shard_reader_;
  std::unique_ptr<RankStateReader> rank_state_reader_;
  std::vector<CommHook::State> hook_states_;
  std::vector<CommHook::State> pending_hook_states_;
  LoadReport report_;
};

}  // namespace shardline::checkpoint
