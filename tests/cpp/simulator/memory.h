#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace shardline::simulator {

// For each stream, the number of its operations that happen before a given point.
class VectorClock {
 public:
  void increment(int stream) { ++counts_[stream]; }
  std::int64_t get_count(int stream) const {
    const auto found = counts_.find(stream);
    return found == counts_.end() ? 0 : found->second;
  }
  void merge(const VectorClock& other) {
    for (const auto& [stream, count] : other.counts_) {
      counts_[stream] = std::max(counts_[stream], count);
    }
  }

 private:
  std::map<int, std::int64_t> counts_;
};

struct Operation {
  const char* name;
  int stream;
  VectorClock clock;  // Includes the operation itself.
};

// One GPU's allocations and pinned ranges, with the access history that race detection needs.
class MemoryTracker {
 public:
  static bool is_device_address(const void* address);

  // Returns null if `size` exceeds the remaining limit. The contents are NaN in every dtype unless
  // `zeroed`.
  void* allocate(std::size_t size, bool zeroed);
  void pin(void* address, std::size_t size);
  // Frees an allocation or unpins a range. `host_vector_clock` holds the operations that the host
  // has waited for.
  void release_range(void* address, const VectorClock& host_vector_clock);
  void set_limit(std::int64_t bytes);

  bool contains(const void* address, std::size_t size);

  // Runs `work`, which calls access_memory(), then checks its accesses for races with earlier ones.
  void run_operation(const Operation& operation, const std::function<void()>& work);

  class AccessLog;

 private:
  struct Access {
    const char* name;
    int stream;
    std::int64_t sequence_number;
    std::uintptr_t begin;
    std::uintptr_t end;
    bool is_write;
  };
  struct Range {
    std::uintptr_t begin;
    std::uintptr_t end;
    std::unique_ptr<std::byte, void (*)(void*)> storage;  // Null for pinned memory.
    std::vector<Access> history;
  };

  std::shared_ptr<Range> find_range(std::uintptr_t begin, std::size_t size);

  std::mutex mutex_;
  std::map<std::uintptr_t, std::shared_ptr<Range>> ranges_;
  std::int64_t used_bytes_ = 0;
  std::int64_t limit_bytes_ = INT64_MAX;
};

}  // namespace shardline::simulator
