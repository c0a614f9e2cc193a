#pragma once

#include <sched.h>

#include <optional>

#include "base/bytes.h"

// The CPU and memory resources that are available to this process.
namespace shardline {

// Returns the minimum of the physical memory size and the cgroup memory limit.
Bytes get_host_memory_limit();

// Returns the cgroup's CPU quota divided by `local_world_size`, clamped between 1 and the number of
// CPUs in the calling thread's affinity mask.
int get_cpus_per_rank(int local_world_size);

// Binds the calling thread to the CPUs of NUMA node `node` and makes it prefer that node's memory,
// until destruction. Threads that it creates in the scope inherit both settings permanently. Does
// nothing if `node` is empty or if the thread's affinity mask contains no CPU of that node.
class NumaScope {
 public:
  explicit NumaScope(std::optional<int> node);
  NumaScope(const NumaScope&) = delete;
  NumaScope& operator=(const NumaScope&) = delete;
  ~NumaScope();

 private:
  std::optional<cpu_set_t> saved_affinity_;
  bool has_set_memory_policy_ = false;
};

}  // namespace shardline
