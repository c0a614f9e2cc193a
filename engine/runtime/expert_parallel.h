#pragma once

#include "engine/runtime/components.h"

namespace shardline::runtime {

// The collectives of the expert-parallel group. See the Engine methods of the same names.
class ExpertParallel {
 public:
  ExpertParallel(RuntimeContext& context, Components& components)
      : context_(context), components_(components) {}

  std::vector<std::int64_t> exchange_counts(const std::string& label,
                                            const std::vector<std::int64_t>& counts);
  void exchange(const std::string& label, std::vector<comm::SendRecvBuffers> buffers);

  // Throws UsageError unless `parameter` is split and has the size of `full_tensor`.
  void check_split_parameter(int parameter, ConstTensorView full_tensor) const;
  // Both require that check, and that the parameter's unit is acquired.
  void gather_experts(int parameter, TensorView full_tensor);
  void scatter_experts(int parameter, ConstTensorView full_tensor);

 private:
  RuntimeContext& context_;
  Components& components_;
};

}  // namespace shardline::runtime
