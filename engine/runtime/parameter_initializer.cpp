#include "engine/runtime/parameter_initializer.h"

#include <algorithm>

#include "ops/conversions.h"

namespace shardline::runtime {

using comm::ProcessGroupKind;
using plan::BufferKind;

ParameterInitializer::ParameterInitializer(RuntimeContext& context, Components& components,
                                           ExpertParallel& expert_parallel)
    : context_(context),
      plan_(context.plan),
      components_(components),
      expert_parallel_(expert_parallel),
      unit_parameters_(plan_.units.size()),
      is_unit_initialized_(plan_.units.size()) {
  for (int p = 0; p < std::ssize(plan_.model.parameters); ++p) {
    unit_parameters_[plan_.model.parameters[p].unit].push_back(p);
  }
}

void ParameterInitializer::initialize_unit(int unit, std::span<const ConstTensorView> values) {
  check_unit_index(unit);
  const std::string& name = plan_.model.units[unit];
  const std::vector<int>& parameters = unit_parameters_[unit];
  if (!values.empty() && values.size() != parameters.size()) {
    throw UsageError("Unit '{}' needs {} tensors, one for each of its parameters, but got {}.",
                     name, parameters.size(), values.size());
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Parameter& metadata = plan_.model.parameters[parameters[i]];
    const Elements numel = plan::compute_numel(metadata.shape);
    if (values[i].numel != numel) {
      throw UsageError(
          "Unit '{}' needs {} tensors, in the order of its parameters. For '{}', expected {} "
          "elements, got {}.",
          name, parameters.size(), metadata.name, numel, values[i].numel);
    }
  }
  if (is_unit_initialized_[unit]) {
    throw UsageError(
        "Unit '{}' is already initialized. To change its weights, acquire it and write to them.",
        name);
  }
  is_unit_initialized_[unit] = true;

  const auto is_unspecified = [](const auto& view) {
    return view.data == nullptr && view.numel > 0;
  };
  const bool has_values = plan_.get_group_info(ProcessGroupKind::kExpertDataParallel).rank == 0 &&
                          !std::ranges::all_of(values, is_unspecified);
  const std::string label = fmt::format("initializing unit '{}'", name);
  if (plan_.shards_weights && context_.communicator.all_reduce_max(
                                  label, {static_cast<std::uint8_t>(has_values)})[0] == 0) {
    return;
  }

  zero::ParameterCoordinator& coordinator = components_.parameter_coordinator;
  coordinator.acquire_uninitialized(unit);
  ops::ConversionBatch conversions;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& metadata = plan_.model.parameters[parameters[i]];
    const ConstTensorView value = values.empty() ? ConstTensorView() : values[i];
    if (metadata.spread == Spread::kSplit) {
      expert_parallel_.scatter_experts(parameters[i], value);
    } else if (plan_.get_group_info(metadata.get_process_group_kind()).rank == 0 &&
               value.data != nullptr) {
      conversions.add(value, coordinator.get_weight(parameters[i]).values);
    }
  }
  conversions.enqueue(*context_.kernels, context_.accelerator->get_current_stream());
  coordinator.broadcast_unit(unit);
  coordinator.release(unit);
  initialize_masters(unit, values);
}

// A master is needed only where `values` was rounded to another dtype.
void ParameterInitializer::initialize_masters(int unit, std::span<const ConstTensorView> values) {
  const std::vector<int>& parameters = unit_parameters_[unit];
  if (std::ranges::none_of(parameters, [&](int p) { return plan_.has_master_buffer(p); })) return;
  const auto get_source_group = [&](int p) -> const comm::Communicator& {
    return plan_.model.parameters[p].spread == Spread::kLocal
               ? context_.mesh[ProcessGroupKind::kExpertDataParallel]
               : context_.communicator;
  };

  std::vector<std::uint8_t> needs_master(plan_.parameter_layouts.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const int p = parameters[i];
    const bool is_cast =
        values[i].data != nullptr && values[i].dtype != plan_.model.parameters[p].dtype;
    if (is_cast && plan_.has_master_buffer(p) && get_source_group(p).get_rank() == 0) {
      needs_master[p] = 1;
    }
  }
  needs_master = context_.all_reduce_parameter_flags(
      fmt::format("initializing the masters of unit '{}'", plan_.model.units[unit]), needs_master);

  ShardInitializer initializer = create_shard_initializer();
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const int p = parameters[i];
    if (needs_master[p] == 0) continue;
    initializer.broadcast_master(p, values.empty() ? ConstTensorView() : values[i],
                                 get_source_group(p));
    components_.optimizer.set_has_master(p, true);
  }
}

void ParameterInitializer::check_parameter_values(int parameter, ConstTensorView values) const {
  const Parameter& metadata = plan_.get_parameter(parameter);
  check_initialized(metadata.unit);
  const Elements numel = plan::compute_numel(metadata.shape);
  if (values.numel != numel || (values.data == nullptr && numel > 0)) {
    throw UsageError("initialize_parameter() expected {} values for '{}', but got {}.", numel,
                     metadata.name, values.data == nullptr ? 0 : values.numel);
  }
}

void ParameterInitializer::initialize_parameter(int parameter, ConstTensorView values) {
  const Parameter& metadata = plan_.model.parameters[parameter];
  const Elements numel = plan_.parameter_layouts[parameter].numel;
  components_.parameter_coordinator.initialize_parameter(
      parameter, values.slice(plan_.get_local_offset(parameter), numel));

  const bool has_master = plan_.has_master_buffer(parameter) && values.dtype != metadata.dtype;
  plan::BufferKindSet kinds;
  if (plan_.shards_weights) kinds = {BufferKind::kWeight};
  if (has_master) kinds = kinds | plan::BufferKindSet{BufferKind::kMaster};
  if (!kinds.empty()) create_shard_initializer().write_shards(parameter, values, kinds);
  components_.optimizer.set_has_master(parameter, has_master);
}

ShardInitializer ParameterInitializer::create_shard_initializer() const {
  return {plan_, context_.accelerator->get_current_stream(), components_.shard_accessor,
          components_.file_staging.get_bytes()};
}

void ParameterInitializer::check_unit_index(int unit) const {
  if (unit < 0 || unit >= std::ssize(plan_.units)) {
    throw UsageError("There is no unit {}; the model has {}.", unit, plan_.units.size());
  }
}

void ParameterInitializer::check_initialized(int unit) const {
  check_unit_index(unit);
  if (!is_unit_initialized_[unit]) {
    throw UsageError("Unit '{}' has no weights yet. Call initialize() for each unit first.",
                     plan_.model.units[unit]);
  }
}

void ParameterInitializer::check_all_initialized() const {
  for (int unit = 0; unit < std::ssize(plan_.units); ++unit) check_initialized(unit);
}

}  // namespace shardline::runtime
