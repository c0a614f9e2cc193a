#pragma once

#include <string>

#include "engine/config/yaml/value.h"

namespace shardline::config {

// JSON is valid YAML, except for the comments and tabs that users add. If `text` starts with a
// brace, replaces those with spaces and preserves line numbers. Returns other text unchanged.
// Throws ConfigError for an unterminated comment.
std::string strip_json_comments(std::string text, const Origin& origin);

}  // namespace shardline::config
