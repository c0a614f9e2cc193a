#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

namespace shardline {

// The base class of all Shardline exceptions. what() states the cause and, if there is one, the
// remedy. The constructor takes the arguments of fmt::format().
class Error : public std::runtime_error {
 public:
  template <class... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

// A config value or an environment variable is malformed, or the system cannot satisfy it.
class ConfigError : public Error {
 public:
  using Error::Error;
};

// A call had invalid arguments or was made in the wrong state. It had no effect, unless this is a
// SkippedStepsError.
class UsageError : public Error {
 public:
  using Error::Error;
};

// An allocation of device memory or RAM has failed.
class OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

// Engine::step() has skipped too many consecutive steps, and has discarded the call's gradients.
// The weights and the optimizer state are intact, and the engine can save, load and continue.
class SkippedStepsError : public UsageError {
 public:
  using UsageError::UsageError;
};

// A file could not be created, read or written.
class IoError : public Error {
 public:
  using Error::Error;
};

// A checkpoint could not be written or read, or is incompatible. Unlike other I/O errors, it does
// not put the engine into a permanent error state.
class CheckpointError : public IoError {
 public:
  using IoError::IoError;
};

// A peer rank disconnected, timed out or called a different collective, or the process group was
// aborted. All later collectives of the group fail too.
class CommError : public Error {
 public:
  using Error::Error;
};

// Formats an errno value: "No space left on device (errno 28)".
std::string format_errno(int error_number);

// Throws the Error of a failed SHARDLINE_CHECK.
[[noreturn]] void throw_check_failure(std::string_view condition, std::string_view file, int line);

}  // namespace shardline

// Checks an internal invariant, in release builds too. Throws Error if `condition` is false.
#define SHARDLINE_CHECK(condition) \
  ((condition) ? void() : ::shardline::throw_check_failure(#condition, __FILE__, __LINE__))
