#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "comm/communicator.h"
#include "engine/optim/cpu_update.h"
#include "engine/optim/loss_scaler.h"
#include "engine/optim/step_result.h"
#include "engine/optim/update_balancer.h"
#include "engine/zero/weight_checksums.h"
#include "ops/kernels.h"

namespace shardline::optim {

// Applies Adam to this rank's shards. State in device memory is updated on the device, and
// offloaded state on the CPU. Of the state in RAM, a GPU updates the fraction that UpdateBalancer
// selects.
//
// A step is prepare_update(), then enqueue_update(). At first only the device knows whether the
// step is skipped, so the counters are advanced when they are next read.
class Optimizer {
 public:
  Optimizer(const plan::Plan& plan, const config::Config& config,
            accelerator::Accelerator& accelerator, ops::Kernels& kernels,
            offload::TileStore& tile_store, CpuUpdate& cpu_update,
            zero::WeightChecksums& weight_checksums, const comm::Communicator& communicator);

  // `has_gradient` is non-zero for each parameter that has a gradient on any rank. `sum_of_squares`
  // points to device memory. Blocks for the gradient norm if the optimizer state is offloaded.
  std::shared_ptr<StepResult> prepare_update(std::span<const config::Hyperparameters> groups,
                                             std::span<const std::uint8_t> has_gradient,
                                             const double* sum_of_squares);
  // Enqueues the update of all buckets, in forward order.
  void enqueue_update();

  // Returns the fraction of the elements with offloaded, uncached state that the device updated
  // last.
  double get_streamed_fraction() const { return streamed_fraction_; }

  // Starts to read the state that the next update needs first.
  void prefetch_state();

  bool uses_loss_scaling() const { return loss_scaler_.is_enabled(); }
  // The non-const methods below may block for the previous step's gradient norm, to advance the
  // counters.
  double get_loss_scale();
  std::int64_t get_update_count();
  const std::vector<std::int64_t>& get_parameter_step_counts();  // By parameter.
  const LossScaler& get_loss_scaler();

  // By parameter: whether this rank's master buffer is valid. If not, the master equals the weight.
  // An update sets the flag.
  const std::vector<bool>& get_master_flags();
  void set_has_master(int parameter, bool has_master);

  // Restores the state from a checkpoint. If `loss_scale_state` is nullopt, the loss scale is
  // unchanged.
  void restore_state(std::int64_t update_count, std::vector<std::int64_t> parameter_step_counts,
                     std::vector<bool> has_master,
                     const std::optional<LossScaler::State>& loss_scale_state);

 private:
  // Kernel arguments in device memory, and the pinned buffer from which they are copied.
  struct DeviceTable {
    accelerator::Buffer pinned;
    accelerator::Buffer device;
  };

  void apply_detected_writes();
  bool is_being_saved(int bucket) const;
  void finalize_previous_step();
  void launch_or_replay(std::unique_ptr<accelerator::Graph>& graph, accelerator::Stream& stream,
                        const std::function<void(accelerator::Stream&)>& work);
  void update_on_device(std::span<const int> buckets, offload::BufferAccess access,
                        bool is_captured);

  const plan::Plan& plan_;
  const config::Config& config_;
  accelerator::Accelerator& accelerator_;
  ops::Kernels& kernels_;
  offload::TileStore& tile_store_;
  CpuUpdate& cpu_update_;
  zero::WeightChecksums& weight_checksums_;
  const comm::Communicator& communicator_;

  UpdateBalancer update_balancer_;
  LossScaler loss_scaler_;
  std::int64_t update_count_ = 0;
  std::vector<std::int64_t> parameter_step_counts_;
  std::vector<bool> has_master_;

  double streamed_fraction_ = 0;
  std::vector<int> update_order_;  // The buckets that this rank updates.

  std::unique_ptr<accelerator::Graph> clip_graph_;
  std::unique_ptr<accelerator::Graph> update_graph_;
  DeviceTable scaling_table_;
  DeviceTable scalars_table_;
  accelerator::Buffer grad_norm_result_;
  std::shared_ptr<accelerator::Buffer> host_grad_norm_result_;

  std::shared_ptr<UpdateStep> step_;
  std::shared_ptr<StepResult> pending_result_;
  // Also completes after all work that the caller enqueued before the step.
  accelerator::Event grad_norm_event_;
  accelerator::Event update_event_;  // Of the last kernel that reads the tables.
};

}  // namespace shardline::optim
