#pragma once

#include "engine/runtime/components.h"

namespace shardline::runtime {

// Invalidates the masters of weights that the caller has written, and compares the replicas.
// zero::WeightChecksums detects the writes, and this class adds the marks of
// Engine::mark_written().
class WriteTracker {
 public:
  WriteTracker(RuntimeContext& context, Components& components)
      : context_(context), components_(components), marks_(context.plan.model.parameters.size()) {}

  void mark_written(std::span<const int> parameters);
  void clear_mark(int parameter) { marks_[parameter] = 0; }
  void clear_marks();
  // By parameter: the marks of this rank that have not been applied.
  const std::vector<std::uint8_t>& get_marks() const { return marks_; }
  // Invalidates the marked masters, and clears the marks. `reduced_marks` is get_marks(), reduced
  // over the ranks.
  void apply_marks(std::span<const std::uint8_t> reduced_marks);

  // Both are collectives, and throw UsageError on all ranks if replicas differ.
  void verify_replicas();
  // Returns, by parameter, whether the master buffer matches the weight. If `parameter` is set,
  // only its entry is meaningful. It must follow ParameterCoordinator::end_pass().
  std::vector<bool> find_valid_masters(const std::string& label, std::optional<int> parameter = {});

 private:
  RuntimeContext& context_;
  Components& components_;
  std::vector<std::uint8_t> marks_;
};

}  // namespace shardline::runtime
