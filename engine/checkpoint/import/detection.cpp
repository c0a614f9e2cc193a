#include "engine/checkpoint/import/detection.h"

#include "base/error.h"
#include "base/strings.h"
#include "engine/checkpoint/format/manifest.h"

namespace shardline::checkpoint {
namespace {

constexpr std::string_view kTrainerSubdirectory = "shardline";
constexpr std::string_view kLatestName = "latest";
constexpr Bytes kMaxTagSize(4096);

std::filesystem::file_type get_file_type(const Path& path) {
  std::error_code ignored;
  return std::filesystem::status(path, ignored).type();
}

bool is_existing_file(const Path& path) {
  return get_file_type(path) == std::filesystem::file_type::regular;
}

bool is_existing_directory(const Path& path) {
  return get_file_type(path) == std::filesystem::file_type::directory;
}

std::optional<std::string> read_latest_tag(const Path& directory) {
  if (!is_existing_file(directory / kLatestName)) return std::nullopt;
  std::string tag = read_text(directory / kLatestName, kMaxTagSize).value_or("");
  constexpr std::string_view kWhitespace = " \t\r\n";
  tag.erase(tag.find_last_not_of(kWhitespace) + 1);
  return tag.erase(0, tag.find_first_not_of(kWhitespace));
}

bool has_deepspeed_files(const Path& directory) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(directory, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.ends_with("_model_states.pt") || name.ends_with("_optim_states.pt")) return true;
  }
  return false;
}

}  // namespace

Path resolve_checkpoint_directory(const Path& directory) {
  if (is_existing_file(directory / kManifestName) && !is_existing_file(directory / kLatestName)) {
    return directory;
  }
  if (is_existing_directory(directory / kTrainerSubdirectory)) {
    return directory / kTrainerSubdirectory;
  }
  const std::optional<std::string> tag = read_latest_tag(directory);
  if (!tag || *tag == ".") return directory;
  if (tag->empty() || !is_existing_directory(directory / *tag)) {
    throw CheckpointError(
        "'{}' names the tag {}, which is not a directory. Pass the directory of an existing tag.",
        escape_string((directory / kLatestName).native()), quote_string(*tag));
  }
  return directory / *tag;
}

std::optional<std::string> describe_foreign_format(const Path& directory) {
  const std::string path = escape_string(directory.native());
  const auto format_message = [&](std::string_view format) {
    return fmt::format("'{0}' is {1}. Convert it with: shardline import '{0}' DIRECTORY", path,
                       format);
  };
  const std::optional<std::string> tag = read_latest_tag(directory);
  if (has_deepspeed_files(directory) || (tag && has_deepspeed_files(directory / *tag))) {
    return format_message("a DeepSpeed checkpoint");
  }
  if (is_existing_file(directory / "optimizer.pt") &&
      is_existing_file(directory / "trainer_state.json")) {
    return format_message("a checkpoint of the stock Hugging Face Trainer");
  }
  if (is_existing_file(directory / ".metadata") ||
      is_existing_directory(directory / "pytorch_model_fsdp_0")) {
    return fmt::format(
        "'{}' is a torch.distributed.checkpoint (FSDP) directory, which Shardline does not read. "
        "Consolidate its weights with PyTorch, and start a new run from them.",
        path);
  }
  return std::nullopt;
}

}  // namespace shardline::checkpoint
