#pragma once

#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/io/files.h"
#include "engine/config/config.h"
#include "engine/plan/buffer_kind.h"

namespace shardline::checkpoint {

inline constexpr int kFormatVersion = 2;
inline constexpr std::string_view kManifestName = "manifest.json";
inline constexpr Bytes kMaxManifestSize = kMiB * 64;

struct TrainingCounters {
  std::int64_t step_count = 0;
  std::int64_t update_count = 0;                       // Steps that were not skipped.
  std::optional<config::LossScale::State> loss_scale;  // If the loss is scaled.
  std::uint64_t seed = 0;                              // The accelerator's RNG seed.
};

struct SavedParameter {
  std::string name;
  std::vector<std::int64_t> shape;  // Including the experts of all ranks.
  DType dtype = DType::kFloat32;
  // The number of updates: one count, or one for each equal partition of the elements.
  std::vector<std::int64_t> update_counts;
  // Set if the files omit the weight. See parameter_checksum.h.
  std::optional<std::uint64_t> checksum;

  // The next three describe the step that was in progress at the save.
  // Empty, or for each partition whether it has a gradient.
  std::vector<std::int64_t> has_gradient;
  // kGradient or kGradientAccumulator, if any gradient has been reduced.
  std::optional<plan::BufferKind> gradient_kind;
  bool has_local_gradient = false;  // Whether the ranks' files have unreduced gradient sums.

  // Returns the indices [first, end) of the partitions that overlap `numel` elements at `offset`.
  std::pair<std::int64_t, std::int64_t> find_partitions(Elements offset, Elements numel) const;
  // Throws CheckpointError if the partitions that overlap that range have different update counts.
  std::int64_t get_update_count(Elements offset, Elements numel) const;
};

struct SavedFile {
  int rank = 0;
  int index = 0;
  Bytes size;
  Bytes header_size;
  std::uint64_t header_checksum = 0;  // The header contains the checksums of the data.
};

// The contents of manifest.json. Creating that file commits the checkpoint.
struct Manifest {
  // Identifies the save. File names are derived from it, so a manifest cannot refer to other files.
  std::uint64_t id = 0;
  int world_size = 1;
  int expert_parallel_size = 1;
  TrainingCounters counters;
  std::vector<SavedParameter> parameters;
  std::vector<SavedFile> files;  // Sorted by rank and then by index.
  ExportLayout layout;
  std::int64_t backward_count = 0;  // Of the step that was in progress at the save.
  // Whether a frozen parameter or a buffer that is not listed keeps its live value in a load.
  bool omits_frozen = false;
  int version = kFormatVersion;

  std::string serialize() const;
  // Both throw CheckpointError.
  static Manifest parse(std::string_view text);
  static Manifest read(const Path& directory);
};

std::string get_shard_file_name(std::uint64_t id, int rank, int index);

// The format of checksums and IDs: 16 hexadecimal digits. from_hex() is empty for any other `text`.
std::string to_hex(std::uint64_t value);
std::optional<std::uint64_t> from_hex(std::string_view text);

}  // namespace shardline::checkpoint
