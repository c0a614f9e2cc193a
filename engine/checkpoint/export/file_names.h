#pragma once

#include <optional>
#include <string>
#include <string_view>

// The paths of an export's files. All are relative to the export directory.
namespace shardline::checkpoint {

inline constexpr std::string_view kModelFileName = "model.safetensors";
inline constexpr std::string_view kIndexFileName = "model.safetensors.index.json";

// Whether `path` is normalized, stays inside the directory, and is not reserved by Shardline.
bool is_contained_path(const std::string& path);

// Whether is_contained_path(path), and `path` is not hidden and has the extension of a format
// without executable code. An export from a checkpoint, which is untrusted, writes only such files.
bool is_data_file(const std::string& path);

// Returns "a/model" for "a/model.safetensors", for its shards and for their index. Files with equal
// stems are alternative forms of the same weights. Empty for any other file.
std::optional<std::string> find_weights_stem(const std::string& path);

}  // namespace shardline::checkpoint
