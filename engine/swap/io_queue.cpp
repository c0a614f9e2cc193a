#include "engine/swap/io_queue.h"

#include <pthread.h>

#include <cerrno>
#include <deque>
#include <unordered_map>

#include "base/error.h"

namespace shardline::swap {
namespace {

// Large enough to run a drive at full speed, and far below the 32-bit limits of the system calls.
constexpr std::size_t kMaxOperationSize = (kMiB * 4).value();

bool is_disk_aligned(std::uintptr_t value) {
  return value % kDiskAlignment.value() == 0;
}

}  // namespace

// The state of the queue's thread.
class IoQueue::EventLoop {
 public:
  EventLoop(IoQueue& queue, std::shared_ptr<IoBackend> backend)
      : queue_(queue), backend_(std::move(backend)) {}

  void run(const std::stop_token& stop_token) {
    while (auto request = queue_.requests_.pop(stop_token)) {
      split_request(std::move(*request));
      try {
        run_until_idle();
      } catch (const IoError&) {
        backend_.reset();  // Waits until the kernel no longer accesses the buffers.
        record_failure(std::current_exception());
        in_flight_.clear();
        pending_.clear();
      }
    }
  }

 private:
  // A request's promise, which is fulfilled when the last of its SubRequests is destroyed.
  struct RequestCompletion {
    RequestCompletion(std::promise<void> promise, const std::exception_ptr& shared_failure)
        : result(std::move(promise)), failure(shared_failure) {}
    ~RequestCompletion() {  // NOLINT(bugprone-exception-escape): the promise is set only here.
      failure ? result.set_exception(failure) : result.set_value();
    }

    std::promise<void> result;
    const std::exception_ptr& failure;
  };

  struct SubRequest {
    IoOperation operation;
    const File* file;
    std::shared_ptr<RequestCompletion> completion;
  };

  void split_request(Request request) {
    const auto completion =
        std::make_shared<RequestCompletion>(std::move(request.result), failure_);
    for (const auto& [file, offset, buffer] : request.extents) {
      for (std::size_t buffer_offset = 0; buffer_offset < buffer.size();
           buffer_offset += kMaxOperationSize) {
        const IoOperation operation = {
            request.direction, file->get_descriptor(),
            offset + Bytes(static_cast<std::int64_t>(buffer_offset)),
            buffer.subspan(buffer_offset,
                           std::min(kMaxOperationSize, buffer.size() - buffer_offset))};
        pending_.push_back(std::make_unique<SubRequest>(SubRequest{operation, file, completion}));
      }
    }
  }

  void run_until_idle() {
    while (true) {
      while (auto request = queue_.requests_.try_pop()) split_request(std::move(*request));
      if (failure_) pending_.clear();

      std::vector<IoOperation*> operations;
      for (; !pending_.empty() && in_flight_.size() < IoBackend::kQueueDepth;
           pending_.pop_front()) {
        operations.push_back(&pending_.front()->operation);
        in_flight_.emplace(operations.back(), std::move(pending_.front()));
      }
      if (in_flight_.empty()) return;
      for (IoOperation* completed : backend_->submit_and_wait(operations)) {
        handle_completion(std::move(in_flight_.extract(completed).mapped()));
      }
    }
  }

  void handle_completion(std::unique_ptr<SubRequest> sub_request) {
    auto& [direction, descriptor, offset, buffer, result] = sub_request->operation;
    // Direct I/O cannot resume within a page, so a short transfer repeats its partial last page.
    const Bytes transferred =
        kDiskAlignment * (Bytes(std::max<std::int64_t>(result, 0)) / kDiskAlignment);
    if (transferred == Bytes() && result != -EINTR) return record_failure(*sub_request);

    (direction == Direction::kRead ? queue_.bytes_read_ : queue_.bytes_written_) +=
        transferred.value();
    offset += transferred;
    buffer = buffer.subspan(transferred.value());
    if (!buffer.empty()) pending_.push_front(std::move(sub_request));
  }

  void record_failure(std::exception_ptr failure) {
    if (failure_) return;
    failure_ = std::move(failure);
    queue_.has_failed_ = true;
  }

  void record_failure(const SubRequest& sub_request) {
    const IoOperation& operation = sub_request.operation;
    record_failure(std::make_exception_ptr(IoError(
        "Cannot {} {} bytes at offset {} of {}: {}. Check the drive and its free space.",
        operation.direction == Direction::kRead ? "read" : "write", operation.buffer.size(),
        operation.offset.value(), sub_request.file->get_description(),
        operation.result < 0 ? format_errno(static_cast<int>(-operation.result))
                             : fmt::format("only {} bytes were transferred", operation.result))));
  }

  IoQueue& queue_;
  std::exception_ptr& failure_ = queue_.failure_;
  std::deque<std::unique_ptr<SubRequest>> pending_;
  std::unordered_map<const IoOperation*, std::unique_ptr<SubRequest>> in_flight_;
  std::shared_ptr<IoBackend> backend_;
};

IoQueue::IoQueue(std::shared_ptr<IoBackend> backend)
    : backend_kind_(backend->get_kind()),
      thread_([this, backend = std::move(backend)](const std::stop_token& stop_token) mutable {
        pthread_setname_np(pthread_self(), "shardline-io");
        EventLoop(*this, std::move(backend)).run(stop_token);
      }) {}

Transfer IoQueue::start_transfer(Direction direction, std::vector<Extent> extents) {
  if (extents.empty()) return {};
  for (const auto& [file, offset, buffer] : extents) {
    SHARDLINE_CHECK(is_disk_aligned(offset.value()) && is_disk_aligned(buffer.size()) &&
                    is_disk_aligned(reinterpret_cast<std::uintptr_t>(buffer.data())));
    SHARDLINE_CHECK(offset + Bytes(std::ssize(buffer)) <= file->size());
  }
  Request request = {direction, std::move(extents)};
  Transfer transfer(request.result.get_future());
  requests_.push(std::move(request));
  return transfer;
}

}  // namespace shardline::swap
