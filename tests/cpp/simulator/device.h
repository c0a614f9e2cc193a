#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <random>
#include <set>

#include "accelerator/accelerator.h"
#include "tests/cpp/simulator/memory.h"
#include "tests/cpp/simulator/simulator.h"
#include "tests/cpp/simulator/timed_mode.h"

namespace shardline::simulator {

// The state of a stream at the time an event was recorded on it.
struct RecordedEvent {
  accelerator::Event completion;
  VectorClock clock;
  Seconds time{};  // For timed mode, in which `completion` is always done.
};

// The state of timed mode.
struct TimedModeState {
  Timeline timeline;
  HostClock* host_clock;
};

class Device;

// Device::mutex guards all members.
class Stream {
 public:
  explicit Stream(Device& device);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  Device& get_device() const { return device_; }

  void enqueue(Work work);
  RecordedEvent record();
  void wait(const RecordedEvent& event);

  std::optional<std::vector<Work>> captured_work;

 private:
  void enqueue_timed(const Work& work, TimedModeState& timing);

  Device& device_;
  int id_ = 0;
  VectorClock clock_;
  std::minstd_rand rng_;
  std::unique_ptr<accelerator::Stream> worker_stream_;
};

class Device {
 public:
  static Device& get_instance(int index);

  Stream& get_default_stream();

  // If `event` is complete, both merge its vector clock into the host's.
  bool query(const RecordedEvent& event);
  void synchronize(const RecordedEvent& event);
  VectorClock get_host_vector_clock();

  // Null outside timed mode.
  HostClock* get_host_clock();
  bool is_timed() { return get_host_clock() != nullptr; }
  // In timed mode, sleeps until all enqueued work has ended. The host's VectorClock does not
  // advance.
  void sleep_until_idle();
  // Adds to the calling thread's Counters::blocking_wait_count.
  void count_blocking_wait() const;

  std::recursive_mutex mutex;
  MemoryTracker memory;
  Counters counters;
  std::optional<TimedModeState> timing;
  std::atomic<NcclFault> nccl_fault = NcclFault::kNone;

 private:
  friend class Stream;

  VectorClock host_vector_clock_;  // The operations that the host has waited for.
  std::set<int> stream_ids_;
  std::map<int, VectorClock> destroyed_stream_clocks_;  // Of the last stream that had each id.
  std::optional<Stream> default_stream_;
};

}  // namespace shardline::simulator
