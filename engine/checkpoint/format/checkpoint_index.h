#pragma once

#include <deque>
#include <functional>
#include <map>

#include "engine/checkpoint/format/manifest.h"
#include "engine/checkpoint/format/safetensors.h"
#include "engine/checkpoint/io/file_reader.h"

namespace shardline::checkpoint {

// A tensor that holds consecutive elements of a larger one is named "<key>/<offset>" in its file.
// These functions return the keys.
// `slots` are those of the parameter's optimizer, and are required if `kind` is a state slot.
std::string get_buffer_key(std::string_view parameter, plan::BufferKind kind,
                           std::span<const plan::StateSlot> slots = {});
// Returns the buffers that are stored for a parameter that has been updated: its master and its
// `slots`.
std::vector<plan::BufferKind> list_state_kinds(std::span<const plan::StateSlot> slots);
std::string get_hook_key(std::string_view parameter, std::string_view state);
// The key of a rank-local value of the step that was in progress at the save.
std::string get_pending_key(std::string_view parameter, std::string_view name);
std::string get_attachment_key(std::string_view name, bool shared);

// Consecutive elements of a tensor, and their location in a file that `rank` saved.
struct TensorChunk {
  int rank;
  Range range;
  // Empty for ops::MomentBlock data. Its first block contains element `range.offset`.
  std::optional<DType> dtype;
  FileRange file_range;

  TensorChunk intersect(Range requested_range) const;
};

struct SavedAttachment {
  int rank;
  bool shared;
  TensorInfo tensor;
  FileRange file_range;
};

// Maps tensor keys and element ranges to ranges of a checkpoint's files. All methods throw
// CheckpointError.
class CheckpointIndex {
 public:
  // Returns whether to add `chunk` of the tensor `key` to the index.
  using ChunkFilter = std::function<bool(const std::string& key, const TensorChunk& chunk)>;

  explicit CheckpointIndex(const Path& directory);

  const Manifest& get_manifest() const { return manifest_; }
  const std::deque<ChecksummedFile>& get_files() const { return files_; }
  const std::vector<SavedAttachment>& get_attachments() const { return attachments_; }

  void check_file_size(const SavedFile& file) const;
  // Reads the headers of the files of `rank`, unless it has already been added.
  void add_rank(int rank, const ChunkFilter& filter = {});
  void add_all_ranks();

  // Returns the chunks of `key`, sorted by offset and then by rank.
  std::span<const TensorChunk> get_chunks(const std::string& key);
  // Returns the consecutive chunks of `key` that cover exactly `range`.
  std::vector<TensorChunk> locate_chunks(const std::string& key, Range range);
  // As locate_chunks(), from the master in the partitions of `parameter` that have been updated,
  // and from the weight in the others.
  std::vector<TensorChunk> locate_values(const SavedParameter& parameter, Range range);

 private:
  struct Entry {
    std::vector<TensorChunk> chunks;
    bool is_sorted = true;
  };

  void add_file(const SavedFile& file, const ChunkFilter& filter);
  void add_tensor(TensorInfo tensor, int rank, const ChunkFilter& filter);

  Path directory_;
  Manifest manifest_;
  std::vector<bool> is_rank_added_;  // By rank.
  std::deque<ChecksummedFile> files_;
  std::map<std::string, Entry> entries_;
  std::vector<SavedAttachment> attachments_;
};

void schedule_reads(FileReader& reader, std::span<const TensorChunk> chunks);
// Reads `chunks` consecutively into `output`, converting them to its dtype. `encoding` is that of
// any quantized chunks.
void read_chunks(FileReader& reader, std::span<const TensorChunk> chunks, TensorView output,
                 ops::Moment encoding = ops::Moment::kFirst);

}  // namespace shardline::checkpoint
