#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "base/tier.h"

namespace shardline::swap {

struct DriveInfo {
  IoBackendKind io_backend;
  bool direct_io;
  Bytes free_bytes;
  // In bytes per second. `mixed_bandwidth` is for concurrent reads and writes, as in a step.
  double read_bandwidth;
  double write_bandwidth;
  double mixed_bandwidth;
  // For extents that have never been written, as in a checkpoint, which is slower.
  double first_write_bandwidth = 0;
  std::vector<std::string> warnings;
};

// Benchmarks the drive that contains `directory` with the engine's I/O pattern, and writes up to 3
// GiB. Throws IoError.
DriveInfo probe_drive(const std::filesystem::path& directory);

}  // namespace shardline::swap
