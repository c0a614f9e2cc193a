#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

// String utilities for matching user input and quoting it in messages. All are locale-independent.
namespace shardline {

// Converts only ASCII letters.
std::string to_lowercase(std::string_view text);

// Replaces control characters, non-printable characters and invalid UTF-8 by backslash escapes.
std::string escape_string(std::string_view text);

// Returns `text` truncated to 60 bytes, escaped and enclosed in double quotes.
std::string quote_string(std::string_view text);

// Returns `text` as a double-quoted YAML scalar, without truncation.
std::string to_yaml_string(std::string_view text);

// Returns "a, b or c" if `conjunction` is "or".
std::string join_with_conjunction(std::span<const std::string_view> words,
                                  std::string_view conjunction);

// Returns the element of `words` with the smallest edit distance to `text`, or std::nullopt if none
// is a plausible misspelling or completion.
std::optional<std::string_view> find_closest_match(std::string_view text,
                                                   std::span<const std::string_view> words);

}  // namespace shardline
