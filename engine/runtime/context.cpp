#include "engine/runtime/context.h"

#include <algorithm>

#include "accelerator/cpu/accelerator.h"
#include "accelerator/cuda/accelerator.h"
#include "base/hash.h"
#include "base/host.h"
#include "comm/rendezvous/environment.h"
#include "comm/traced_group.h"
#include "engine/runtime/planner.h"
#include "ops/cpu/kernels.h"
#include "ops/cuda/kernels.h"

namespace shardline::runtime {
namespace {

std::shared_ptr<accelerator::Accelerator> select_accelerator(const Resources& resources,
                                                             config::Device device) {
  if (!resources.accelerator && device == config::Device::kCuda) {
    const int gpu_count = std::max(1, accelerator::cuda::get_device_count());
    return accelerator::cuda::create_accelerator(resources.group->get_local_rank() % gpu_count);
  }
  auto selected =
      resources.accelerator ? resources.accelerator : accelerator::cpu::create_accelerator();
  if (device != config::Device::kAuto && to_string(device) != selected->get_name()) {
    throw ConfigError("device is {}, but the engine was given the accelerator {}. Set it to auto.",
                      to_string(device), selected->get_name());
  }
  return selected;
}

// Hashes the config keys that affect the collectives or the arithmetic.
std::uint64_t compute_config_fingerprint(const Config& config) {
  return compute_hash(config::to_yaml(
      {.zero = {.stage = config.zero.stage},
       .optimizer = {.type = config.optimizer.type, .moments = config.optimizer.moments},
       .schedule = config.schedule,
       .max_grad_norm = config.max_grad_norm,
       .loss_scale = config.loss_scale,
       .offload = {.parameters = config.offload.parameters},
       .reducer = config.reducer,
       .experts = {.parallel_size = config.experts.parallel_size}}));
}

plan::Plan create_verified_plan(Model model, const Config& config,
                                const comm::Communicator& communicator,
                                const accelerator::Accelerator& accelerator) {
  plan::Plan plan = create_plan(
      std::move(model), config,
      {communicator.get_rank(), communicator.get_world_size(), accelerator.shares_host_memory(),
       get_host_memory_limit() / communicator.host.group->get_local_world_size(),
       accelerator.get_total_memory()});
  const auto fingerprints = communicator.all_gather(
      "comparing plans",
      std::array{plan::compute_fingerprint(plan.model), compute_config_fingerprint(config)});
  for (int rank = 1; rank < communicator.get_world_size(); ++rank) {
    if (fingerprints[rank][0] != fingerprints[0][0]) {
      throw ConfigError(
          "Ranks 0 and {} have different models. Names, shapes, dtypes, units, groups and the "
          "choice of frozen parameters must be the same on all ranks.",
          rank);
    }
    if (fingerprints[rank][1] != fingerprints[0][1]) {
      throw ConfigError(
          "Ranks 0 and {} have different configs. These keys must be equal on all ranks: "
          "zero.stage, optimizer.type, optimizer.moments, schedule, max_grad_norm, loss_scale, "
          "offload.parameters, reducer and experts.parallel_size.",
          rank);
    }
  }
  return plan;
}

}  // namespace

RuntimeContext::RuntimeContext(Model model, Config engine_config, const Resources& resources)
    : config(std::move(engine_config)),
      accelerator(resources.accelerator),
      profiler(config.trace, resources.group->get_rank()),
      communicator(comm::create_communicator(
          profiler.is_tracing() ? comm::create_traced_group(resources.group, profiler)
                                : resources.group,
          accelerator, config.timeout)),
      plan(create_verified_plan(std::move(model), config, communicator, *accelerator)),
      mesh(communicator, plan.expert_parallel_size),
      thread_pool(config.threads.value_or(
          get_cpus_per_rank(communicator.host.group->get_local_world_size()))),
      kernels(accelerator->shares_host_memory() ? ops::cpu::create_kernels(thread_pool)
                                                : ops::cuda::create_kernels()) {}

void RuntimeContext::check_not_in_backward(std::string_view call) const {
  if (state_ == EngineState::kInBackward) {
    throw UsageError(
        "{} was called in the middle of a backward pass. Call it after the backward pass has "
        "ended.",
        call);
  }
}

void RuntimeContext::check_gradients_complete() const {
  if (state_ == EngineState::kBackwardAborted) {
    throw UsageError(
        "A backward pass raised an exception, so this step's gradients are incomplete. Discard "
        "them on all ranks: engine.optimizer.zero_grad() in Python, discard_gradients() in C++.");
  }
}

void RuntimeContext::drain() noexcept {
  communicator.synchronize_noexcept();
  if (tile_store_ != nullptr) tile_store_->drain();
}

std::vector<std::uint8_t> RuntimeContext::all_reduce_parameter_flags(
    const std::string& label, const std::vector<std::uint8_t>& flags, int row_count) const {
  std::vector<std::uint8_t> reduced = communicator.all_reduce_max(label, flags);
  const std::vector<Parameter>& parameters = plan.model.parameters;
  if (std::ranges::count(parameters, Spread::kLocal, &Parameter::spread) == 0) return reduced;
  const auto replica_flags =
      mesh[comm::ProcessGroupKind::kExpertDataParallel].all_reduce_max(label, flags);
  for (std::size_t i = 0; i < parameters.size() * row_count; ++i) {
    if (parameters[i % parameters.size()].spread == Spread::kLocal) reduced[i] = replica_flags[i];
  }
  return reduced;
}

void RuntimeContext::check_not_failed() const {
  if (is_forked_child())
    throw UsageError(
        "A forked process cannot use its parent's engine. Create an engine in the child process.");
  if (state_ == EngineState::kFailed) {
    throw Error("This engine stopped after an error, and its state is lost. The error: {}",
                failure_message_);
  }
}

void RuntimeContext::check_state_is_valid() const {
  if (state_ == EngineState::kLoadFailed) {
    throw UsageError(
        "A load failed after it had overwritten part of the state, so this engine has no usable "
        "state. Load another checkpoint.");
  }
  if (tile_store_ != nullptr) tile_store_->check_io_errors();
}

void RuntimeContext::abort_with_error(const std::exception& error) noexcept {
  state_ = EngineState::kFailed;
  failure_message_ = error.what();
  mesh.create_abort_callback()(failure_message_);
  drain();  // The caller may free its gradients during stack unwinding.
}

void start_runtime(const Config& config, Resources& resources,
                   const std::function<void()>& construct) {
  config::validate(config);
  if (!resources.group) resources.group = comm::create_group_from_environment(config.timeout);
  try {
    resources.accelerator = select_accelerator(resources, config.device);
    const NumaScope numa_scope(resources.accelerator->get_numa_node());
    construct();
  } catch (const ConfigError&) {
    throw;  // The other ranks probably throw it too, and an abort could replace it by a CommError.
  } catch (const std::exception& error) {
    resources.group->abort(error.what());
    throw;
  }
}

}  // namespace shardline::runtime
