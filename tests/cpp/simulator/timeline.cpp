#include "tests/cpp/simulator/timeline.h"

#include <algorithm>

namespace shardline::simulator {
namespace {

double get_rate(const Rates& rates, Resource resource) {
  if (resource == Resource::kCompute) return rates.flops_per_second;
  if (resource == Resource::kDeviceMemory) return rates.device_memory_bytes_per_second;
  return rates.link_bytes_per_second;
}

// Marks the first `duration` of idle time after `ready_time` as busy, and returns where that ends.
Seconds reserve_idle_time(std::map<Seconds, Seconds>& busy, Seconds ready_time, Seconds duration) {
  Seconds start = ready_time;
  Seconds end = ready_time + duration;
  auto next = busy.upper_bound(ready_time);
  if (next != busy.begin() && std::prev(next)->second >= ready_time) {
    start = std::prev(next)->first;
    end = std::prev(next)->second + duration;
  }
  for (; next != busy.end() && next->first < end; next = busy.erase(next)) {
    end += next->second - next->first;
  }
  return busy[start] = end;
}

}  // namespace

void Timeline::add_operation(int stream_id, const Cost& cost, Seconds now) {
  BusyIntervals& busy = busy_intervals_.at(static_cast<std::size_t>(cost.resource));
  Seconds& end_time = stream_end_times_[stream_id];
  end_time = reserve_idle_time(busy, std::max(end_time, now),
                               Seconds(cost.amount / get_rate(rates_, cost.resource)));
}

void Timeline::add_wait(int stream_id, Seconds event_time) {
  stream_end_times_[stream_id] = std::max(get_end_time(stream_id), event_time);
}

Seconds Timeline::get_end_time(int stream_id) const {
  const auto found = stream_end_times_.find(stream_id);
  return found == stream_end_times_.end() ? Seconds() : found->second;
}

Seconds Timeline::get_end_time() const {
  Seconds latest{};
  for (const auto& [stream_id, end_time] : stream_end_times_) latest = std::max(latest, end_time);
  return latest;
}

Seconds Timeline::get_host_kernel_end_time(Seconds start_time, double byte_count) const {
  std::map<Seconds, int> copy_count_changes;
  for (const Resource link : {Resource::kHostToDevice, Resource::kDeviceToHost}) {
    const BusyIntervals& busy = busy_intervals_.at(static_cast<std::size_t>(link));
    for (auto copy = busy.rbegin(); copy != busy.rend() && copy->second > start_time; ++copy) {
      ++copy_count_changes[std::max(copy->first, start_time)];
      --copy_count_changes[copy->second];
    }
  }

  Seconds time = start_time;
  double rate = rates_.dram_bytes_per_second;
  int copy_count = 0;
  for (const auto& [change_time, change] : copy_count_changes) {
    const double available_bytes = rate * (change_time - time).count();
    if (available_bytes >= byte_count) break;
    byte_count -= available_bytes;
    time = change_time;
    copy_count += change;
    rate = rates_.dram_bytes_per_second - copy_count * rates_.link_bytes_per_second;
  }
  return time + Seconds(byte_count / rate);
}

}  // namespace shardline::simulator
