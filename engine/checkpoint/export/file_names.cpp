#include "engine/checkpoint/export/file_names.h"

#include <algorithm>
#include <array>
#include <cctype>

namespace shardline::checkpoint {
namespace {

constexpr std::size_t kMaxPathLength = 1024;
constexpr std::array kDataExtensions = {".safetensors", ".json", ".md",    ".txt",     ".jinja",
                                        ".model",       ".spm",  ".codes", ".tiktoken"};

bool remove_suffix(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  return true;
}

}  // namespace

bool is_contained_path(const std::string& path) {
  const std::string delimited = '/' + path + '/';
  return path.size() <= kMaxPathLength && path.find('\0') == std::string::npos &&
         std::ranges::none_of(std::array{"//", "/./", "/../", "/.shardline-"}, [&](auto pattern) {
           return delimited.find(pattern) != std::string::npos;
         });
}

bool is_data_file(const std::string& path) {
  return is_contained_path(path) && ('/' + path).find("/.") == std::string::npos &&
         std::ranges::any_of(kDataExtensions, [&](auto suffix) { return path.ends_with(suffix); });
}

std::optional<std::string> find_weights_stem(const std::string& path) {
  std::string_view stem = path;
  remove_suffix(stem, ".index.json");
  if (!remove_suffix(stem, ".safetensors")) return std::nullopt;

  constexpr std::string_view kShardPattern = "-00000-of-00000";
  const auto matches_pattern = [](unsigned char actual, unsigned char expected) {
    return expected == '0' ? std::isdigit(actual) != 0 : actual == expected;
  };
  if (stem.size() > kShardPattern.size() &&
      std::ranges::equal(stem.substr(stem.size() - kShardPattern.size()), kShardPattern,
                         matches_pattern)) {
    stem.remove_suffix(kShardPattern.size());
  }
  return std::string(stem);
}

}  // namespace shardline::checkpoint
