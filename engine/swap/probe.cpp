#include "engine/swap/probe.h"

#include <sys/vfs.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <random>

#include "accelerator/cpu/memory.h"
#include "engine/swap/io_queue.h"

namespace shardline::swap {
namespace {

constexpr Bytes kRequestSize = kMiB * 2;
constexpr int kMaxInFlightRequests = 6;

std::vector<std::string> get_file_system_warnings(std::uint32_t file_system, bool uses_direct_io) {
  constexpr const char* kRamAdvice =
      "so swap files use RAM instead of freeing it. Choose a directory on a drive.";
  constexpr const char* kNetworkAdvice = "so each step does network I/O. Choose a local drive.";
  // Keyed by the magic numbers of statfs(2).
  const std::map<std::uint32_t, std::pair<const char*, const char*>> unsuitable_file_systems = {
      {0x01021994, {"tmpfs", kRamAdvice}},
      {0x858458f6, {"ramfs", kRamAdvice}},
      {0x00006969, {"NFS", kNetworkAdvice}},
      {0xff534d42, {"CIFS", kNetworkAdvice}},
      {0xfe534d42, {"SMB", kNetworkAdvice}},
      {0x0bd00bd0, {"Lustre", kNetworkAdvice}},
      {0x47504653, {"GPFS", kNetworkAdvice}},
      {0x00c36400, {"CephFS", kNetworkAdvice}},
      {0x19830326, {"BeeGFS", kNetworkAdvice}},
      {0x01021997, {"9P", kNetworkAdvice}},
      {0x65735546, {"FUSE", "which is slow and often remote. Choose a local drive."}}};

  std::vector<std::string> warnings;
  if (const auto entry = unsuitable_file_systems.find(file_system);
      entry != unsuitable_file_systems.end()) {
    warnings.push_back(fmt::format("This is {}, {}", entry->second.first, entry->second.second));
  }
  if (!uses_direct_io) {
    warnings.emplace_back(
        "This file system does not support direct I/O, so these rates measure the page cache.");
  }
  return warnings;
}

// Makes one sequential pass over `file`, cycling through `directions`. Returns bytes per second.
double measure_bandwidth(IoQueue& queue, const SwapFile& file, ByteSpan buffer,
                         std::vector<Direction> directions) {
  std::vector<Transfer> transfers(kMaxInFlightRequests);
  const auto start = std::chrono::steady_clock::now();
  for (std::int64_t i = 0; i < file.size() / kRequestSize; ++i) {
    transfers[i % kMaxInFlightRequests].wait();
    transfers[i % kMaxInFlightRequests] = queue.start_transfer(
        directions[i % directions.size()],
        {{&file, kRequestSize * i,
          subspan(buffer, kRequestSize * (i % kMaxInFlightRequests), kRequestSize)}});
  }
  for (Transfer& transfer : transfers) transfer.wait();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return static_cast<double>(file.size().value()) / elapsed.count();
}

}  // namespace

DriveInfo probe_drive(const std::filesystem::path& directory) {
  struct statfs status {};
  statfs(directory.c_str(), &status);  // If this fails, SwapFile reports the cause.
  const Bytes free_bytes(static_cast<std::int64_t>(status.f_bavail) * status.f_bsize);
  const SwapFile file(
      directory, std::clamp(kRequestSize * (free_bytes / 4 / kRequestSize), kRequestSize, kGiB));

  // Some drives compress, so the data is random.
  const accelerator::Buffer buffer =
      accelerator::cpu::map_pinned_memory(kRequestSize * kMaxInFlightRequests, kDiskAlignment);
  std::ranges::generate(buffer.as<std::uint64_t>(), std::mt19937_64());
  IoQueue queue(create_backend(IoBackendKind::kAuto));
  using enum Direction;
  const double first_write_bandwidth = measure_bandwidth(queue, file, buffer.get_bytes(), {kWrite});
  return {.io_backend = queue.get_backend_kind(),
          .direct_io = file.uses_direct_io(),
          .free_bytes = free_bytes,
          .read_bandwidth = measure_bandwidth(queue, file, buffer.get_bytes(), {kRead}),
          .write_bandwidth = measure_bandwidth(queue, file, buffer.get_bytes(), {kWrite}),
          .mixed_bandwidth = measure_bandwidth(queue, file, buffer.get_bytes(), {kRead, kWrite}),
          .first_write_bandwidth = first_write_bandwidth,
          .warnings = get_file_system_warnings(static_cast<std::uint32_t>(status.f_type),
                                               file.uses_direct_io())};
}

}  // namespace shardline::swap
