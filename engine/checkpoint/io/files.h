#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "engine/swap/file.h"

// Checked system calls on files. All throw CheckpointError with the path and errno.
namespace shardline::checkpoint {

using Path = std::filesystem::path;

// Unless `succeeded`, throws "Cannot <action> '<path>'" with the reason from errno.
void check_syscall(bool succeeded, std::string_view action, const Path& path);

// Opens `path`, which must be a regular file, for reading.
std::shared_ptr<swap::File> open_file(const Path& path);
// Creates `path` for writing, and preallocates `size` bytes. Replaces an existing file.
std::shared_ptr<swap::File> create_file(const Path& path, Bytes size);
// Truncates `file` to `size`, syncs its contents, and closes it.
void finish_file(swap::File& file, const Path& path, Bytes size);

std::string read_prefix(const swap::File& file, const Path& path, Bytes size);
// Empty if `path` does not exist. Throws if the file exceeds `max_size`.
std::optional<std::string> read_text(const Path& path, Bytes max_size);
// Syncs the contents of `path`, but not its directory entry.
void write_text(const Path& path, std::string_view text);

// Durably creates `path` and any missing parent directories.
void make_directory(const Path& path);
void sync_directory(const Path& path);
void rename_file(const Path& source, const Path& destination);
void remove_file(const Path& path);  // A missing file is not an error.

// Renames the durable file `temporary` to `path` in the same directory, and makes the name durable.
void publish_file(const Path& temporary, const Path& path);
// Creates or replaces `path` atomically and durably, with any missing directories. `write` creates
// the temporary file whose path it receives. If it throws, `path` is unchanged.
void replace_file(const Path& path, const std::function<void(const Path& temporary)>& write);

}  // namespace shardline::checkpoint
