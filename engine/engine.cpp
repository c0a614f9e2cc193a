#include "engine/engine.h"

#include "engine/runtime/engine_impl.h"

namespace shardline {

Engine::Engine(Model model, const Config& config, Resources resources) {
  runtime::start_runtime(config, resources, [&] {
    impl_ = std::make_unique<runtime::EngineImpl>(std::move(model), config, resources);
  });
}

Engine::Engine(Engine&&) noexcept = default;

Engine::~Engine() {
  // A forked child has neither the threads nor the pinned memory, so it leaks the state.
  if (impl_ && impl_->context.is_forked_child()) std::ignore = impl_.release();
}

runtime::EngineImpl& runtime::get_impl(const Engine& engine) {
  return *engine.impl_;
}

const Model& Engine::get_model() const {
  return impl_->context.plan.model;
}

const Config& Engine::get_config() const {
  return impl_->context.config;
}

accelerator::Accelerator& Engine::get_accelerator() const {
  return *impl_->context.accelerator;
}

int Engine::rank() const {
  return impl_->context.communicator.get_rank();
}

int Engine::ranks() const {
  return impl_->context.communicator.get_world_size();
}

void Engine::initialize(int unit, std::span<const ConstTensorView> values) {
  impl_->context.run_or_abort([&] { impl_->initializer.initialize_unit(unit, values); });
}

void Engine::initialize_parameter(int parameter, ConstTensorView values) {
  impl_->context.run_or_abort([&] {
    impl_->initializer.check_parameter_values(parameter, values);
    if (impl_->step_executor.get_step_count() > 0) {
      throw UsageError(
          "initialize_parameter() was called for '{}' after the first step. Acquire its unit and "
          "write to the weight instead.",
          get_model().parameters[parameter].name);
    }
    if (values.empty()) return;
    impl_->pending_save.finish();
    impl_->initializer.initialize_parameter(parameter, values);
    impl_->write_tracker.clear_mark(parameter);
  });
}

void Engine::acquire(int unit, Purpose purpose) {
  impl_->context.run_or_abort([&] {
    impl_->initializer.check_initialized(unit);
    const auto span = impl_->context.profiler.start_span("acquire", get_model().units[unit]);
    impl_->components.parameter_coordinator.acquire(unit, purpose);
  });
}

void Engine::release(int unit) {
  impl_->context.run_or_abort([&] {
    impl_->initializer.check_unit_index(unit);
    const auto span = impl_->context.profiler.start_span("release", get_model().units[unit]);
    runtime::Components& components = impl_->components;
    if (components.parameter_coordinator.release(unit) == Purpose::kBackward) {
      components.reducer.end_unit_backward(unit);
    }
  });
}

void Engine::end_unit_backward(int unit) {
  impl_->context.run_or_abort([&] {
    impl_->initializer.check_unit_index(unit);
    runtime::Components& components = impl_->components;
    if (components.parameter_coordinator.end_unit_backward(unit)) {
      components.reducer.end_unit_backward(unit);
    }
  });
}

Weight Engine::weight(int parameter) const {
  impl_->check_acquired(impl_->context.plan.get_parameter(parameter).unit);
  return impl_->components.parameter_coordinator.get_weight(parameter);
}

std::span<const std::int64_t> Engine::get_local_shape(int parameter) const {
  std::ignore = impl_->context.plan.get_parameter(parameter);  // Validates the index.
  return impl_->context.plan.parameter_layouts[parameter].local_shape;
}

void Engine::broadcast_weights(int unit) {
  impl_->context.run_or_abort([&] {
    impl_->check_acquired(unit);
    impl_->components.parameter_coordinator.broadcast_unit(unit);
  });
}

void Engine::mark_written(std::span<const int> parameters) {
  impl_->context.run_or_abort([&] { impl_->write_tracker.mark_written(parameters); });
}

void Engine::verify_replicas() {
  impl_->context.run_or_abort([&] { impl_->write_tracker.verify_replicas(); });
}

void Engine::gather_experts(int parameter, TensorView full_tensor) {
  impl_->context.run_or_abort([&] {
    impl_->check_acquired(impl_->context.plan.get_parameter(parameter).unit);
    impl_->expert_parallel.check_split_parameter(parameter, full_tensor);
    impl_->expert_parallel.gather_experts(parameter, full_tensor);
  });
}

void Engine::scatter_experts(int parameter, ConstTensorView full_tensor) {
  impl_->context.run_or_abort([&] {
    impl_->check_acquired(impl_->context.plan.get_parameter(parameter).unit);
    impl_->expert_parallel.check_split_parameter(parameter, full_tensor);
    impl_->expert_parallel.scatter_experts(parameter, full_tensor);
  });
}

std::vector<std::int64_t> Engine::exchange_counts(const std::string& label,
                                                  const std::vector<std::int64_t>& counts) {
  return impl_->context.run_or_abort(
      [&] { return impl_->expert_parallel.exchange_counts(label, counts); });
}

void Engine::exchange(const std::string& label, const std::vector<comm::SendRecvBuffers>& buffers) {
  impl_->context.run_or_abort([&] { impl_->expert_parallel.exchange(label, buffers); });
}

void Engine::register_comm_hook(std::shared_ptr<CommHook> hook) {
  impl_->context.run_or_abort(
      [&] { impl_->backward_executor.register_comm_hook(std::move(hook)); });
}

bool Engine::uses_loss_scaling() const {
  return impl_->components.optimizer.uses_loss_scaling();
}

double Engine::loss_scale() {
  return impl_->context.run_or_abort([&] { return impl_->components.optimizer.get_loss_scale(); });
}

void Engine::set_sync(bool sync) {
  impl_->backward_executor.set_sync(sync);
}

void Engine::add_gradient(int parameter, const Gradient& gradient) {
  impl_->context.run_or_abort([&] { impl_->backward_executor.add_gradient(parameter, gradient); });
}

void Engine::end_backward() {
  impl_->context.run_or_abort([&] { impl_->backward_executor.end_backward(); });
}

void Engine::abort_backward() {
  impl_->context.run_or_abort([&] { impl_->backward_executor.abort_backward(); });
}

void Engine::discard_gradients() {
  impl_->context.run_or_abort([&] { impl_->backward_executor.discard_gradients(); });
}

std::int64_t Engine::get_backward_count() const {
  return impl_->backward_executor.get_backward_count();
}

void Engine::average_gradient(int parameter, TensorView gradient) {
  impl_->context.run_or_abort([&] {
    impl_->context.check_not_in_backward("average_gradient()");
    impl_->components.gradient_averager.average_gradient(parameter, gradient);
  });
}

StepReport Engine::step(std::span<const Hyperparameters> groups) {
  const std::size_t group_count = impl_->context.plan.optimizer_specs.size();
  const std::vector defaults(group_count, get_config().optimizer.defaults);
  if (groups.empty()) groups = defaults;
  // Outside run_or_abort(), so that a ConfigError leaves the engine usable.
  for (std::size_t i = 0; i < groups.size(); ++i) {
    config::validate(groups[i], fmt::format("parameter group {}", i));
  }
  return impl_->context.run_or_abort([&] {
    if (groups.size() < group_count) {
      throw UsageError("The model has {} parameter groups, but step() was given {}.", group_count,
                       groups.size());
    }
    impl_->initializer.check_all_initialized();
    const std::int64_t backward_count = get_backward_count();
    StepReport report = impl_->step_executor.run_step(groups);
    impl_->cache_manager.record_step(backward_count);
    return report;
  });
}

void Engine::full_grad(int parameter, std::span<float> output) {
  impl_->context.run_or_abort([&] {
    impl_->initializer.check_initialized(impl_->context.plan.get_parameter(parameter).unit);
    impl_->full_tensor_reader.check_output(parameter, output);
    impl_->context.check_not_in_backward("full_grad()");
    impl_->context.check_gradients_complete();
    if (get_backward_count() == 0) {
      throw UsageError("There is no gradient. Call full_grad() between backward and step().");
    }
    impl_->full_tensor_reader.read_gradient(parameter, output);
  });
}

std::int64_t Engine::full_state(int parameter, const FullState& output) {
  return impl_->context.run_or_abort([&] {
    impl_->initializer.check_initialized(impl_->context.plan.get_parameter(parameter).unit);
    for (const auto values : {output.master, output.exp_avg, output.exp_avg_sq}) {
      impl_->full_tensor_reader.check_output(parameter, values);
    }
    impl_->context.check_not_in_backward("full_state()");
    return impl_->full_tensor_reader.read_state(parameter, output.master,
                                                std::array{output.exp_avg, output.exp_avg_sq});
  });
}

checkpoint::SaveHandle Engine::save(const std::filesystem::path& directory,
                                    const checkpoint::SaveOptions& options) {
  return impl_->context.run_or_abort([&] { return impl_->checkpointer.save(directory, options); });
}

checkpoint::LoadReport Engine::load(const std::filesystem::path& directory,
                                    const checkpoint::LoadOptions& options) {
  return impl_->checkpointer.load(directory, options);
}

void Engine::export_model(const std::filesystem::path& directory, std::optional<DType> dtype,
                          const checkpoint::SaveOptions& options) {
  impl_->context.run_or_abort([&] { impl_->checkpointer.export_model(directory, dtype, options); });
}

void Engine::set_device_memory(const config::MemoryBudget& budget) {
  Config config = get_config();
  if (config.offload.device_memory) config.offload.device_memory = budget;
  config::validate(config);
  impl_->context.run_or_abort([&] {
    if (impl_->context.get_state() != runtime::EngineState::kIdle || get_backward_count() > 0) {
      throw UsageError(
          "set_device_memory() was called while a step has gradients. Call it after step().");
    }
    impl_->cache_manager.set_budget(budget);
  });
}

void Engine::synchronize() {
  impl_->context.run_or_abort(
      [&] { runtime::synchronize_components(impl_->context, impl_->components); });
}

Stats Engine::stats() {
  return impl_->context.run_or_abort([&] { return impl_->collect_stats(); });
}

}  // namespace shardline
