#pragma once

#include <filesystem>

// Both rates are in bytes per second on this machine, and count bytes read and bytes written.
namespace shardline::benchmarks {

// Uses the engine's default thread count.
double measure_dram_rate();

// Returns the maximum of the read, write and mixed rates of the drive that holds `swap_directory`.
// Throws IoError.
double measure_disk_rate(const std::filesystem::path& swap_directory);

}  // namespace shardline::benchmarks
