#pragma once

#include <filesystem>
#include <span>

#include "benchmarks/simulated/training_loop.h"

namespace shardline::benchmarks {

// Times are reported for a model of this many parameters on the profile's machine.
inline constexpr double kReportedParameterCount = 1e9;

struct Result {
  Profile profile;
  Case test_case;
  int token_count;
  Measurement measurement;
  double iteration_ms;
  double lower_bound_ms;
  double compute_ms;
};

// All tables are Markdown. The first two print one table for a profile, a row at a time.
void print_profile_header(const Profile& profile);
void print_result_row(const Result& result);
// The table of docs/simulator.md. `results` is ordered by profile, then case, then token count.
void print_ratio_table(std::span<const Result> results);

// Throws IoError.
void write_results(std::span<const Result> results, const std::filesystem::path& path);

}  // namespace shardline::benchmarks
