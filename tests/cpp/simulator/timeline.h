#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <map>

namespace shardline::simulator {

using Seconds = std::chrono::duration<double>;

// The parts of a GPU that work concurrently. Each serves one operation at a time.
enum class Resource : std::uint8_t { kHostToDevice, kDeviceToHost, kDeviceMemory, kCompute };
inline constexpr int kResourceCount = 4;

// What an operation needs: `amount` is in FLOPs for kCompute, and otherwise in bytes.
struct Cost {
  Resource resource;
  double amount;
};

struct Rates {
  double link_bytes_per_second;  // In each direction.
  double device_memory_bytes_per_second;
  double flops_per_second;
  // Of the host. At least twice the link's rate, because DRAM never delays a copy.
  double dram_bytes_per_second;
};

// Computes when the operations of one GPU end. It reads no clock, and is not thread-safe.
//
// An operation is ready when it is enqueued, its stream's previous operation has ended, and the
// events that its stream waits for are complete. From then on it takes all the time of its resource
// that operations enqueued earlier leave idle. So its end time is final when it is enqueued.
class Timeline {
 public:
  explicit Timeline(const Rates& rates) : rates_(rates) {}

  // `now` is the time of the enqueue.
  void add_operation(int stream_id, const Cost& cost, Seconds now);
  // Delays the stream's later operations until `event_time`.
  void add_wait(int stream_id, Seconds event_time);

  // When the work enqueued so far ends: on one stream, or on all.
  Seconds get_end_time(int stream_id) const;
  Seconds get_end_time() const;

  // The earliest end of a CPU kernel that starts at `start_time` and moves `byte_count` bytes of
  // DRAM. It gets the part of DRAM's rate that the copies enqueued so far leave unused.
  Seconds get_host_kernel_end_time(Seconds start_time, double byte_count) const;

 private:
  // Disjoint intervals, as a map from start time to end time.
  using BusyIntervals = std::map<Seconds, Seconds>;

  Rates rates_;
  std::map<int, Seconds> stream_end_times_;
  std::array<BusyIntervals, kResourceCount> busy_intervals_;
};

}  // namespace shardline::simulator
