#include "base/profiler.h"

#include <pthread.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace shardline {
namespace {

std::string to_json_line(const nlohmann::json& event) {
  return event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

double to_microseconds(Profiler::Clock::duration duration) {
  return std::chrono::duration<double, std::micro>(duration).count();
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): only an allocation failure could throw.
Profiler::Span::~Span() {
  const std::chrono::nanoseconds elapsed = Clock::now() - start_;
  if (stall_) profiler_.stall_nanoseconds_[static_cast<int>(*stall_)] += elapsed.count();
  // Most waits are for an event that has already completed. They are omitted from the trace.
  if (!stall_ || elapsed > std::chrono::microseconds(20)) {
    profiler_.record_span(name_, detail_, start_);
  }
}

Profiler::Profiler(const std::optional<std::filesystem::path>& trace_path, int rank) : rank_(rank) {
  if (!trace_path) return;
  is_tracing_ = true;
  path_ = *trace_path;
  if (rank > 0) {
    path_.replace_extension(fmt::format("{}{}", rank, trace_path->extension().string()));
  }
  file_.open(path_);
  file_ << "[\n"
        << to_json_line({{"ph", "M"},
                         {"name", "process_name"},
                         {"pid", rank},
                         {"args", {{"name", fmt::format("rank {}", rank)}}}});
  flush();
}

// The closing bracket is optional in the trace format, so a trace is readable after a crash.
Profiler::~Profiler() {
  if (is_tracing_) file_ << "\n]\n";
}

Profiler::Span Profiler::start_stall(Stall cause, std::string_view detail) {
  constexpr std::array kNames = {"stalled on disk", "stalled on network", "stalled on update"};
  return {*this, kNames.at(static_cast<int>(cause)), detail, cause};
}

void Profiler::record_span(std::string_view name, std::string_view detail,
                           Clock::time_point start) {
  if (!is_tracing_) return;
  const int thread_id = gettid();
  const std::string line = to_json_line({{"ph", "X"},
                                         {"name", name},
                                         {"pid", rank_},
                                         {"tid", thread_id},
                                         {"ts", to_microseconds(start.time_since_epoch())},
                                         {"dur", to_microseconds(Clock::now() - start)},
                                         {"args", {{"detail", detail}}}});
  const std::lock_guard lock(mutex_);
  if (named_threads_.insert(thread_id).second) {
    std::array<char, 16> thread_name{};
    pthread_getname_np(pthread_self(), thread_name.data(), thread_name.size());
    file_ << ",\n"
          << to_json_line({{"ph", "M"},
                           {"name", "thread_name"},
                           {"pid", rank_},
                           {"tid", thread_id},
                           {"args", {{"name", thread_name.data()}}}});
  }
  file_ << ",\n" << line;
}

void Profiler::flush() {
  const std::lock_guard lock(mutex_);
  if (is_tracing_ && !file_.flush()) {
    throw IoError("Cannot write the timeline '{}': {}. Choose another path for `trace`.",
                  path_.string(), format_errno(errno));
  }
}

}  // namespace shardline
