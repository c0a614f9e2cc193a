#include "base/strings.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include <fmt/format.h>

namespace shardline {
namespace {

// Returns the Levenshtein distance between `from` and `to`.
std::size_t compute_edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char character : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t substitution_cost = diagonal + (character == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({substitution_cost, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

bool is_utf8_continuation_byte(char byte) {
  return (byte & 0xc0) == 0x80;
}

}  // namespace

std::string to_lowercase(std::string_view text) {
  std::string result(text);
  for (char& character : result) {
    if (character >= 'A' && character <= 'Z') character += 'a' - 'A';
  }
  return result;
}

std::string escape_string(std::string_view text) {
  const std::string literal = fmt::format("{:?}", text);
  return literal.substr(1, literal.size() - 2);
}

std::string quote_string(std::string_view text) {
  std::size_t max_length = 60;
  if (text.size() <= max_length) return fmt::format("\"{}\"", escape_string(text));
  while (max_length > 0 && is_utf8_continuation_byte(text[max_length])) --max_length;
  return fmt::format("\"{}...\"", escape_string(text.substr(0, max_length)));
}

std::string to_yaml_string(std::string_view text) {
  std::string result = "\"";
  for (const char character : text) {
    const auto byte = static_cast<unsigned char>(character);
    if (character == '"' || character == '\\') result += '\\';
    result +=
        byte < ' ' || byte == 0x7f ? fmt::format("\\x{:02x}", byte) : std::string(1, character);
  }
  return result + '"';
}

std::string join_with_conjunction(std::span<const std::string_view> words,
                                  std::string_view conjunction) {
  if (words.size() < 2) return fmt::format("{}", fmt::join(words, ""));
  return fmt::format("{} {} {}", fmt::join(words.first(words.size() - 1), ", "), conjunction,
                     words.back());
}

std::optional<std::string_view> find_closest_match(std::string_view text,
                                                   std::span<const std::string_view> words) {
  const std::string lowercase_text = to_lowercase(text);
  std::optional<std::string_view> best_match;
  std::size_t best_distance = std::string_view::npos;
  for (const std::string_view word : words) {
    const std::size_t distance = compute_edit_distance(lowercase_text, word);
    const bool is_prefix = lowercase_text.size() >= 3 && word.starts_with(lowercase_text);
    const bool is_close =
        is_prefix || distance <= (std::max(lowercase_text.size(), word.size()) + 2) / 3;
    if (is_close && distance < best_distance) {
      best_match = word;
      best_distance = distance;
    }
  }
  return best_match;
}

}  // namespace shardline
