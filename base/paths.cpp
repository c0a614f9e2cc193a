#include "base/paths.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <regex>
#include <string>
#include <vector>

#include "base/error.h"

namespace shardline {
namespace {

// An empty `user` selects the current user.
std::optional<std::string> find_home_directory(const std::string& user) {
  const char* home = std::getenv("HOME");
  if (user.empty() && home != nullptr && *home != '\0') return home;

  constexpr std::size_t kPasswdBufferSize = 65536;
  std::vector<char> buffer(kPasswdBufferSize);
  passwd entry{};
  passwd* result = nullptr;
  const int status = user.empty()
                         ? getpwuid_r(getuid(), &entry, buffer.data(), buffer.size(), &result)
                         : getpwnam_r(user.c_str(), &entry, buffer.data(), buffer.size(), &result);
  if (status != 0 || result == nullptr) return std::nullopt;
  return result->pw_dir;
}

}  // namespace

std::filesystem::path expand_user(const std::filesystem::path& path) {
  const std::string& text = path.native();
  if (!text.starts_with('~')) return path;
  const std::size_t user_end = std::min(text.find('/'), text.size());
  const std::optional<std::string> home = find_home_directory(text.substr(1, user_end - 1));
  return home ? std::filesystem::path(*home + text.substr(user_end)) : path;
}

std::filesystem::path to_local_path(const std::filesystem::path& path) {
  // Python's pathlib collapses the two slashes of a URL into one.
  static const std::regex kUrlPrefix("^[A-Za-z][A-Za-z0-9+.-]{1,30}:/");
  std::smatch prefix;
  if (std::regex_search(path.native(), prefix, kUrlPrefix,
                        std::regex_constants::match_continuous)) {
    throw UsageError(
        "The path that starts with '{}' is a URL, but it must be on a local or mounted file "
        "system. Mount the storage or copy the files. For a directory with such a name, pass its "
        "absolute path.",
        prefix.str());
  }
  return expand_user(path);
}

}  // namespace shardline
