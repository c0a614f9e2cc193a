#include <liburing.h>

#include <cerrno>

#include "base/error.h"
#include "engine/swap/io_backend.h"

namespace shardline::swap {
namespace {

class UringBackend final : public IoBackend {
 public:
  UringBackend() {
    io_uring_params params{};
    int error_code = -io_uring_queue_init_params(kQueueDepth, &ring_, &params);
    // Linux 5.6 added this feature together with IORING_OP_READ and IORING_OP_WRITE.
    if (error_code == 0 && (params.features & IORING_FEAT_RW_CUR_POS) == 0) {
      io_uring_queue_exit(&ring_);
      error_code = ENOSYS;
    }
    if (error_code != 0) {
      throw IoError(
          "io_uring is not available: {}. Containers often block it. Set offload.io to auto.",
          format_errno(error_code));
    }
  }

  ~UringBackend() override {
    // Closing the ring does not wait for submitted operations.
    io_uring_cqe* entry = nullptr;
    for (auto remaining = in_flight_count_ - io_uring_sq_ready(&ring_); remaining > 0;
         --remaining) {
      if (io_uring_wait_cqe(&ring_, &entry) == 0) io_uring_cqe_seen(&ring_, entry);
    }
    io_uring_queue_exit(&ring_);
  }

  IoBackendKind get_kind() const override { return IoBackendKind::kIoUring; }

  std::vector<IoOperation*> submit_and_wait(std::span<IoOperation* const> operations) override {
    for (IoOperation* operation : operations) {
      io_uring_sqe* entry = io_uring_get_sqe(&ring_);
      SHARDLINE_CHECK(entry != nullptr);
      io_uring_prep_rw(operation->direction == Direction::kRead ? IORING_OP_READ : IORING_OP_WRITE,
                       entry, operation->descriptor, operation->buffer.data(),
                       operation->buffer.size(), operation->offset.value());
      io_uring_sqe_set_data(entry, operation);
      ++in_flight_count_;
    }

    std::vector<IoOperation*> completed;
    while (completed.empty()) {
      // Entries that the kernel did not consume remain in the ring for the next iteration.
      const int error_code = -io_uring_submit_and_wait(&ring_, 1);
      if (error_code > 0 && error_code != EINTR && error_code != EAGAIN && error_code != EBUSY) {
        throw IoError("io_uring failed: {}.", format_errno(error_code));
      }
      for (io_uring_cqe* entry = nullptr; io_uring_peek_cqe(&ring_, &entry) == 0;
           --in_flight_count_) {
        completed.push_back(static_cast<IoOperation*>(io_uring_cqe_get_data(entry)));
        completed.back()->result = entry->res;
        io_uring_cqe_seen(&ring_, entry);
      }
    }
    return completed;
  }

 private:
  io_uring ring_{};
  unsigned in_flight_count_ = 0;
};

}  // namespace

std::unique_ptr<IoBackend> create_uring_backend() {
  return std::make_unique<UringBackend>();
}

}  // namespace shardline::swap
