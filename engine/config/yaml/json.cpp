#include "engine/config/yaml/json.h"

#include <algorithm>

#include "base/error.h"

namespace shardline::config {
namespace {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
constexpr std::string_view kWhitespace = " \t\r\n";
constexpr std::size_t kNotFound = std::string_view::npos;

// These functions return the length of the token at the start of `remaining`.

// Returns 0 if there is no comment, and kNotFound if it is unterminated.
std::size_t get_comment_length(std::string_view remaining) {
  if (remaining.starts_with('#') || remaining.starts_with("//")) {
    return std::min(remaining.find('\n'), remaining.size());
  }
  if (!remaining.starts_with("/*")) return 0;
  const std::size_t end = remaining.find("*/", 2);
  return end == kNotFound ? kNotFound : end + 2;
}

std::size_t get_string_length(std::string_view remaining) {
  for (std::size_t i = 1; i < remaining.size(); ++i) {
    if (remaining[i] == remaining[0]) return i + 1;
    if (remaining[i] == '\\' && remaining[0] == '"') ++i;
  }
  return remaining.size();
}

// A comment may directly follow a JSON literal, but not an unquoted YAML scalar such as a//b.
std::size_t get_word_length(std::string_view remaining) {
  const std::string_view word = remaining.substr(0, remaining.find_first_of(" \t\r\n,{}[]"));
  const std::string_view prefix = word.substr(0, word.find_first_of("/#"));
  const bool is_literal =
      prefix == "true" || prefix == "false" || prefix == "null" ||
      (!prefix.empty() && prefix.find_first_not_of("0123456789+-.eE") == kNotFound);
  return is_literal && get_comment_length(remaining.substr(prefix.size())) > 0 ? prefix.size()
                                                                               : word.size();
}

std::size_t get_token_length(std::string_view remaining) {
  if (remaining[0] == '"' || remaining[0] == '\'') return get_string_length(remaining);
  return std::string_view(",:{}[]").find(remaining[0]) != kNotFound ? 1
                                                                    : get_word_length(remaining);
}

}  // namespace

std::string strip_json_comments(std::string text, const Origin& origin) {
  std::string stripped = text;
  bool found_opening_brace = false;
  for (std::size_t offset = text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0;
       offset < text.size();) {
    const std::string_view remaining = std::string_view(text).substr(offset);
    const std::size_t skip_length =
        kWhitespace.find(remaining[0]) != kNotFound ? 1 : get_comment_length(remaining);
    if (skip_length == kNotFound) {
      const auto line = 1 + std::count(text.c_str(), remaining.data(), '\n');
      throw ConfigError("{}: unterminated /* comment. Close it with */.",
                        origin.format_location(static_cast<int>(line)));
    }
    if (skip_length == 0) {
      if (!found_opening_brace && remaining[0] != '{') return text;
      found_opening_brace = true;
      offset += get_token_length(remaining);
    }
    for (const std::size_t end = offset + skip_length; offset < end; ++offset) {
      if (stripped[offset] != '\n') stripped[offset] = ' ';
    }
  }
  stripped.erase(stripped.find_last_not_of(kWhitespace) + 1);
  return stripped;
}

}  // namespace shardline::config
