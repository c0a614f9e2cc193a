#pragma once

#include <cstdint>

namespace shardline {

// The storage tier of a buffer. The corresponding config values are none, cpu and nvme.
enum class Tier : std::uint8_t { kDevice, kRam, kNvme };

// The system interface for asynchronous file I/O. kAuto selects the first of io_uring, libaio and a
// thread pool that the system permits.
enum class IoBackendKind : std::uint8_t { kAuto, kIoUring, kLibaio, kThreads };

}  // namespace shardline
