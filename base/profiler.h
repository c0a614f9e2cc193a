#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>

namespace shardline {

// The cause of a stall of the caller's thread.
enum class Stall : std::uint8_t {
  kDisk,     // Reads of weights from NVMe, or writes of gradients to it.
  kNetwork,  // Other ranks, and the remaining work of all-gathers and reductions.
  kUpdate,   // The optimizer update, including its reads and writes.
};

// Accumulates the stall time of each cause, and optionally writes a timeline in the Chrome trace
// format, which Perfetto opens. All methods are thread-safe.
class Profiler {
 public:
  using Clock = std::chrono::steady_clock;

  // Measures the time from its construction to its destruction, on the track of the calling thread.
  class [[nodiscard]] Span {
   public:
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span();  // NOLINT(bugprone-exception-escape)

   private:
    friend class Profiler;
    Span(Profiler& profiler, std::string_view name, std::string_view detail,
         std::optional<Stall> stall)
        : profiler_(profiler), name_(name), detail_(detail), stall_(stall) {}

    Profiler& profiler_;
    std::string_view name_;
    std::string_view detail_;
    std::optional<Stall> stall_;
    Clock::time_point start_ = Clock::now();
  };

  Profiler() = default;
  // Writes the timeline to `trace_path`, if it is set. A nonzero `rank` is inserted before the file
  // extension. Throws IoError.
  Profiler(const std::optional<std::filesystem::path>& trace_path, int rank);
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  // `name` and `detail` must outlive the span.
  Span start_span(std::string_view name, std::string_view detail = {}) {
    return {*this, name, detail, {}};
  }
  Span start_stall(Stall cause, std::string_view detail = {});

  std::chrono::nanoseconds get_stall_time(Stall cause) const {
    return std::chrono::nanoseconds(stall_nanoseconds_.at(static_cast<int>(cause)));
  }

  bool is_tracing() const { return is_tracing_; }
  void record_span(std::string_view name, std::string_view detail, Clock::time_point start);

  // Flushes the recorded spans to the trace file, which is then readable. Throws IoError.
  void flush();

 private:
  std::array<std::atomic<std::int64_t>, 3> stall_nanoseconds_{};
  bool is_tracing_ = false;
  int rank_ = 0;
  std::filesystem::path path_;
  std::mutex mutex_;
  std::ofstream file_;
  std::set<int> named_threads_;
};

}  // namespace shardline
