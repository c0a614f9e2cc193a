#include "engine/plan/planner.h"

#include <cmath>
#include <set>

#include <fmt/ranges.h>

#include "base/error.h"
#include "engine/plan/device_placement.h"

namespace shardline::plan {
namespace {

void validate_model(const Model& model) {
  std::set<std::string_view> names;
  for (const Parameter& parameter : model.parameters) {
    if (!names.insert(parameter.name).second) {
      throw UsageError("Two parameters are named '{}'. List a tied weight once.", parameter.name);
    }
    if (parameter.unit < 0 || parameter.unit >= std::ssize(model.units)) {
      throw UsageError("Parameter '{}' is in unit {}, but the model has {} units.", parameter.name,
                       parameter.unit, model.units.size());
    }
    if (parameter.group.value_or(0) < 0) {
      throw UsageError(
          "Parameter '{}' has a negative group ({}). Use std::nullopt for a frozen parameter.",
          parameter.name, *parameter.group);
    }
    double numel = 1;
    for (const std::int64_t extent : parameter.shape) numel *= extent < 0 ? NAN : double(extent);
    if (!(numel < 0x1p56)) {
      throw UsageError(
          "Parameter '{}' has the invalid shape {}: dimensions must be non-negative, and their "
          "product less than 2^56.",
          parameter.name, parameter.shape);
    }
  }
}

void validate_experts(const Model& model, int expert_parallel_size, int world_size) {
  if (world_size % expert_parallel_size != 0) {
    throw ConfigError(
        "experts.parallel_size is {}, but it must divide the number of ranks, which is {}.",
        expert_parallel_size, world_size);
  }
  bool has_experts = false;
  for (const Parameter& parameter : model.parameters) {
    has_experts |= parameter.spread != Spread::kShared;
    const std::int64_t expert_count = parameter.shape.empty() ? 1 : parameter.shape[0];
    if (parameter.spread == Spread::kSplit && expert_count % expert_parallel_size != 0) {
      throw ConfigError(
          "experts.parallel_size is {}, but it must divide the number of experts in '{}', which "
          "is {}.",
          expert_parallel_size, parameter.name, expert_count);
    }
  }
  if (expert_parallel_size > 1 && !has_experts) {
    throw ConfigError(
        "experts.parallel_size is {}, but no experts were found in this model. Remove it, or name "
        "the parameters of your own expert layer in experts.local_parameters.",
        expert_parallel_size);
  }
}

void validate_quantized_state(const Plan& plan) {
  for (std::size_t index = 0; index < plan.parameter_layouts.size(); ++index) {
    const Parameter& parameter = plan.model.parameters[index];
    const Elements numel = plan.parameter_layouts[index].numel;
    if (!parameter.group || parameter.spread == Spread::kShared || numel % ops::kBlockNumel == 0) {
      continue;
    }
    if (std::ranges::none_of(plan.optimizer_specs[*parameter.group].state_slots,
                             &StateSlot::is_quantized)) {
      continue;
    }
    throw ConfigError(
        "optimizer.moments is int8, whose blocks of {} cannot span ranks, but each rank has {} "
        "elements of '{}'. Use fp32 moments, or another experts.parallel_size.",
        ops::kBlockNumel, numel, parameter.name);
  }
}

// The layout does not separate parameter groups, so the groups in one bucket must have equal specs.
void assign_state_slots(Plan& plan, bool allows_gradient_log) {
  for (Bucket& bucket : plan.buckets) {
    const OptimizerSpec* spec = nullptr;
    for (const Slice& slice : bucket.slices) {
      const std::optional<int> group = plan.model.parameters[slice.parameter].group;
      if (!group) continue;
      SHARDLINE_CHECK(spec == nullptr || *spec == plan.optimizer_specs[*group]);
      spec = &plan.optimizer_specs[*group];
    }
    if (spec == nullptr) continue;
    SHARDLINE_CHECK(spec->state_slots.size() <= kStateSlotKinds.size());
    bucket.state_slots = spec->state_slots;
    // Logging an fp32 gradient saves too little I/O.
    bucket.allows_gradient_log =
        allows_gradient_log && spec->supports_gradient_log && bucket.dtype != DType::kFloat32;
  }
}

}  // namespace

Plan create_plan(Model model, const config::Config& config, const Machine& machine,
                 std::vector<OptimizerSpec> optimizer_specs, std::span<const LayerCost> layers) {
  validate_model(model);
  validate_experts(model, config.experts.parallel_size, machine.world_size);
  SHARDLINE_CHECK(std::ssize(optimizer_specs) >= count_parameter_groups(model));
  for (Parameter& parameter : model.parameters) {
    if (config.experts.parallel_size == 1) parameter.spread = Spread::kShared;
    if (!parameter.keeps_dtype) parameter.dtype = config.precision.value_or(parameter.dtype);
  }
  Plan plan = {.model = std::move(model),
               .machine = machine,
               .expert_parallel_size = config.experts.parallel_size,
               .hook = config.reducer.hook,
               .optimizer_specs = std::move(optimizer_specs),
               .shards_optimizer_state = config.zero.stage >= 1,
               .shards_gradients = config.zero.stage >= 2,
               .shards_weights = config.zero.stage >= 3};
  compute_layout(plan, config.reducer.bucket_size);
  validate_quantized_state(plan);
  assign_state_slots(plan, config.offload.gradient_log);
  assign_tiers(plan, config, layers);
  assign_device_cache(plan, plan.accumulates_first_backward_in_fp32(false));
  return plan;
}

}  // namespace shardline::plan
