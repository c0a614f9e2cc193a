#include "accelerator/accelerator.h"

#include <atomic>

#include "accelerator/cpu/memory.h"

namespace shardline::accelerator {

struct Accelerator::MemoryStats {
  std::atomic<std::int64_t> allocated_bytes = 0;
  std::atomic<std::int64_t> peak_bytes = 0;
};

namespace {

Buffer track_allocation(Buffer buffer, const auto& stats) {
  const Bytes size = buffer.size();
  if (size == Bytes()) return buffer;
  const std::int64_t allocated_bytes = stats->allocated_bytes += size.value();
  for (std::int64_t peak = stats->peak_bytes;
       peak < allocated_bytes && !stats->peak_bytes.compare_exchange_weak(peak, allocated_bytes);) {
  }
  std::byte* data = buffer.get_bytes().data();
  return {data, size,
          [stats, size, tracked_buffer = std::make_shared<Buffer>(std::move(buffer))](std::byte*) {
            *tracked_buffer = {};
            stats->allocated_bytes -= size.value();
          }};
}

}  // namespace

Accelerator::Accelerator()
    : device_memory_stats_(std::make_shared<MemoryStats>()),
      pinned_memory_stats_(std::make_shared<MemoryStats>()) {}

Buffer Accelerator::allocate(Bytes size) {
  return track_allocation(allocate_impl(size), device_memory_stats_);
}

Buffer Accelerator::allocate_pinned(Bytes size, Bytes alignment) {
  return track_allocation(allocate_pinned_impl(size, alignment), pinned_memory_stats_);
}

Buffer Accelerator::allocate_pageable(Bytes size) {
  return track_allocation(cpu::map_memory(size, kDiskAlignment), pinned_memory_stats_);
}

Bytes Accelerator::get_peak_device_memory() const {
  return Bytes(device_memory_stats_->peak_bytes);
}

Bytes Accelerator::get_peak_host_memory() const {
  return Bytes(pinned_memory_stats_->peak_bytes);
}

void throw_event_in_capture_error() {
  throw UsageError(
      "record_event() and wait_event() cannot be called during Graph::capture(). Call them on "
      "the stream that is passed to replay().");
}

void throw_empty_graph_error() {
  throw UsageError("The graph is empty. Call capture() before replay().");
}

}  // namespace shardline::accelerator
