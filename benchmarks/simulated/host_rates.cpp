#include "benchmarks/simulated/host_rates.h"

#include <algorithm>
#include <chrono>
#include <cstdio>

#include <fmt/core.h>

#include "accelerator/cpu/memory.h"
#include "base/host.h"
#include "engine/swap/probe.h"
#include "ops/cpu/thread_pool.h"

namespace shardline::benchmarks {

// The fastest of several read-modify-write passes over a buffer that is larger than any cache.
// Like Adam, a thread interleaves several arrays, which keeps more cache misses in flight.
double measure_dram_rate() {
  constexpr int kPassCount = 20;
  constexpr int kArrayCount = 4;
  constexpr Elements kChunkNumel = 1 << 15;
  constexpr Elements kLineNumel = 8;
  const ops::cpu::ThreadPool thread_pool(get_cpus_per_rank(1));
  const accelerator::Buffer buffer = accelerator::cpu::map_memory(kGiB, kDiskAlignment);
  const std::span values = buffer.as<std::uint64_t>();
  const Elements array_numel = std::ssize(values) / kArrayCount;
  const auto increment_chunk = [data = values.data(), array_numel](std::int64_t chunk) {
    for (Elements offset = 0; offset < kChunkNumel; offset += kLineNumel) {
      for (int array = 0; array < kArrayCount; ++array) {
        std::uint64_t* line = data + array * array_numel + chunk * kChunkNumel + offset;
        for (Elements index = 0; index < kLineNumel; ++index) ++line[index];
      }
    }
  };

  auto min_duration = std::chrono::duration<double>::max();
  for (int pass = 0; pass < kPassCount; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    thread_pool.parallel_for(array_numel / kChunkNumel, increment_chunk);
    min_duration =
        std::min<decltype(min_duration)>(min_duration, std::chrono::steady_clock::now() - start);
  }
  return 2 * static_cast<double>(buffer.size().value()) / min_duration.count();
}

double measure_disk_rate(const std::filesystem::path& swap_directory) {
  constexpr int kProbeCount = 4;  // One probe of a virtual disk can be a quarter below the next.
  double rate = 0;
  for (int index = 0; index < kProbeCount; ++index) {
    const swap::DriveInfo drive = swap::probe_drive(swap_directory);
    rate = std::max({rate, drive.read_bandwidth, drive.write_bandwidth, drive.mixed_bandwidth});
    if (index > 0) continue;
    for (const std::string& warning : drive.warnings) {
      fmt::print(stderr, "{}: {}\n", swap_directory.string(), warning);
    }
  }
  return rate;
}

}  // namespace shardline::benchmarks
