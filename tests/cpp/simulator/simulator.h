#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tests/cpp/simulator/timeline.h"

// Simulated GPUs that implement the CUDA runtime API. Linked in place of the runtime, the simulator
// runs the real CUDA accelerator, kernels and NCCL back end on the CPU.
//
// Device addresses fault on the host. Streams run on threads, with seeded random delays. Each of
// these is a violation, which fails the running test:
//   - two accesses to a byte, one of them a write, that no stream, event or wait orders
//   - an access that is misaligned, or outside an allocation of the stream's GPU
//   - an asynchronous copy to or from host memory that is not pinned
//   - freeing or unpinning memory before the host knows that all work on it is done
//   - a stream or an event used with another GPU current, and a wait for an unrecorded event
//   - a call that CUDA forbids during a capture
//
// A wait on one host thread counts for all host threads, and the host's accesses to pinned memory
// are not tracked. Races of those kinds appear only as wrong results, through the random delays.
//
// timed_mode.h replaces the threads and the delays by a model of each operation's duration.
namespace shardline::simulator {

inline constexpr int kDeviceCount = 4;

// Runs `body`, and returns its violations instead of failing the test.
std::vector<std::string> collect_violations(const std::function<void()>& body);
// Each executable defines this function. setup.cpp defines it for the tests.
void report_violation(const std::string& message);

// Seeds the random delays of streams that are created after this call.
void set_seed(std::uint32_t seed);

// Pauses all work on all streams. A host wait for paused work is a violation, and ends the pause.
class ScopedPause {
 public:
  ScopedPause();
  ScopedPause(const ScopedPause&) = delete;
  ScopedPause& operator=(const ScopedPause&) = delete;
  ~ScopedPause();
};

// Totals since the start of the program. An operation counts when it is enqueued or replayed.
struct Counters {
  std::int64_t host_to_device_bytes = 0;
  std::int64_t device_to_host_bytes = 0;
  std::int64_t device_to_device_bytes = 0;  // Of cudaMemcpyAsync and of the copy kernel.
  std::int64_t device_allocation_count = 0;
  // The calling thread's calls of cudaEventSynchronize and cudaDeviceSynchronize, whether or not
  // the work had already ended.
  std::int64_t blocking_wait_count = 0;
  std::int64_t kernel_launch_count = 0;  // Not counting those that a graph replays.
  std::int64_t graph_launch_count = 0;
};
Counters get_counters(int device);

// An allocation fails if it would raise the total on `device` above `bytes`.
void set_memory_limit(int device, std::int64_t bytes);

// One operation on a stream.
struct Work {
  const char* name;
  std::function<void()> run;
  std::optional<Cost> cost;
  // Replaces `run` in timed mode, and is empty if the operation writes no control data. See
  // Note [Zero tensors] in timed_mode.h.
  std::function<void()> run_timed;
  std::int64_t device_to_device_bytes = 0;
};

// For simulated kernels and libraries. enqueue_work() runs `work` in stream order. Inside it,
// access_memory() records an access to device or pinned memory, and returns an address that the CPU
// can dereference.
cudaError_t enqueue_work(cudaStream_t stream, Work work);
void* access_memory(const void* address, std::size_t size, bool is_write);

// The target of a kernel's entry point. It copies `argument`, and returns the kernel's Work.
using KernelEntryPoint = Work (*)(const void* argument, unsigned block_count);

// Fault injection for the NCCL test double: later collectives on `device` hang, or report an error.
enum class NcclFault : std::uint8_t { kNone, kHang, kError };
void set_nccl_fault(int device, NcclFault fault);
NcclFault get_nccl_fault(int device);

}  // namespace shardline::simulator
