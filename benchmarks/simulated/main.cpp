// Predicts iteration times on a GPU by running the engine on the simulator in timed mode.
//
//   bench_simulated SWAP_DIRECTORY OUTPUT_DIRECTORY
#include <sys/prctl.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

#include <fmt/core.h>

#include "benchmarks/simulated/host_rates.h"
#include "benchmarks/simulated/lower_bound.h"
#include "benchmarks/simulated/report.h"
#include "tests/cpp/simulator/simulator.h"
#include "tests/cpp/simulator/timed_mode.h"

void shardline::simulator::report_violation(const std::string& message) {
  fmt::print(stderr, "Simulated GPU: {}\n", message);
  std::abort();  // Any thread may call this, and later times would be invalid.
}

namespace shardline::benchmarks {
namespace {

using simulator::Seconds;

// The optimizer state of the model is far larger than a CPU's cache.
constexpr Elements kUnitNumel = Elements{8} << 20;
// The duration keeps the run short on a slow host.
constexpr IntervalLimits kIntervalLimits = {.min_count = 3, .max_count = 9, .duration = Seconds(2)};

double to_reported_ms(Seconds time_per_parameter) {
  return time_per_parameter.count() * kReportedParameterCount * 1e3;
}

// The CPU and the disk are not simulated, so the GPU is slowed by the factor that separates this
// host's DRAM rate from the profile's. Measured times are divided by the same factor.
void run_profile(const Profile& profile, double host_dram_rate,
                 const std::filesystem::path& swap_directory, std::vector<Result>& results) {
  const double slowdown = profile.rates.dram_bytes_per_second / host_dram_rate;
  const auto& [link_rate, device_memory_rate, flop_rate, dram_rate] = profile.rates;
  const simulator::Rates scaled_rates = {link_rate / slowdown, device_memory_rate / slowdown,
                                         flop_rate / slowdown, dram_rate / slowdown};
  print_profile_header(profile);

  double disk_rate = INFINITY;  // The bound of a case without NVMe does not depend on it.
  for (const Case& test_case : kCases) {
    // A drive's rate drifts, so it is measured right before the case.
    if (test_case.optimizer == Tier::kNvme) {
      disk_rate = measure_disk_rate(swap_directory) * slowdown;
    }
    simulator::HostClock clock;
    const simulator::TimedMode timed_mode(0, scaled_rates, clock);
    TrainingLoop loop(test_case, kUnitNumel, swap_directory);
    for (const int token_count : kTokenCounts) {
      const Measurement measurement = loop.measure_iterations(token_count, kIntervalLimits);
      results.push_back(
          {profile, test_case, token_count, measurement,
           to_reported_ms(measurement.iteration_time / slowdown / (kUnitCount * kUnitNumel)),
           to_reported_ms(get_lower_bound(test_case, token_count, profile, disk_rate)),
           to_reported_ms(get_compute_time(test_case, token_count, profile))});
      print_result_row(results.back());
    }
  }
  fmt::print("\nThe disk measured {:.2f} GB/s, which scales to {:.1f} GB/s.\n",
             disk_rate / slowdown / 1e9, disk_rate / 1e9);
}

void run_benchmark(const std::filesystem::path& swap_directory,
                   const std::filesystem::path& output_directory) {
  // By default a sleep may end 50 microseconds late. Threads started from here on inherit this.
  prctl(PR_SET_TIMERSLACK, 1);
  const std::filesystem::path results_path = output_directory / "results.json";
  std::filesystem::create_directories(output_directory);
  std::filesystem::remove(results_path);  // A failed run must not leave an earlier run's results.

  const double dram_rate = measure_dram_rate();
  fmt::print("No GPU is used. This host's DRAM measured {:.1f} GB/s.\n", dram_rate / 1e9);
  std::vector<Result> results;
  for (const Profile& profile : kProfiles) run_profile(profile, dram_rate, swap_directory, results);
  print_ratio_table(results);
  write_results(results, results_path);
  fmt::print("\nWrote {}\n", results_path.string());
}

}  // namespace
}  // namespace shardline::benchmarks

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::fputs("Usage: bench_simulated SWAP_DIRECTORY OUTPUT_DIRECTORY\n", stderr);
    return 2;
  }
  shardline::benchmarks::run_benchmark(argv[1], argv[2]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
