#include "base/paths.h"
#include "engine/checkpoint/format/checkpoint_index.h"
#include "engine/checkpoint/import/detection.h"
#include "engine/optim/adam.h"

namespace shardline::checkpoint {

std::string inspect_checkpoint(const Path& checkpoint, const ProgressCallback& progress) {
  CheckpointIndex checkpoint_index(resolve_checkpoint_directory(to_local_path(checkpoint)));
  checkpoint_index.add_all_ranks();
  // A manifest does not name its optimizer, because formats 1 and 2 store only Adam state.
  const std::vector<plan::StateSlot> slots = optim::create_adam_spec().state_slots;
  for (const SavedParameter& parameter : checkpoint_index.get_manifest().parameters) {
    if (parameter.checksum) continue;  // An excluded frozen parameter has no values.
    const Elements numel = plan::compute_numel(parameter.shape);
    checkpoint_index.locate_values(parameter, {0, numel});
    const Elements partition_numel = numel / std::ssize(parameter.update_counts);
    for (std::int64_t i = 0; i < std::ssize(parameter.update_counts); ++i) {
      for (const plan::BufferKind kind : std::span(plan::kStateSlotKinds).first(slots.size())) {
        if (parameter.update_counts[i] > 0) {
          checkpoint_index.locate_chunks(get_buffer_key(parameter.name, kind, slots),
                                         {i * partition_numel, partition_numel});
        }
      }
    }
  }

  const StandaloneStaging staging;
  FileReader reader(staging.read_staging);
  std::vector<FileRange> ranges;
  constexpr Bytes kMaxRangeSize = kMiB * 64;
  for (const ChecksummedFile& file : checkpoint_index.get_files()) {
    for (Bytes offset; offset < file.data_size; offset += kMaxRangeSize) {
      reader.schedule_read(ranges.emplace_back(
          FileRange{&file, offset, std::min(kMaxRangeSize, file.data_size - offset)}));
    }
  }
  for (const FileRange& range : ranges) {
    reader.read(range, nullptr);
    if (progress) progress(reader.get_bytes_read(), reader.get_scheduled_bytes());
  }
  return checkpoint_index.get_manifest().serialize();
}

}  // namespace shardline::checkpoint
