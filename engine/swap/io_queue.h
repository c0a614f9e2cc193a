#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "base/blocking_queue.h"
#include "engine/swap/io_backend.h"
#include "engine/swap/swap_file.h"

namespace shardline::swap {

// A range of a file and a buffer of the same size. The offset, address and size must be multiples
// of kDiskAlignment.
struct Extent {
  const File* file;
  Bytes offset;
  ByteSpan buffer;
};

// I/O in flight. The destructor waits, so declare it after the owner of its memory.
class [[nodiscard]] Transfer {
 public:
  Transfer() = default;
  explicit Transfer(std::future<void> result) : result_(std::move(result)) {}
  Transfer(Transfer&&) = default;
  Transfer& operator=(Transfer other) noexcept {
    std::swap(result_, other.result_);
    return *this;
  }
  ~Transfer() {
    if (result_.valid()) result_.wait();
  }

  bool is_done() const {
    return !result_.valid() ||
           result_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  // Throws IoError unless every byte was transferred.
  void wait() {
    if (result_.valid()) result_.get();
  }

 private:
  std::future<void> result_;
};

// Runs transfers on an IoBackend from a dedicated thread, and resubmits short reads and writes.
//
// Order:   none. Wait for a write before using its range again.
// Failure: after an I/O error the files' contents are unknown, so all later transfers fail with the
//          same error.
// Threads: any thread may call any method.
class IoQueue {
 public:
  explicit IoQueue(std::shared_ptr<IoBackend> backend);

  Transfer start_transfer(Direction direction, std::vector<Extent> extents);

  // Rethrows the first I/O error, if there has been one.
  void throw_if_failed() const {
    if (has_failed_) std::rethrow_exception(failure_);
  }

  IoBackendKind get_backend_kind() const { return backend_kind_; }
  Bytes get_bytes_read() const { return Bytes(bytes_read_); }
  Bytes get_bytes_written() const { return Bytes(bytes_written_); }

 private:
  struct Request {
    Direction direction;
    std::vector<Extent> extents;
    std::promise<void> result;
  };
  class EventLoop;

  IoBackendKind backend_kind_;
  BlockingQueue<Request> requests_;
  std::atomic<std::int64_t> bytes_read_ = 0;
  std::atomic<std::int64_t> bytes_written_ = 0;
  std::exception_ptr failure_;  // Written once, by `thread_`, before `has_failed_`.
  std::atomic<bool> has_failed_ = false;
  std::jthread thread_;  // Last, so that it is joined first.
};

}  // namespace shardline::swap
