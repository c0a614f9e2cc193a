#pragma once

#include "engine/runtime/expert_parallel.h"
#include "engine/runtime/shard_initializer.h"

namespace shardline::runtime {

// Sets the initial weights and masters, and records which units have them.
class ParameterInitializer {
 public:
  ParameterInitializer(RuntimeContext& context, Components& components,
                       ExpertParallel& expert_parallel);

  // See Engine::initialize().
  void initialize_unit(int unit, std::span<const ConstTensorView> values);
  // Throws UsageError unless the parameter's unit is initialized and `values` has the parameter's
  // size.
  void check_parameter_values(int parameter, ConstTensorView values) const;
  // Requires that check, and that no save is using Components::file_staging.
  void initialize_parameter(int parameter, ConstTensorView values);

  const std::vector<bool>& get_initialized_units() const { return is_unit_initialized_; }

  // Each throws UsageError if its condition does not hold, or that of an earlier one.
  void check_unit_index(int unit) const;
  void check_initialized(int unit) const;
  void check_all_initialized() const;

 private:
  void initialize_masters(int unit, std::span<const ConstTensorView> values);
  ShardInitializer create_shard_initializer() const;

  RuntimeContext& context_;
  const plan::Plan& plan_;
  Components& components_;
  ExpertParallel& expert_parallel_;
  std::vector<std::vector<int>> unit_parameters_;  // By unit.
  std::vector<bool> is_unit_initialized_;
};

}  // namespace shardline::runtime
