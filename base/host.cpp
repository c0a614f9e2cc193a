#include "base/host.h"

#include <numa.h>
#include <numaif.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

namespace shardline {
namespace {

namespace fs = std::filesystem;

// Returns the directories of the process's cgroups and of their ancestors, any of which may set a
// limit.
std::vector<fs::path> get_cgroup_directories() {
  std::vector<fs::path> directories;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(memberships, id, ':') &&
                                          std::getline(memberships, controllers, ':') &&
                                          std::getline(memberships, path);) {
    directories.push_back(fs::path("/sys/fs/cgroup") / controllers);
    for (const fs::path& component : fs::path(path).relative_path()) {
      directories.push_back(directories.back() / component);
    }
  }
  return directories;
}

cpu_set_t get_cpu_affinity() {
  cpu_set_t cpus{};
  sched_getaffinity(0, sizeof cpus, &cpus);
  return cpus;
}

}  // namespace

Bytes get_host_memory_limit() {
  std::int64_t limit = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const fs::path& directory : get_cgroup_directories()) {
    for (const char* file_name : {"memory.max", "memory.limit_in_bytes"}) {
      if (std::int64_t value = 0; std::ifstream(directory / file_name) >> value) {
        limit = std::min(limit, value);
      }
    }
  }
  return Bytes(limit);
}

int get_cpus_per_rank(int local_world_size) {
  std::int64_t cpu_count = sysconf(_SC_NPROCESSORS_ONLN);
  for (const fs::path& directory : get_cgroup_directories()) {
    std::int64_t quota = 0;
    std::int64_t period = 0;
    std::ifstream(directory / "cpu.max") >> quota >> period;
    std::ifstream(directory / "cpu.cfs_quota_us") >> quota;
    std::ifstream(directory / "cpu.cfs_period_us") >> period;
    if (quota > 0 && period > 0) cpu_count = std::min(cpu_count, ceil_div(quota, period));
  }
  const cpu_set_t allowed_cpus = get_cpu_affinity();
  return static_cast<int>(std::max<std::int64_t>(
      1, std::min<std::int64_t>(cpu_count / local_world_size, CPU_COUNT(&allowed_cpus))));
}

NumaScope::NumaScope(std::optional<int> node) {
  if (!node) return;
  const cpu_set_t allowed_cpus = get_cpu_affinity();
  cpu_set_t node_cpus{};
  for (int cpu = 0; cpu < std::min(numa_num_configured_cpus(), CPU_SETSIZE); ++cpu) {
    if (CPU_ISSET(cpu, &allowed_cpus) && numa_node_of_cpu(cpu) == *node) CPU_SET(cpu, &node_cpus);
  }
  if (CPU_COUNT(&node_cpus) == 0 || sched_setaffinity(0, sizeof node_cpus, &node_cpus) != 0) return;
  saved_affinity_ = allowed_cpus;

  // Does not override a memory policy that the user has set, for example with numactl.
  int policy = MPOL_DEFAULT;
  has_set_memory_policy_ =
      get_mempolicy(&policy, nullptr, 0, nullptr, 0) == 0 && policy == MPOL_DEFAULT;
  if (has_set_memory_policy_) numa_set_preferred(*node);
}

NumaScope::~NumaScope() {
  if (saved_affinity_) sched_setaffinity(0, sizeof *saved_affinity_, &*saved_affinity_);
  if (has_set_memory_policy_) set_mempolicy(MPOL_DEFAULT, nullptr, 0);
}

}  // namespace shardline
