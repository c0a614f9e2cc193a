// Makes the engine's CPU kernels share DRAM with the simulated copies. The linker's --wrap option
// redirects each overload of ThreadPool::run() here; benchmarks/CMakeLists.txt has their symbols.
#include "ops/cpu/thread_pool.h"
#include "tests/cpp/simulator/kernel_costs.h"
#include "tests/cpp/simulator/timed_mode.h"

namespace shardline::benchmarks {
namespace {

using ops::cpu::ThreadPool;

template <class Job>
void run_with_shared_dram(void (*run)(const ThreadPool*, std::span<const Job>),
                          const ThreadPool* thread_pool, std::span<const Job> jobs) {
  Bytes traffic;
  for (const Job& job : jobs) traffic += simulator::count_memory_bytes(job);
  simulator::run_host_kernel(0, traffic, [&] { run(thread_pool, jobs); });
}

}  // namespace

#define SHARDLINE_WRAP_RUN(Job, symbol)                                                 \
  void run_real(const ThreadPool*, std::span<const ops::Job>) asm("__real_" symbol);    \
  void run_wrapped(const ThreadPool*, std::span<const ops::Job>) asm("__wrap_" symbol); \
  void run_wrapped(const ThreadPool* thread_pool, std::span<const ops::Job> jobs) {     \
    run_with_shared_dram<ops::Job>(run_real, thread_pool, jobs);                        \
  }

SHARDLINE_WRAP_RUN(AdamJob, SHARDLINE_RUN_AdamJob)
SHARDLINE_WRAP_RUN(LoggedAdamJob, SHARDLINE_RUN_LoggedAdamJob)
SHARDLINE_WRAP_RUN(AccumulateJob, SHARDLINE_RUN_AccumulateJob)

}  // namespace shardline::benchmarks
