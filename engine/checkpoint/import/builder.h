#pragma once

#include "engine/checkpoint/format/manifest.h"

namespace shardline::checkpoint {

struct ImportedParameter {
  std::string name;
  std::vector<std::int64_t> shape;
  DType dtype = DType::kFloat32;  // In the model.
  std::int64_t update_count = 0;
  // The dtype of the values of a parameter without updates: fp32 if it has a master.
  DType value_dtype = DType::kFloat32;
};

// The training state of another engine, apart from the parameters' data.
struct ImportedState {
  TrainingCounters counters;
  std::vector<ImportedParameter> parameters;
  bool omits_frozen = false;
  std::vector<Attachment> attachments;
  ExportLayout layout;
};

// Returns the next bytes of the parameters' data, valid until the next call, or an empty span at
// the end. The data is in the order of ImportedState::parameters: the fp32 master, exp_avg and
// exp_avg_sq of a parameter with updates, and otherwise its values. Chunks may have any size.
using ChunkReader = std::function<ConstByteSpan()>;

// Writes `state` as a checkpoint of one rank, atomically and through fixed staging buffers.
// Throws CheckpointError if it cannot write, or if `read_chunk` returns too few or too many bytes.
// After that, or an exception from `read_chunk`, the files in `directory` are unchanged.
void build_checkpoint(const Path& directory, const ImportedState& state,
                      const ChunkReader& read_chunk);

}  // namespace shardline::checkpoint
