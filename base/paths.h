#pragma once

#include <filesystem>

namespace shardline {

// Replaces a leading `~` or `~user` by that user's home directory, as a shell does. `~` is $HOME if
// that is set. Returns `path` unchanged if the user is unknown.
std::filesystem::path expand_user(const std::filesystem::path& path);
// Returns expand_user(path). Throws UsageError if `path` is a URL.
std::filesystem::path to_local_path(const std::filesystem::path& path);

}  // namespace shardline
