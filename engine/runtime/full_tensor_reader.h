#pragma once

#include "engine/runtime/write_tracker.h"

namespace shardline::runtime {

// Reassembles a parameter's gradient or optimizer state from the shards of all ranks, as fp32 in
// host memory. The parameter's unit must be initialized. See Engine::full_grad() and
// Engine::full_state().
class FullTensorReader {
 public:
  FullTensorReader(RuntimeContext& context, Components& components, WriteTracker& write_tracker)
      : context_(context),
        plan_(context.plan),
        components_(components),
        write_tracker_(write_tracker) {}

  // Throws UsageError unless `parameter` is trainable and `output` has its size.
  void check_output(int parameter, std::span<float> output) const;

  // Both are collectives, and require that check for each output.
  void read_gradient(int parameter, std::span<float> output);
  // `slots` has an output for each state slot. Returns the parameter's update count.
  std::int64_t read_state(int parameter, std::span<float> master,
                          std::span<const std::span<float>> slots);

 private:
  using Outputs = std::vector<std::pair<plan::BufferKind, std::span<float>>>;

  void gather_outputs(int parameter, std::string_view description, const Outputs& outputs);
  void read_local_slices(int parameter, const Outputs& outputs);
  void all_gather_slices(int parameter, const std::string& label, std::span<float> output);

  RuntimeContext& context_;
  const plan::Plan& plan_;
  Components& components_;
  WriteTracker& write_tracker_;
};

}  // namespace shardline::runtime
