#pragma once

#include <optional>
#include <string>

#include "engine/checkpoint/io/files.h"

// Identifies the contents of a directory that a user passes as a checkpoint.
namespace shardline::checkpoint {

// Returns the directory with the checkpoint's files: the `shardline` subdirectory of a Trainer's
// checkpoint, the tag that the file `latest` names, or else `directory` itself.
// Throws CheckpointError if `latest` does not name a directory.
Path resolve_checkpoint_directory(const Path& directory);

// If `directory` or its latest tag has a checkpoint of another engine, returns an error message
// with the name of the format and the remedy.
std::optional<std::string> describe_foreign_format(const Path& directory);

}  // namespace shardline::checkpoint
