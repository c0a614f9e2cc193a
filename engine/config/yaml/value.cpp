#include "engine/config/yaml/value.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>
#include <optional>
#include <span>
#include <sstream>
#include <utility>

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include "base/error.h"
#include "base/strings.h"
#include "engine/config/yaml/json.h"

namespace shardline::config {
namespace {

using Kind = Value::Kind;

// Builds the tree from the parser's events rather than from a YAML::Node, so that parsing stops as
// soon as a limit is exceeded.
class TreeBuilder : public YAML::EventHandler {
 public:
  explicit TreeBuilder(const Origin& origin) : origin_(origin) {}

  Value release_root() { return std::move(root_).value_or(Value{}); }

  void OnDocumentStart(const YAML::Mark& mark) override {
    if (!root_) return;
    if (root_->kind == Kind::kScalar) {
      throw_config_error(root_->line, "{} needs a colon and a plain space after its key.",
                         describe_value(*root_));
    }
    throw_config_error(
        mark.line + 1,
        "a second document starts here, but a config must be a single document. Check for a `---`, "
        "a stray bracket or a line that is indented less than the first.");
  }
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add_value(create_value(Kind::kNull, mark), anchor);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    add_value(create_value(Kind::kScalar, mark, tag, text), anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (!anchors_.contains(anchor)) {
      throw_config_error(mark.line + 1, "an alias is inside the value that it refers to.");
    }
    Value copy = anchors_[anchor];
    copy.line = mark.line + 1;
    enforce_size_limits(copy, std::ssize(open_collections_), copy.line);
    add_value(std::move(copy), YAML::NullAnchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open_collections_.push_back({create_value(Kind::kList, mark, tag), anchor});
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open_collections_.push_back({create_value(Kind::kMap, mark, tag), anchor});
  }
  void OnSequenceEnd() override { close_collection(); }
  void OnMapEnd() override { close_collection(); }

 private:
  // A list or a map whose end event has not been received yet.
  struct OpenCollection {
    Value value;
    YAML::anchor_t anchor;
    std::optional<Value> pending_key;  // A map key whose value has not been parsed yet.
  };

  template <class... Args>
  [[noreturn]] void throw_config_error(int line, fmt::format_string<Args...> format,
                                       Args&&... args) const {
    throw ConfigError("{}: {}", origin_.format_location(line),
                      fmt::format(format, std::forward<Args>(args)...));
  }

  Value create_value(Kind kind, const YAML::Mark& mark, std::string_view tag = "",
                     const std::string& text = "") {
    Value value{.kind = kind, .line = mark.line + 1, .text = text};
    // Standard tags, such as !!float, are reported as URIs and are ignored.
    if (tag.starts_with('!') && tag != "!") {
      throw_config_error(value.line, "the tag {} is not supported. Write the value without it.",
                         quote_string(tag));
    }
    enforce_size_limits(value, std::ssize(open_collections_), value.line);
    return value;
  }

  void enforce_size_limits(const Value& value, std::int64_t depth, int line) {
    text_size_ += Bytes(std::ssize(value.key) + std::ssize(value.text));
    value_count_ += value.key.empty() ? 1 : 2;
    if (depth >= kMaxDepth) {
      throw_config_error(line, "values are nested more than {} deep.", kMaxDepth);
    }
    if (value_count_ > kMaxValues || text_size_ > kMaxDocumentSize) {
      throw_config_error(
          line, "the config contains more than {} values or {} of text, with aliases expanded.",
          kMaxValues, to_string(kMaxDocumentSize));
    }
    for (const Value& item : value.items) enforce_size_limits(item, depth + 1, line);
  }

  void add_value(Value value, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = value;
    if (open_collections_.empty()) {
      root_ = std::move(value);
      return;
    }
    OpenCollection& parent = open_collections_.back();
    if (parent.value.kind == Kind::kList) {
      parent.value.items.push_back(std::move(value));
    } else if (parent.pending_key) {
      value.key = parent.pending_key->text;
      value.line = parent.pending_key->line;
      parent.value.items.push_back(std::move(value));
      parent.pending_key.reset();
    } else {
      check_key(value, parent.value);
      parent.pending_key = std::move(value);
    }
  }

  void check_key(const Value& key, const Value& map) const {
    if (key.text.empty()) {
      throw_config_error(key.line, "a key must be a name, not {}.", describe_value(key));
    }
    const Value* existing = map.find(key.text);
    if (existing == nullptr) return;
    std::string path;
    for (const OpenCollection& collection : open_collections_) {
      if (collection.pending_key) path += collection.pending_key->text + '.';
    }
    throw_config_error(key.line, "{} is already set at {}. Keep one of the two.",
                       quote_string(path + key.text), origin_.format_location(existing->line));
  }

  void close_collection() {
    OpenCollection collection = std::move(open_collections_.back());
    open_collections_.pop_back();
    apply_merge_key(collection.value);
    add_value(std::move(collection.value), collection.anchor);
  }

  // Explicit entries of `map` override merged ones, and earlier sources override later ones.
  void apply_merge_key(Value& map) const {
    const Value* entry = map.find("<<");
    if (entry == nullptr) return;
    const Value merge = *entry;
    std::erase_if(map.items, [](const Value& item) { return item.key == "<<"; });
    for (const Value& source : merge.kind == Kind::kList ? merge.items : std::span(&merge, 1)) {
      if (source.kind != Kind::kMap) {
        throw_config_error(merge.line, "<< merges maps, not {}.", describe_value(source));
      }
      for (const Value& item : source.items) {
        if (map.find(item.key) == nullptr) map.items.push_back(item);
      }
    }
  }

  const Origin& origin_;
  std::vector<OpenCollection> open_collections_;
  std::map<YAML::anchor_t, Value> anchors_;
  std::optional<Value> root_;
  int value_count_ = 0;
  Bytes text_size_;
};

// Works around two cases in which yaml-cpp silently drops keys: an unterminated quote extends to
// the end of a text that ends in whitespace, and a comment extends past a CR without LF.
std::string normalize_whitespace(std::string_view yaml) {
  std::string text(yaml.substr(0, yaml.find_last_not_of(" \t\r\n") + 1));
  for (std::size_t i = 0; i + 1 < text.size(); ++i) {
    const unsigned char next = text[i + 1];
    if (text[i] == '\r' && (next == '\r' || next >= ' ')) text[i] = '\n';
  }
  return text;
}

std::string_view get_line(std::string_view text, int line) {
  for (int skipped = 1; skipped < line; ++skipped) text.remove_prefix(text.find('\n') + 1);
  return text.substr(0, text.find_first_of("\r\n"));
}

std::string get_syntax_error_hint(std::string_view parser_message, std::string_view line,
                                  std::string_view text) {
  if (line.starts_with("```")) return " Remove the Markdown fence around the config.";
  if (parser_message == YAML::ErrorMsg::EOF_IN_SCALAR) {
    return " Close the quote that is still open.";
  }
  if (parser_message.starts_with(YAML::ErrorMsg::UNKNOWN_ANCHOR)) {
    return " Put quotes around a pattern that starts with *.";
  }
  if (line.find('\t') < line.find_first_not_of(" \t")) return " Indent with spaces, not tabs.";
  // A no-break space looks like a space, and the parser reports it only on a later line.
  if (const std::size_t offset = text.find("\u00a0"); offset != std::string_view::npos) {
    return fmt::format(" Line {} has a no-break space. Type a plain space there.",
                       1 + std::count(text.begin(), text.begin() + offset, '\n'));
  }
  if (parser_message == YAML::ErrorMsg::END_OF_MAP_FLOW) {
    return " Look for a missing comma or brace.";
  }
  return "";
}

}  // namespace

const Value* Value::find(std::string_view name) const {
  const auto entry =
      std::find_if(items.begin(), items.end(), [&](const Value& item) { return item.key == name; });
  return entry == items.end() ? nullptr : &*entry;
}

std::string Origin::format_location(int line) const {
  return has_line_numbers && line > 0 ? fmt::format("{}:{}", escape_string(name), line)
                                      : escape_string(name);
}

Value parse_document(std::string_view yaml, const Origin& origin) {
  if (Bytes(std::ssize(yaml)) > kMaxDocumentSize) {
    throw ConfigError("{}: the config exceeds the maximum size of {}.", origin.format_location(0),
                      to_string(kMaxDocumentSize));
  }
  const std::string text = strip_json_comments(normalize_whitespace(yaml), origin);
  std::istringstream stream(text);
  TreeBuilder builder(origin);
  try {
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(builder)) {
    }
  } catch (const YAML::Exception& error) {
    const std::string_view line = get_line(text, error.mark.line + 1);
    throw ConfigError("{}: invalid YAML in {}: {}.{}", origin.format_location(error.mark.line + 1),
                      quote_string(line), escape_string(error.msg.substr(0, 100)),
                      get_syntax_error_hint(error.msg, line, text));
  }
  return builder.release_root();
}

// Reads one byte more than the limit, so that parse_document() rejects a larger file. It does not
// query the file size, because a pipe has none.
std::string read_file(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  std::string text(kMaxDocumentSize.value() + 1, '\0');
  if (!stream || stream.read(text.data(), std::ssize(text)).bad()) {
    const std::string reason = format_errno(errno);
    throw ConfigError("Cannot read the config file \"{}\": {}.", escape_string(file.native()),
                      reason);
  }
  text.resize(stream.gcount());
  return text;
}

std::string describe_value(const Value& value) {
  if (value.kind == Kind::kNull) return "null";
  if (value.kind == Kind::kScalar) return quote_string(value.text);
  if (value.kind == Kind::kMap) return "a map";

  constexpr std::size_t kMaxListedItems = 4;
  std::string items;
  for (std::size_t i = 0; i < std::min(value.items.size(), kMaxListedItems); ++i) {
    const Value& item = value.items[i];
    items += (i == 0 ? "" : ", ") + (item.kind == Kind::kList ? "a list" : describe_value(item));
  }
  return fmt::format("[{}{}]", items, value.items.size() > kMaxListedItems ? ", ..." : "");
}

}  // namespace shardline::config
