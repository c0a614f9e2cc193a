#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/bytes.h"
#include "base/tier.h"

namespace shardline::swap {

enum class Direction : std::uint8_t { kRead, kWrite };

// One read or write system call.
struct IoOperation {
  Direction direction;
  int descriptor;
  Bytes offset;
  ByteSpan buffer;
  // Set on completion: the number of bytes transferred, which may be short, or -errno.
  std::int64_t result = 0;
};

// An asynchronous I/O interface. One long-lived thread must make all calls.
class IoBackend {
 public:
  static constexpr int kQueueDepth = 64;

  // Waits for operations in flight.
  virtual ~IoBackend() = default;

  virtual IoBackendKind get_kind() const = 0;

  // Submits `operations`, waits until at least one operation in flight has completed, and returns
  // all completed ones, in any order. An operation whose submission fails completes with that
  // error. The caller must keep 1 to kQueueDepth operations in flight, and each alive until it is
  // returned.
  virtual std::vector<IoOperation*> submit_and_wait(std::span<IoOperation* const> operations) = 0;
};

// kAuto selects the first of io_uring, libaio and threads that the system allows. Any other `kind`
// throws IoError if it is unavailable.
std::unique_ptr<IoBackend> create_backend(IoBackendKind kind);

std::unique_ptr<IoBackend> create_uring_backend();
std::unique_ptr<IoBackend> create_aio_backend();
std::unique_ptr<IoBackend> create_thread_backend();

}  // namespace shardline::swap
