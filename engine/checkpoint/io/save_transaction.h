#pragma once

#include "engine/checkpoint/format/manifest.h"

namespace shardline::checkpoint {

// Rank 0's exclusive lock on a checkpoint directory, and the atomic commit of one save to it.
//
// The names of a save's files contain its ID, so they never overwrite the existing checkpoint.
// Renaming the manifest commits the new one. An empty marker file is created for a save before its
// files can become stale. Only the files of marked saves are ever removed, by this transaction or a
// later one.
class SaveTransaction {
 public:
  // Creates and locks `directory`, and removes stale files. Throws CheckpointError if another save
  // holds the lock, or if `directory` has a manifest.json that Shardline did not write.
  explicit SaveTransaction(Path directory);
  SaveTransaction(const SaveTransaction&) = delete;
  SaveTransaction& operator=(const SaveTransaction&) = delete;
  // Removes the stale files: the previous checkpoint's after a commit, and otherwise this save's.
  ~SaveTransaction();

  std::uint64_t get_id() const { return id_; }

  // All files that `manifest` lists must be durable.
  void commit(const Manifest& manifest) const;
  // Removes the current manifest, so that the destructor removes its files as stale.
  void remove_checkpoint() const;

 private:
  std::optional<std::uint64_t> read_current_id() const;
  void write_marker_file(std::uint64_t id) const;
  void remove_stale_files() const;

  Path directory_;
  std::unique_ptr<swap::File> lock_;
  std::uint64_t id_;
};

}  // namespace shardline::checkpoint
