#include "engine/optim/optimizer.h"

#include <algorithm>

#include "engine/optim/adam.h"
#include "engine/optim/lr_schedule.h"
#include "engine/plan/device_placement.h"

namespace shardline::optim {

Optimizer::Optimizer(const plan::Plan& plan, const config::Config& config,
                     accelerator::Accelerator& accelerator, ops::Kernels& kernels,
                     offload::TileStore& tile_store, CpuUpdate& cpu_update,
                     zero::WeightChecksums& weight_checksums,
                     const comm::Communicator& communicator)
    : plan_(plan),
      config_(config),
      accelerator_(accelerator),
      kernels_(kernels),
      tile_store_(tile_store),
      cpu_update_(cpu_update),
      weight_checksums_(weight_checksums),
      communicator_(communicator),
      update_balancer_(accelerator, plan.device_update_fraction,
                       !plan.streams_updates || config.offload.device_update_fraction),
      loss_scaler_(config.loss_scale, plan.model),
      parameter_step_counts_(plan.model.parameters.size()),
      has_master_(plan.model.parameters.size()),
      grad_norm_result_(accelerator.allocate(size_of<ops::GradNormResult>())),
      host_grad_norm_result_(std::make_shared<accelerator::Buffer>(
          accelerator.allocate_pinned(size_of<ops::GradNormResult>(), kDiskAlignment))) {
  const auto allocate_table = [&](Bytes size) {
    return DeviceTable{accelerator.allocate_pinned(size, kDiskAlignment),
                       accelerator.allocate(size)};
  };
  scaling_table_ = allocate_table(size_of<ops::GradScaleOptions>());
  scalars_table_ = allocate_table(size_of<ops::AdamScalars>(std::ssize(parameter_step_counts_)));
  for (const plan::Unit& unit : plan.units) {
    std::ranges::copy_if(unit.buckets, std::back_inserter(update_order_), [&](int bucket) {
      return plan.buckets[bucket].trainable && plan.buckets[bucket].shard.numel > 0;
    });
  }
}

std::shared_ptr<StepResult> Optimizer::prepare_update(
    std::span<const config::Hyperparameters> groups, std::span<const std::uint8_t> has_gradient,
    const double* sum_of_squares) {
  // Also waits for the previous step's copies from the pinned tables, which are overwritten below.
  finalize_previous_step();
  const double lr_multiplier = compute_lr_multiplier(config_.schedule, update_count_);
  const bool is_decoupled = config_.optimizer.type == config::OptimizerType::kAdamW;
  step_ = std::make_shared<UpdateStep>(
      UpdateStep{update_count_, std::vector<ops::AdamScalars>(parameter_step_counts_.size()),
                 parameter_step_counts_, has_master_});
  for (std::size_t parameter = 0; parameter < parameter_step_counts_.size(); ++parameter) {
    if (has_gradient[parameter] == 0) continue;
    const auto& [lr, betas, eps, weight_decay] =
        groups[plan_.model.parameters[parameter].group.value_or(0)];
    step_->scalars[parameter] = ops::compute_adam_scalars(
        {lr * lr_multiplier, betas[0], betas[1], eps, weight_decay, is_decoupled},
        parameter_step_counts_[parameter] + 1);
    step_->scalars[parameter].ignores_master = !has_master_[parameter];
  }
  std::ranges::copy(step_->scalars, scalars_table_.pinned.as<ops::AdamScalars>().begin());
  scaling_table_.pinned.as<ops::GradScaleOptions>()[0] = {loss_scaler_.get_scale(),
                                                          config_.max_grad_norm.value_or(INFINITY)};

  accelerator::Stream& stream = *communicator_.device.stream;
  stream.wait_event(update_event_);
  stream.wait_event(accelerator_.get_current_stream().record_event());
  launch_or_replay(clip_graph_, stream, [&](accelerator::Stream& target) {
    for (const DeviceTable* table : {&scaling_table_, &scalars_table_}) {
      target.copy(table->pinned.get_bytes(), table->device.get_bytes());
    }
    kernels_.compute_clip_coefficient(target, sum_of_squares,
                                      scaling_table_.device.as<ops::GradScaleOptions>().data(),
                                      grad_norm_result_.as<ops::GradNormResult>().data());
  });
  weight_checksums_.enqueue_step_comparison(scalars_table_.device.as<ops::AdamScalars>().data(),
                                            grad_norm_result_.as<ops::GradNormResult>().data());
  stream.copy(grad_norm_result_.get_bytes(), host_grad_norm_result_->get_bytes());
  grad_norm_event_ = stream.record_event();

  const double lr = (groups.empty() ? config_.optimizer.defaults : groups[0]).lr * lr_multiplier;
  pending_result_ = std::make_shared<StepResult>(lr, loss_scaler_.get_scale(), grad_norm_event_,
                                                 host_grad_norm_result_);
  if (config_.offload.optimizer != Tier::kDevice) {
    step_->grad_norm_result = pending_result_->wait_for_grad_norm();
    apply_detected_writes();
  }
  return pending_result_;
}

// For the CPU update. The comparison kernel has done the same for the device's table.
void Optimizer::apply_detected_writes() {
  for (int parameter = 0; parameter < std::ssize(step_->scalars); ++parameter) {
    if (!weight_checksums_.is_written(parameter)) continue;
    step_->scalars[parameter].ignores_master = true;
    for (const int bucket : plan_.parameter_layouts[parameter].buckets) {
      cpu_update_.invalidate_host_copy(bucket);
    }
  }
}

void Optimizer::enqueue_update() {
  const config::Offload& offload = config_.offload;
  // A captured graph must launch the same kernels in every step, so it covers all buckets, and
  // AdamScalars::is_active disables unused parameters.
  if (config_.graphs && offload.optimizer == Tier::kDevice && offload.parameters == Tier::kDevice) {
    return update_on_device(update_order_,
                            {kUpdateInputs | plan::kOptimizerStateKinds, kUpdateOutputs}, true);
  }

  const auto start_time = UpdateBalancer::Clock::now();
  const std::vector<bool> is_streamed =
      plan::select_streamed_buckets(plan_, update_balancer_.select_fraction());
  // The first update loads no state, and one that waits for a save is slower than the others.
  const bool is_representative =
      step_->index > 0 &&
      std::ranges::none_of(update_order_, [&](int b) { return is_being_saved(b); });
  UpdateBalancer::Work cpu_work;
  UpdateBalancer::Work streamed_work;
  for (const int b : update_order_) {
    const plan::Bucket& bucket = plan_.buckets[b];
    const std::optional<offload::BufferAccess> access =
        step_->get_buffer_access(bucket.shard_slices);
    if (!access) continue;
    // A streamed update could wait for an asynchronous save only by blocking this thread.
    const bool is_update_streamed = is_streamed[b] && !is_being_saved(b);
    if (!is_update_streamed && bucket.get_state_tier() != Tier::kDevice) {
      // prepare_update() has already waited for `grad_norm_event_`.
      cpu_work = {cpu_work.numel + bucket.shard.numel, cpu_update_.update_shard(b, step_)};
      continue;
    }
    cpu_update_.invalidate_host_copy(b);
    update_on_device({&b, 1}, *access, false);
    if (is_update_streamed) {
      streamed_work = {streamed_work.numel + bucket.shard.numel,
                       tile_store_.get_last_use(b, plan::BufferKind::kState0)};
    }
  }
  cpu_update_.end_prefetch();

  streamed_fraction_ =
      static_cast<double>(streamed_work.numel) /
      static_cast<double>(std::max<Elements>(1, streamed_work.numel + cpu_work.numel));
  if (is_representative) update_balancer_.measure_update(start_time, cpu_work, streamed_work);
}

bool Optimizer::is_being_saved(int bucket) const {
  return std::ranges::any_of(plan::kBufferKinds, [&](plan::BufferKind kind) {
    return !tile_store_.get_last_read(bucket, kind).is_done();
  });
}

void Optimizer::prefetch_state() {
  if (config_.offload.optimizer == Tier::kNvme && get_update_count() > 0) {
    cpu_update_.prefetch_state(update_order_);
  }
}

void Optimizer::launch_or_replay(std::unique_ptr<accelerator::Graph>& graph,
                                 accelerator::Stream& stream,
                                 const std::function<void(accelerator::Stream&)>& work) {
  if (!config_.graphs) return work(stream);
  if (!graph) {
    graph = accelerator_.create_graph();
    graph->capture(work);
  }
  graph->replay(stream);
}

void Optimizer::update_on_device(std::span<const int> buckets, offload::BufferAccess access,
                                 bool is_captured) {
  const auto run_update = [&](accelerator::Stream& stream,
                              std::span<const offload::BufferAddresses> addresses) {
    const auto launch_kernels = [&](accelerator::Stream& target) {
      for (std::size_t i = 0; i < buckets.size(); ++i) {
        const plan::Bucket& bucket = plan_.buckets[buckets[i]];
        std::vector<ops::AdamJob> jobs;
        for (const plan::Slice& slice : bucket.shard_slices) {
          jobs.push_back(create_adam_job(bucket, slice,
                                         offload::get_slice_addresses(bucket, slice, addresses[i]),
                                         scalars_table_.device.as<ops::AdamScalars>().data(),
                                         grad_norm_result_.as<ops::GradNormResult>().data()));
        }
        kernels_.apply_adam(target, std::move(jobs));
      }
    };
    is_captured ? launch_or_replay(update_graph_, stream, launch_kernels) : launch_kernels(stream);
  };
  update_event_ = tile_store_.run_on_device(buckets, access, grad_norm_event_, run_update);
}

void Optimizer::finalize_previous_step() {
  if (!pending_result_) return;
  const bool found_inf = pending_result_->wait_for_grad_norm().found_inf;
  const bool replicas_differ = pending_result_->wait_for_grad_norm().replicas_differ;
  pending_result_.reset();
  if (replicas_differ) return;  // Not an overflow: WeightChecksums throws an error for it.
  loss_scaler_.update_scale(found_inf);
  if (found_inf) return;
  ++update_count_;
  for (std::size_t parameter = 0; parameter < parameter_step_counts_.size(); ++parameter) {
    if (!step_->scalars[parameter].is_active) continue;
    ++parameter_step_counts_[parameter];
    has_master_[parameter] = plan_.has_master_buffer(static_cast<int>(parameter));
  }
}

double Optimizer::get_loss_scale() {
  if (uses_loss_scaling()) finalize_previous_step();
  return loss_scaler_.get_scale();
}

std::int64_t Optimizer::get_update_count() {
  finalize_previous_step();
  return update_count_;
}

const std::vector<std::int64_t>& Optimizer::get_parameter_step_counts() {
  finalize_previous_step();
  return parameter_step_counts_;
}

const LossScaler& Optimizer::get_loss_scaler() {
  finalize_previous_step();
  return loss_scaler_;
}

const std::vector<bool>& Optimizer::get_master_flags() {
  finalize_previous_step();
  return has_master_;
}

void Optimizer::set_has_master(int parameter, bool has_master) {
  finalize_previous_step();
  has_master_[parameter] = has_master;
}

void Optimizer::restore_state(std::int64_t update_count,
                              std::vector<std::int64_t> parameter_step_counts,
                              std::vector<bool> has_master,
                              const std::optional<LossScaler::State>& loss_scale_state) {
  finalize_previous_step();
  update_count_ = update_count;
  parameter_step_counts_ = std::move(parameter_step_counts);
  has_master_ = std::move(has_master);
  if (loss_scale_state) loss_scaler_.restore_state(*loss_scale_state);
}

}  // namespace shardline::optim
