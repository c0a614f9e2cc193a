#pragma once

#include "engine/runtime/components.h"

namespace shardline::runtime {

// Changes the contents of the device cache between steps: when its budget changes, and after the
// first step that accumulates gradients, which the planner cannot predict. Neither call is a
// collective.
class CacheManager {
 public:
  CacheManager(RuntimeContext& context, Components& components);

  // See Engine::set_device_memory().
  void set_budget(const config::MemoryBudget& budget);
  // Call it after a step of `backward_count` backward passes.
  void record_step(std::int64_t backward_count);

 private:
  // Returns false, and keeps the previous contents, if device memory runs out.
  bool try_update_cache(Bytes budget);

  RuntimeContext& context_;
  Components& components_;
  Bytes budget_;
  bool accumulates_gradients_;
};

}  // namespace shardline::runtime
