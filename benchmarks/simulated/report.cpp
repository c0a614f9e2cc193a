#include "benchmarks/simulated/report.h"

#include <algorithm>
#include <cstdio>
#include <fstream>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

namespace shardline::benchmarks {
namespace {

std::string_view get_config_value(Tier tier) {
  if (tier == Tier::kDevice) return "none";
  return tier == Tier::kRam ? "cpu" : "nvme";
}

double get_ratio(const Result& result) {
  return result.iteration_ms / result.lower_bound_ms;
}

}  // namespace

void print_profile_header(const Profile& profile) {
  constexpr double kGiga = 1e9;
  fmt::print(
      "\nPredictions for {:g}B parameters on {}: {:g} TFLOP/s; GB/s: GPU memory {:g}, PCIe {:g} "
      "each way, DRAM {:g}.\nCopies are in bytes per parameter, and times in ms.\n\n",
      kReportedParameterCount / kGiga, profile.name, profile.rates.flops_per_second / 1e12,
      profile.rates.device_memory_bytes_per_second / kGiga,
      profile.rates.link_bytes_per_second / kGiga, profile.rates.dram_bytes_per_second / kGiga);
  fmt::print(
      "| {:<35} | Tokens |   H2D |   D2H |   D2D | Waits | Allocations | Compute | Lower bound "
      "| Predicted | Ratio |\n|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|\n",
      "Case");
}

void print_result_row(const Result& result) {
  const Measurement& counts = result.measurement;
  fmt::print(
      "| {:<35} | {:6} | {:5.2f} | {:5.2f} | {:5.2f} | {:5} | {:11} | {:7.1f} | {:11.1f} "
      "| {:9.1f} | {:5.2f} |\n",
      result.test_case.name, result.token_count, counts.h2d_bytes_per_parameter,
      counts.d2h_bytes_per_parameter, counts.d2d_bytes_per_parameter, counts.blocking_wait_count,
      counts.device_allocation_count, result.compute_ms, result.lower_bound_ms, result.iteration_ms,
      get_ratio(result));
  std::fflush(stdout);
}

void print_ratio_table(std::span<const Result> results) {
  SHARDLINE_CHECK(results.size() == kProfiles.size() * kCases.size() * kTokenCounts.size());
  fmt::print("\nPredicted iteration time over the lower bound, by profile and token count:\n\n");
  std::string header = "| Case |";
  std::string alignment = "|---|";
  for (const Profile& profile : kProfiles) {
    for (const int token_count : kTokenCounts) {
      if (token_count == kTokenCounts.front()) header += fmt::format(" {}:", profile.name);
      header += fmt::format(" {} |", token_count);
      alignment += "--:|";
    }
  }
  fmt::print("{}\n{}\n", header, alignment);
  for (const Case& test_case : kCases) {
    fmt::print("| {} |", test_case.name);
    for (const Result& result : results) {
      if (result.test_case.name == test_case.name) fmt::print(" {:.2f} |", get_ratio(result));
    }
    fmt::print("\n");
  }
  if (std::ranges::any_of(results, [](const Result& result) { return get_ratio(result) < 1; })) {
    fmt::print(
        "\nA ratio is below 1, so the disk was faster than when its rate was measured, or "
        "lower_bound.cpp counts bytes that the engine does not need. Rerun on an idle host.\n");
  }
}

void write_results(std::span<const Result> results, const std::filesystem::path& path) {
  auto rows = nlohmann::ordered_json::array();
  for (const Result& result : results) {
    const Measurement& counts = result.measurement;
    rows.push_back({{"profile", result.profile.name},
                    {"stage", result.test_case.stage},
                    {"optimizer", get_config_value(result.test_case.optimizer)},
                    {"parameters", get_config_value(result.test_case.parameters)},
                    {"frozen", result.test_case.frozen},
                    {"micro_batch_count", result.test_case.micro_batch_count},
                    {"token_count", result.token_count},
                    {"device_memory_bytes",
                     result.test_case.cache_bytes_per_parameter * kReportedParameterCount},
                    {"h2d_bytes_per_parameter", counts.h2d_bytes_per_parameter},
                    {"d2h_bytes_per_parameter", counts.d2h_bytes_per_parameter},
                    {"d2d_bytes_per_parameter", counts.d2d_bytes_per_parameter},
                    {"blocking_wait_count", counts.blocking_wait_count},
                    {"device_allocation_count", counts.device_allocation_count},
                    {"iteration_ms", result.iteration_ms},
                    {"lower_bound_ms", result.lower_bound_ms},
                    {"compute_ms", result.compute_ms}});
  }
  std::ofstream file(path);
  file << rows.dump(2) << '\n';
  file.close();
  if (!file) throw IoError("Cannot write {}. Check its directory and free space.", path.string());
}

}  // namespace shardline::benchmarks
