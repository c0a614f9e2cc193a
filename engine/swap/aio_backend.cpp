#include <libaio.h>

#include <array>
#include <cerrno>
#include <deque>

#include "base/error.h"
#include "engine/swap/io_backend.h"

namespace shardline::swap {
namespace {

class AioBackend final : public IoBackend {
 public:
  AioBackend() {
    if (const int error_code = -io_setup(kQueueDepth, &context_); error_code != 0) {
      throw IoError(
          "libaio is not available: {}. Raise the sysctl fs.aio-max-nr, or set offload.io to auto.",
          format_errno(error_code));
    }
  }

  ~AioBackend() override { io_destroy(context_); }

  IoBackendKind get_kind() const override { return IoBackendKind::kLibaio; }

  std::vector<IoOperation*> submit_and_wait(std::span<IoOperation* const> operations) override {
    pending_.insert(pending_.end(), operations.begin(), operations.end());
    for (; !pending_.empty(); pending_.pop_front(), ++in_flight_count_) {
      IoOperation* operation = pending_.front();
      const int result = submit_operation(*operation);
      if (result == -EAGAIN && in_flight_count_ > 0) break;
      if (result < 0) {
        operation->result = result;
        pending_.pop_front();
        return {operation};
      }
    }
    return wait_for_completions();
  }

 private:
  int submit_operation(IoOperation& operation) {
    const auto prepare_iocb =
        operation.direction == Direction::kRead ? io_prep_pread : io_prep_pwrite;
    iocb control_block{};  // The kernel copies it.
    prepare_iocb(&control_block, operation.descriptor, operation.buffer.data(),
                 operation.buffer.size(), operation.offset.value());
    control_block.data = &operation;
    iocb* control_blocks = &control_block;
    return io_submit(context_, 1, &control_blocks);
  }

  std::vector<IoOperation*> wait_for_completions() {
    std::array<io_event, kQueueDepth> events{};
    int event_count = 0;
    while (event_count == 0 || event_count == -EINTR) {
      event_count = io_getevents(context_, 1, kQueueDepth, events.data(), nullptr);
    }
    if (event_count < 0) throw IoError("libaio failed: {}.", format_errno(-event_count));

    in_flight_count_ -= event_count;
    std::vector<IoOperation*> completed;
    for (const io_event& event : std::span(events).first(event_count)) {
      completed.push_back(static_cast<IoOperation*>(event.data));
      completed.back()->result = static_cast<std::int64_t>(event.res);
    }
    return completed;
  }

  io_context_t context_ = nullptr;
  std::deque<IoOperation*> pending_;
  int in_flight_count_ = 0;
};

}  // namespace

std::unique_ptr<IoBackend> create_aio_backend() {
  return std::make_unique<AioBackend>();
}

}  // namespace shardline::swap
