#pragma once

#include <set>

#include "engine/checkpoint/io/files.h"

namespace shardline::checkpoint {

// Replaces the files of an export in a directory atomically, and changes no other file there. The
// directory itself is never renamed, so it may be a mount point or a working directory.
//
// Note [Publishing through one link]
// The transaction's directory has the staged files in new/. publish() then
//   1. hard-links each file that it replaces into old/, and points the symlink `current` at old/;
//   2. replaces each public path by a symlink through `current`, which changes no contents;
//   3. points `current` at new/, which is the commit;
//   4. renames the files under `current` over their symlinks, and removes the dangling symlinks.
// Step 4 is also the recovery: it rolls back before the commit, and forward after it.
//
// Note [Publishing without links]
// All old weights are removed before any file is replaced, and the new weights come last. So an
// interrupted export cannot be opened, but is never a mixture. The name of the staged directory
// records the phase, from which the recovery rolls forward.
class ExportTransaction {
 public:
  // Creates and locks `directory`, recovers from an interrupted export, and creates an empty
  // staging directory. Throws CheckpointError, also if another process holds the lock.
  explicit ExportTransaction(Path directory);
  ExportTransaction(const ExportTransaction&) = delete;
  ExportTransaction& operator=(const ExportTransaction&) = delete;
  // Recovers from a failed publish(), and removes the staged files.
  ~ExportTransaction();

  // Returns the directory to which any process writes and syncs the files of an export to
  // `directory`.
  static Path get_staging_directory(const Path& directory);

  // Publishes the staged files durably, and removes other files with the same weights stem. If it
  // throws CheckpointError, the directory has the old or the new export once the transaction is
  // destroyed.
  void publish();

 private:
  using Paths = std::set<Path>;  // Relative to `directory_`.

  Paths list_replaced_files(const Paths& staged) const;
  // Returns false if the file system does not support the links. Changes no public path.
  bool link_old_files(const Paths& paths) const;
  Path get_link_target(const Path& path) const;
  void replace_with_symlink(const Path& path, const Path& target) const;
  void resolve_symlinks() const;
  void continue_without_links() const;
  void recover() const;

  Path directory_;
  Path work_directory_;
  std::unique_ptr<swap::File> lock_;
};

}  // namespace shardline::checkpoint
