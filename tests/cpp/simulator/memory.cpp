#include "tests/cpp/simulator/memory.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <span>

#include <fmt/core.h>

#include "tests/cpp/simulator/simulator.h"

// NOLINTBEGIN(performance-no-int-to-ptr)
namespace shardline::simulator {
namespace {

// No CPU maps an address with this bit.
constexpr std::uintptr_t kDeviceBit = std::uintptr_t{1} << 55;

std::uintptr_t to_uintptr(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address);
}

thread_local MemoryTracker::AccessLog* current_access_log = nullptr;

}  // namespace

// The accesses of the operation that this thread is running.
class MemoryTracker::AccessLog {
 public:
  struct Entry {
    std::shared_ptr<Range> range;
    std::uintptr_t begin;
    std::uintptr_t end;
    bool is_write;
  };

  AccessLog(MemoryTracker& memory, const char* name) : memory_(memory), name_(name) {}

  void* record_access(std::uintptr_t begin, std::size_t size, bool is_write) {
    // A kernel iterates over a few arrays at once, so most accesses extend a recent entry.
    constexpr std::size_t kRecentEntryCount = 16;
    for (Entry& entry : std::span(entries_).last(std::min(kRecentEntryCount, entries_.size()))) {
      if (entry.is_write == is_write && entry.begin <= begin && begin <= entry.end &&
          begin + size <= entry.range->end) {
        entry.end = std::max(entry.end, begin + size);
        return reinterpret_cast<void*>(begin & ~kDeviceBit);
      }
    }
    if (auto range = memory_.find_range(begin, size)) {
      entries_.push_back({std::move(range), begin, begin + size, is_write});
      return reinterpret_cast<void*>(begin & ~kDeviceBit);
    }
    if (invalid_access_buffers_.empty()) {
      report_violation(
          fmt::format("{} accesses memory that is freed or is not allocated on this GPU", name_));
    }
    if (invalid_access_buffers_.empty() || invalid_access_buffers_.back().size() < size) {
      invalid_access_buffers_.emplace_back(size);
    }
    return invalid_access_buffers_.back().data();
  }

  // Merges adjacent and overlapping entries. A strided kernel creates one entry per access.
  void coalesce_entries() {
    std::ranges::sort(entries_, {}, [](const Entry& e) { return std::pair(e.is_write, e.begin); });
    std::vector<Entry> merged;
    for (Entry& entry : entries_) {
      Entry* last = merged.empty() ? nullptr : &merged.back();
      if (last && last->range == entry.range && last->is_write == entry.is_write &&
          entry.begin <= last->end) {
        last->end = std::max(last->end, entry.end);
      } else {
        merged.push_back(std::move(entry));
      }
    }
    entries_ = std::move(merged);
  }

  const std::vector<Entry>& get_entries() const { return entries_; }

 private:
  MemoryTracker& memory_;
  const char* name_;
  std::vector<Entry> entries_;
  std::vector<std::vector<std::byte>> invalid_access_buffers_;
};

void* access_memory(const void* address, std::size_t size, bool is_write) {
  return current_access_log->record_access(to_uintptr(address), size, is_write);
}

bool MemoryTracker::is_device_address(const void* address) {
  return (to_uintptr(address) & kDeviceBit) != 0;
}

void* MemoryTracker::allocate(std::size_t size, bool zeroed) {
  const std::lock_guard lock(mutex_);
  if (used_bytes_ + static_cast<std::int64_t>(size) > limit_bytes_) return nullptr;
  used_bytes_ += static_cast<std::int64_t>(size);
  // calloc leaves large blocks untouched, so the tensors of timed mode take no RAM.
  constexpr std::size_t kAlignment = 256;
  void* storage = std::calloc(size + kAlignment, 1);
  if (!zeroed) std::memset(storage, 0xff, size + kAlignment);
  const std::uintptr_t begin =
      ((to_uintptr(storage) + kAlignment - 1) / kAlignment * kAlignment) | kDeviceBit;
  ranges_[begin] = std::make_shared<Range>(
      Range{begin, begin + size, {static_cast<std::byte*>(storage), std::free}});
  return reinterpret_cast<void*>(begin);
}

void MemoryTracker::pin(void* address, std::size_t size) {
  if (contains(address, 1)) report_violation("memory is pinned twice");
  const std::lock_guard lock(mutex_);
  ranges_[to_uintptr(address)] = std::make_shared<Range>(
      Range{to_uintptr(address), to_uintptr(address) + size, {nullptr, std::free}});
}

void MemoryTracker::release_range(void* address, const VectorClock& host_vector_clock) {
  const std::lock_guard lock(mutex_);
  const auto node = ranges_.extract(to_uintptr(address));
  if (node.empty()) {
    return report_violation("the freed address is not allocated or pinned on this GPU");
  }
  const Range& range = *node.mapped();
  if (range.storage) used_bytes_ -= static_cast<std::int64_t>(range.end - range.begin);
  const auto is_unfinished = [&](const Access& earlier) {
    return host_vector_clock.get_count(earlier.stream) < earlier.sequence_number;
  };
  if (const auto found = std::ranges::find_if(range.history, is_unfinished);
      found != range.history.end()) {
    report_violation(fmt::format("memory is freed while {} may be using it", found->name));
  } else if (node.mapped().use_count() > 1) {
    report_violation("memory is freed while an operation is using it");
  }
}

void MemoryTracker::set_limit(std::int64_t bytes) {
  const std::lock_guard lock(mutex_);
  limit_bytes_ = bytes;
}

bool MemoryTracker::contains(const void* address, std::size_t size) {
  return find_range(to_uintptr(address), size) != nullptr;
}

std::shared_ptr<MemoryTracker::Range> MemoryTracker::find_range(std::uintptr_t begin,
                                                                std::size_t size) {
  const std::lock_guard lock(mutex_);
  auto entry = ranges_.upper_bound(begin);
  if (entry == ranges_.begin() || begin + size > (--entry)->second->end) return nullptr;
  return entry->second;
}

// An operation that is ordered after another also runs after it. Of two unordered operations, the
// one that runs second therefore finds the other in the history but not in its vector clock.
void MemoryTracker::run_operation(const Operation& operation, const std::function<void()>& work) {
  AccessLog log(*this, operation.name);
  current_access_log = &log;
  work();
  current_access_log = nullptr;
  log.coalesce_entries();

  const std::lock_guard lock(mutex_);
  const char* racing_operation = nullptr;
  for (const auto& [range, begin, end, is_write] : log.get_entries()) {
    for (const Access& earlier : range->history) {
      const bool overlaps = earlier.begin < end && begin < earlier.end;
      if (overlaps && (is_write || earlier.is_write) &&
          operation.clock.get_count(earlier.stream) < earlier.sequence_number) {
        racing_operation = earlier.name;
      }
    }
  }
  if (racing_operation != nullptr) {
    report_violation(fmt::format("data race between {} and {}", racing_operation, operation.name));
  }

  for (const auto& [range, begin, end, is_write] : log.get_entries()) {
    // Removes the accesses that this one covers: ordering after it implies ordering after them.
    std::erase_if(range->history,
                  [&, begin = begin, end = end, is_write = is_write](const Access& earlier) {
                    return begin <= earlier.begin && earlier.end <= end &&
                           (is_write || (!earlier.is_write && earlier.stream == operation.stream));
                  });
  }
  for (const auto& [range, begin, end, is_write] : log.get_entries()) {
    range->history.push_back({operation.name, operation.stream,
                              operation.clock.get_count(operation.stream), begin, end, is_write});
  }
}

}  // namespace shardline::simulator
// NOLINTEND(performance-no-int-to-ptr)
