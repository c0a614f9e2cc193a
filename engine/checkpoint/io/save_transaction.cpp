#include "engine/checkpoint/io/save_transaction.h"

#include <fcntl.h>
#include <sys/file.h>

#include <random>
#include <regex>

#include "base/error.h"
#include "base/strings.h"

namespace shardline::checkpoint {
namespace {

std::uint64_t generate_random_id() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>()(source);
}

std::vector<std::string> list_directory(const Path& directory) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(directory, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  errno = error.value();
  check_syscall(!error, "list", directory);
  return names;
}

}  // namespace

SaveTransaction::SaveTransaction(Path directory)
    : directory_(std::move(directory)), id_(generate_random_id()) {
  make_directory(directory_);
  const int descriptor = open(directory_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  check_syscall(descriptor >= 0, "open the directory", directory_);
  lock_ = std::make_unique<swap::File>(descriptor, Bytes(), "");
  // Any other error means that the file system has no locks.
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw CheckpointError("Another run is saving to '{}'. Use a separate directory for each run.",
                          escape_string(directory_.native()));
  }
  remove_stale_files();
  write_marker_file(id_);
}

SaveTransaction::~SaveTransaction() {
  try {
    remove_stale_files();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next save tries again.
  }
  flock(lock_->get_descriptor(), LOCK_UN);  // A forked child may have the descriptor too.
}

void SaveTransaction::commit(const Manifest& manifest) const {
  for (const SavedFile& file : manifest.files) {
    const Path path = directory_ / get_shard_file_name(id_, file.rank, file.index);
    std::error_code ignored;
    if (std::cmp_not_equal(std::filesystem::file_size(path, ignored), file.size.value())) {
      throw CheckpointError(
          "On rank 0, '{}' is missing or differs in size from the file that rank {} wrote. Save to "
          "a directory that all ranks share.",
          escape_string(path.native()), file.rank);
    }
  }
  const Path temporary_path = directory_ / fmt::format("state-{}-manifest", to_hex(id_));
  const std::string text = manifest.serialize();
  try {
    Manifest::parse(text);
  } catch (const CheckpointError& error) {
    throw CheckpointError("The manifest of this save could not be loaded: {}.", error.what());
  }
  write_text(temporary_path, text);
  if (const std::optional previous_id = read_current_id()) write_marker_file(*previous_id);
  sync_directory(directory_);
  publish_file(temporary_path, directory_ / kManifestName);
}

void SaveTransaction::remove_checkpoint() const {
  const std::optional<std::uint64_t> current_id = read_current_id();
  if (!current_id) return;
  write_marker_file(*current_id);
  remove_file(directory_ / kManifestName);
}

// A corrupt Shardline manifest has no ID, so it may be replaced but its files are not removed.
std::optional<std::uint64_t> SaveTransaction::read_current_id() const {
  const Path path = directory_ / kManifestName;
  const std::optional<std::string> text = read_text(path, kMaxManifestSize);
  if (!text) return std::nullopt;
  try {
    return Manifest::parse(*text).id;
  } catch (const CheckpointError&) {
    if (text->find(R"("format": "shardline")") != std::string::npos) return std::nullopt;
    throw CheckpointError(
        "'{}' is not a Shardline manifest, and saving would replace it. Move it, or choose another "
        "directory.",
        escape_string(path.native()));
  }
}

void SaveTransaction::write_marker_file(std::uint64_t id) const {
  write_text(directory_ / fmt::format("state-{}-unfinished", to_hex(id)), "");
}

void SaveTransaction::remove_stale_files() const {
  const std::optional<std::uint64_t> current_id = read_current_id();
  const std::vector<std::string> names = list_directory(directory_);
  const std::regex marker_pattern("state-([0-9a-f]{16})-unfinished");
  for (const std::string& name : names) {
    std::smatch match;
    if (!std::regex_match(name, match, marker_pattern)) continue;
    if (from_hex(match.str(1)) != current_id) {
      sync_directory(directory_);  // A crash must not restore a manifest that lists removed files.
      const std::regex file_pattern(
          fmt::format(R"(state-{}-(\d+-\d+\.safetensors|manifest))", match.str(1)));
      for (const std::string& file_name : names) {
        if (std::regex_match(file_name, file_pattern)) remove_file(directory_ / file_name);
      }
    }
    remove_file(directory_ / name);
  }
}

}  // namespace shardline::checkpoint
