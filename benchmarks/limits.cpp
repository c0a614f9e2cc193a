// Compares the Adam kernel with the memory bandwidth, and the NVMe step with the drive bandwidth.
//
//   limits [DIRECTORY] [Google Benchmark's options]
#include "benchmarks/limits.h"

#include <algorithm>
#include <map>

#include <benchmark/benchmark.h>
#include <fmt/core.h>

namespace shardline::benchmarks {
namespace {

struct Samples {
  std::vector<double> seconds;  // Sorted.
  double bytes = 0;

  double get_median() const { return seconds.at(seconds.size() / 2); }
  double get_bandwidth() const { return seconds.empty() ? 0 : bytes / get_median(); }
};

class ComparisonReporter final : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& /*context*/) override { return true; }
  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      if (run.run_type != Run::RT_Iteration) continue;
      Samples& samples = samples_by_name_[run.run_name.function_name];
      samples.seconds.push_back(run.real_accumulated_time);
      std::ranges::sort(samples.seconds);
      samples.bytes = run.counters.at("bytes");
    }
  }

  void print_comparison(const Comparison& comparison) {
    double bandwidth_limit = 0;
    for (const Case& test_case : comparison.baselines) {
      bandwidth_limit = std::max(bandwidth_limit, samples_by_name_[test_case.name].get_bandwidth());
    }
    fmt::print("\n{:<44}{:>8}{:>16}{:>9}{:>8}{:>10}\n", "", "ms", "range", "B/param", "GB/s",
               "of limit");
    for (const auto* cases : {&comparison.baselines, &comparison.candidates}) {
      for (const Case& test_case : *cases) {
        const Samples& samples = samples_by_name_[test_case.name];
        if (samples.seconds.empty()) continue;
        fmt::print("{:<44}{:>8.1f}{:>16}{:>9.2f}{:>8.2f}{:>9.0f}%\n", test_case.name,
                   samples.get_median() * 1e3,
                   fmt::format("{:.0f}-{:.0f}", samples.seconds.front() * 1e3,
                               samples.seconds.back() * 1e3),
                   samples.bytes / kParameterCount, samples.get_bandwidth() / 1e9,
                   samples.get_bandwidth() / bandwidth_limit * 100);
      }
    }
  }

 private:
  std::map<std::string, Samples> samples_by_name_;
};

// Interleaves the trials of all cases, so that drift in the machine's speed affects them equally.
void run_comparison(const Comparison& comparison) {
  constexpr int kTrialCount = 11;
  for (int trial = 0; trial < kTrialCount; ++trial) {
    for (const auto* cases : {&comparison.baselines, &comparison.candidates}) {
      for (const Case& test_case : *cases) {
        const auto body = [&test_case, trial](benchmark::State& state) {
          if (trial == 0) {  // A warm-up pass faults in the pages and allocates the file extents.
            test_case.prepare();
            test_case.run();
          }
          test_case.prepare();
          while (state.KeepRunning()) {
            state.counters["bytes"] = static_cast<double>(test_case.run().value());
          }
        };
        benchmark::RegisterBenchmark(test_case.name.c_str(), body)->Iterations(1)->UseRealTime();
      }
    }
  }
  ComparisonReporter reporter;
  benchmark::RunSpecifiedBenchmarks(&reporter);
  benchmark::ClearRegisteredBenchmarks();
  reporter.print_comparison(comparison);
}

}  // namespace
}  // namespace shardline::benchmarks

int main(int argc, char** argv) try {
  using namespace shardline::benchmarks;
  benchmark::Initialize(&argc, argv);
  run_comparison(make_memory_comparison());
  run_comparison(make_offload_comparison(argc > 1 ? argv[1] : "."));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
