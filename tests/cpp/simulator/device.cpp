#include "tests/cpp/simulator/device.h"

#include <array>
#include <thread>

#include <fmt/core.h>

#include "accelerator/cpu/stream.h"

namespace shardline::simulator {
namespace {

std::atomic<std::uint32_t> next_seed = 1;
std::atomic<bool> paused = false;

thread_local std::map<const Device*, std::int64_t> blocking_wait_counts;

void resume_streams() {
  paused = false;
  paused.notify_all();
}

void count_copied_bytes(const Work& work, Counters& counters) {
  counters.device_to_device_bytes += work.device_to_device_bytes;
  if (!work.cost) return;
  const auto size = static_cast<std::int64_t>(work.cost->amount);
  if (work.cost->resource == Resource::kHostToDevice) counters.host_to_device_bytes += size;
  if (work.cost->resource == Resource::kDeviceToHost) counters.device_to_host_bytes += size;
}

}  // namespace

void set_seed(std::uint32_t seed) {
  next_seed = seed;
}

ScopedPause::ScopedPause() {
  paused = true;
}

ScopedPause::~ScopedPause() {
  resume_streams();
}

Counters get_counters(int device) {
  const std::lock_guard lock(Device::get_instance(device).mutex);
  Counters result = Device::get_instance(device).counters;
  result.blocking_wait_count = blocking_wait_counts[&Device::get_instance(device)];
  return result;
}

void set_memory_limit(int device, std::int64_t bytes) {
  Device::get_instance(device).memory.set_limit(bytes);
}

void set_nccl_fault(int device, NcclFault fault) {
  Device::get_instance(device).nccl_fault = fault;
}

NcclFault get_nccl_fault(int device) {
  return Device::get_instance(device).nccl_fault;
}

Stream::Stream(Device& device)
    : device_(device),
      rng_(next_seed++ * 2654435761U),
      worker_stream_(accelerator::cpu::create_thread_stream("simulated")) {
  const std::lock_guard lock(device_.mutex);
  while (!device_.stream_ids_.insert(id_).second) ++id_;
  clock_.merge(device_.destroyed_stream_clocks_[id_]);
}

// Pending work still runs, but the host's vector clock does not advance.
Stream::~Stream() {
  worker_stream_.reset();
  const std::lock_guard lock(device_.mutex);
  device_.destroyed_stream_clocks_[id_] = clock_;
  device_.stream_ids_.erase(id_);
}

void Stream::enqueue(Work work) {
  if (captured_work) return captured_work->push_back(std::move(work));
  clock_.merge(device_.host_vector_clock_);
  clock_.increment(id_);
  count_copied_bytes(work, device_.counters);
  if (device_.timing) return enqueue_timed(work, *device_.timing);
  // Most operations have no delay. A rare long delay makes one stream lag far behind the others.
  const std::uint32_t random_value = rng_() % 64;
  const std::chrono::microseconds delay(random_value == 0 ? 2000 : random_value < 8 ? 100 : 0);
  worker_stream_->launch_host_function([&device = device_,
                                        operation = Operation{work.name, id_, clock_},
                                        run = std::move(work.run), delay] {
    paused.wait(true);
    std::this_thread::sleep_for(delay);
    device.memory.run_operation(operation, run);
  });
}

// A stream can wait only for work that is already enqueued, so enqueue order is a valid run order.
void Stream::enqueue_timed(const Work& work, TimedModeState& timing) {
  if (!work.cost) {
    return report_violation(
        fmt::format("{} has no Cost, so it cannot run in timed mode", work.name));
  }
  timing.timeline.add_operation(id_, *work.cost, timing.host_clock->get_time());
  if (work.run_timed) device_.memory.run_operation({work.name, id_, clock_}, work.run_timed);
}

RecordedEvent Stream::record() {
  clock_.merge(device_.host_vector_clock_);
  if (device_.timing) return {.clock = clock_, .time = device_.timing->timeline.get_end_time(id_)};
  return {worker_stream_->record_event(), clock_};
}

void Stream::wait(const RecordedEvent& event) {
  clock_.merge(event.clock);
  if (device_.timing) return device_.timing->timeline.add_wait(id_, event.time);
  worker_stream_->wait_event(event.completion);
}

Device& Device::get_instance(int index) {
  // Never destroyed, because the stream threads outlive main().
  static auto* const devices = new std::array<Device, kDeviceCount>();
  return devices->at(index);
}

Stream& Device::get_default_stream() {
  const std::lock_guard lock(mutex);
  return default_stream_ ? *default_stream_ : default_stream_.emplace(*this);
}

bool Device::query(const RecordedEvent& event) {
  const HostClock* host_clock = get_host_clock();
  if (host_clock != nullptr && host_clock->get_time() < event.time) return false;
  if (!event.completion.is_done()) return false;
  synchronize(event);
  return true;
}

void Device::synchronize(const RecordedEvent& event) {
  // An event with no paused work before it completes soon, but asynchronously.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
  while (paused && !event.completion.is_done()) {
    std::this_thread::yield();
    if (std::chrono::steady_clock::now() < deadline) continue;
    report_violation("the host waits for work that is paused");
    resume_streams();
  }
  event.completion.synchronize();
  if (HostClock* host_clock = get_host_clock()) host_clock->sleep_until(event.time);
  const std::lock_guard lock(mutex);
  host_vector_clock_.merge(event.clock);
}

VectorClock Device::get_host_vector_clock() {
  const std::lock_guard lock(mutex);
  return host_vector_clock_;
}

void Device::sleep_until_idle() {
  std::unique_lock lock(mutex);
  if (!timing) return;
  const Seconds end_time = timing->timeline.get_end_time();
  HostClock* host_clock = timing->host_clock;
  lock.unlock();
  host_clock->sleep_until(end_time);
}

void Device::count_blocking_wait() const {
  ++blocking_wait_counts[this];
}

HostClock* Device::get_host_clock() {
  const std::lock_guard lock(mutex);
  return timing ? timing->host_clock : nullptr;
}

}  // namespace shardline::simulator
