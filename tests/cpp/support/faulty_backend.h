#pragma once

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/error.h"
#include "engine/swap/io_backend.h"

namespace shardline::tests {

// The fault that a FaultyBackend injects. It is a separate object because the IoQueue owns the
// backend. Modify it only while no transfer is in flight.
struct IoFault {
  // The zero-based index of the operation that gets `injected_result`.
  std::atomic<std::int64_t> target_index = -1;
  // -errno, or the maximum number of bytes that the operation transfers.
  std::atomic<std::int64_t> injected_result = -EIO;
  std::atomic<std::int64_t> operation_count = 0;  // The number of submitted operations.
};

// Injects a fault into one operation of `delegate`. Misaligned operations fail with EINVAL,
// regardless of the file system.
class FaultyBackend final : public swap::IoBackend {
 public:
  // `fault` must outlive the backend.
  explicit FaultyBackend(IoFault& fault,
                         std::unique_ptr<swap::IoBackend> delegate = swap::create_thread_backend())
      : fault_(fault), delegate_(std::move(delegate)) {}

  IoBackendKind get_kind() const override { return delegate_->get_kind(); }

  std::vector<swap::IoOperation*> submit_and_wait(
      std::span<swap::IoOperation* const> new_operations) override {
    SHARDLINE_CHECK(in_flight_count_ + std::ssize(new_operations) <= kQueueDepth);
    std::vector<swap::IoOperation*> forwarded;
    std::vector<swap::IoOperation*> completed;
    for (swap::IoOperation* operation : new_operations) {
      (should_forward(*operation) ? forwarded : completed).push_back(operation);
    }
    in_flight_count_ += std::ssize(forwarded);
    if (in_flight_count_ == 0) return completed;

    for (swap::IoOperation* operation : delegate_->submit_and_wait(forwarded)) {
      --in_flight_count_;
      if (operation == truncated_operation_) restore_truncated_operation();
      completed.push_back(operation);
    }
    return completed;
  }

 private:
  // Returns whether to submit `operation` to the delegate. If not, sets `operation.result`.
  bool should_forward(swap::IoOperation& operation) {
    const bool is_target = fault_.operation_count++ == fault_.target_index;
    const std::uintptr_t alignment_bits =
        reinterpret_cast<std::uintptr_t>(operation.buffer.data()) | operation.buffer.size() |
        operation.offset.value();
    const bool is_aligned = alignment_bits % kDiskAlignment.value() == 0;
    if (is_aligned && !is_target) return true;

    operation.result = is_aligned ? fault_.injected_result.load() : -EINVAL;
    if (operation.result < kDiskAlignment.value()) return false;
    if (operation.result < std::ssize(operation.buffer)) {
      // Only full pages are transferred, so a caller that relies on the partial page that `result`
      // includes loses data.
      truncated_operation_ = &operation;
      full_buffer_ = operation.buffer;
      operation.buffer =
          full_buffer_.first(operation.result - operation.result % kDiskAlignment.value());
    }
    return true;
  }

  void restore_truncated_operation() {
    if (truncated_operation_->result == std::ssize(truncated_operation_->buffer)) {
      truncated_operation_->result = fault_.injected_result;
    }
    truncated_operation_->buffer = full_buffer_;
    truncated_operation_ = nullptr;
  }

  IoFault& fault_;
  std::unique_ptr<swap::IoBackend> delegate_;
  std::int64_t in_flight_count_ = 0;
  swap::IoOperation* truncated_operation_ = nullptr;
  ByteSpan full_buffer_;
};

}  // namespace shardline::tests
