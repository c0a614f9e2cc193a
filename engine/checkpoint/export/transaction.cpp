#include "engine/checkpoint/export/transaction.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/strings.h"
#include "engine/checkpoint/export/file_names.h"

namespace shardline::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWorkDirectory = ".shardline-publish";
// The entries of kWorkDirectory. See Note [Publishing through one link] and Note [Publishing
// without links].
constexpr const char* kNewDirectory = "new";
constexpr const char* kOldDirectory = "old";
constexpr const char* kCurrentLink = "current";
constexpr const char* kTemporaryLink = "link";
constexpr const char* kRemovalPhase = "new-before-removal";
constexpr const char* kRenamePhase = "new-after-removal";

void check_error_code(const std::error_code& error, std::string_view action, const Path& path) {
  errno = error.value();
  check_syscall(!error, action, path);
}

// Does not follow a symlink. Returns 0 if `path` does not exist.
mode_t get_file_mode(const Path& path) {
  struct stat status {};
  check_syscall(lstat(path.c_str(), &status) == 0 || errno == ENOENT, "stat", path);
  return status.st_mode;
}

// Returns the paths, relative to `root`, of all entries except directories. `root` need not exist.
template <class Iterator = fs::recursive_directory_iterator>
std::set<Path> list_files(const Path& root) {
  std::set<Path> paths;
  if (get_file_mode(root) == 0) return paths;
  std::error_code error;
  for (Iterator entry(root, error), end; !error && entry != end; entry.increment(error)) {
    if (!S_ISDIR(get_file_mode(*entry))) paths.insert(entry->path().lexically_relative(root));
  }
  check_error_code(error, "list", root);
  return paths;
}

void sync_parent_directories(const Path& root, const std::set<Path>& paths) {
  std::set<Path> parents;
  for (const Path& path : paths) parents.insert((root / path).parent_path());
  for (const Path& parent : parents) {
    if (get_file_mode(parent) != 0) sync_directory(parent);
  }
}

// `result` is the return value of link() or symlink(). Returns false if the file system does not
// support the link, and throws for any other failure.
bool is_link_supported(int result, const Path& path) {
  const int error_number = result == 0 ? 0 : errno;
  if (error_number == EPERM || error_number == EOPNOTSUPP || error_number == ENOSYS ||
      error_number == EMLINK) {
    return false;
  }
  check_syscall(result == 0, "create the link", path);
  return true;
}

}  // namespace

ExportTransaction::ExportTransaction(Path directory)
    : directory_(directory.empty() ? "." : std::move(directory)),
      work_directory_(directory_ / kWorkDirectory) {
  make_directory(directory_);
  const int descriptor = open(directory_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  check_syscall(descriptor >= 0, "open the directory", directory_);
  lock_ = std::make_unique<swap::File>(descriptor, Bytes(), "");
  // Any other error means that the file system has no locks.
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw CheckpointError("Another run is writing to '{}'. Use a separate directory for each run.",
                          escape_string(directory_.native()));
  }
  recover();
  try {
    make_directory(work_directory_ / kNewDirectory);
  } catch (const CheckpointError&) {
    std::error_code ignored;
    fs::remove_all(work_directory_, ignored);
    throw;
  }
}

ExportTransaction::~ExportTransaction() {
  try {
    recover();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next export retries.
  }
  flock(lock_->get_descriptor(), LOCK_UN);  // A forked child may have the descriptor too.
}

Path ExportTransaction::get_staging_directory(const Path& directory) {
  return directory / kWorkDirectory / kNewDirectory;
}

void ExportTransaction::publish() {
  const Paths staged = list_files(work_directory_ / kNewDirectory);
  const Paths paths = list_replaced_files(staged);
  sync_parent_directories(work_directory_ / kNewDirectory, staged);
  for (const Path& path : staged) {
    make_directory((directory_ / path).parent_path());
    if (S_ISDIR(get_file_mode(directory_ / path))) {
      throw CheckpointError("Cannot export the file '{}': that path is a directory. Move it.",
                            escape_string((directory_ / path).native()));
    }
  }
  if (link_old_files(paths)) {
    for (const Path& path : paths) replace_with_symlink(directory_ / path, get_link_target(path));
    sync_parent_directories(directory_, paths);
    replace_with_symlink(work_directory_ / kCurrentLink, kNewDirectory);
  } else {
    rename_file(work_directory_ / kNewDirectory, work_directory_ / kRemovalPhase);
  }
  recover();
}

// Returns `staged`, and the existing files that have the same weights stem as any of them.
ExportTransaction::Paths ExportTransaction::list_replaced_files(const Paths& staged) const {
  std::set<std::string> stems;
  for (const Path& path : staged) {
    if (const auto stem = find_weights_stem(path)) stems.insert(*stem);
  }
  Paths paths = staged;
  for (const std::string& stem : stems) {
    const Path parent = Path(stem).parent_path();
    for (const Path& name : list_files<fs::directory_iterator>(directory_ / parent)) {
      if (find_weights_stem(parent / name) == stem) paths.insert(parent / name);
    }
  }
  return paths;
}

bool ExportTransaction::link_old_files(const Paths& paths) const {
  for (const Path& path : paths) {
    const Path source = directory_ / path, backup = work_directory_ / kOldDirectory / path;
    const mode_t mode = get_file_mode(source);
    if (mode == 0) continue;
    make_directory(backup.parent_path());
    int result = 0;
    if (S_ISLNK(mode)) {  // A relative target would not resolve from the backup's directory.
      std::error_code error;
      const Path target = fs::absolute(source).parent_path() / fs::read_symlink(source, error);
      check_error_code(error, "read the link", source);
      result = symlink(target.c_str(), backup.c_str());
    } else {
      result = link(source.c_str(), backup.c_str());
    }
    if (!is_link_supported(result, backup)) return false;
  }
  const Path current = work_directory_ / kCurrentLink;
  if (!is_link_supported(symlink(kOldDirectory, current.c_str()), current)) return false;
  sync_parent_directories(work_directory_ / kOldDirectory, paths);
  sync_directory(work_directory_);
  return true;
}

// The target is relative, so that it remains valid if the directory is moved or mounted elsewhere.
Path ExportTransaction::get_link_target(const Path& path) const {
  std::error_code error;
  const Path prefix = fs::relative(work_directory_, (directory_ / path).parent_path(), error);
  check_error_code(error, "resolve", directory_ / path);
  return prefix / kCurrentLink / path;
}

void ExportTransaction::replace_with_symlink(const Path& path, const Path& target) const {
  const Path temporary = work_directory_ / kTemporaryLink;
  check_syscall(symlink(target.c_str(), temporary.c_str()) == 0, "create the link", temporary);
  rename_file(temporary, path);
}

void ExportTransaction::resolve_symlinks() const {
  Paths paths = list_files(work_directory_ / kNewDirectory);
  paths.merge(list_files(work_directory_ / kOldDirectory));
  for (const Path& path : paths) {
    const Path link = directory_ / path, file = work_directory_ / kCurrentLink / path;
    if (!S_ISLNK(get_file_mode(link))) continue;
    std::error_code error;
    const Path target = fs::read_symlink(link, error);
    check_error_code(error, "read the link", link);
    if (target != get_link_target(path)) continue;
    if (get_file_mode(file) != 0) {
      rename_file(file, link);
    } else {
      remove_file(link);
    }
  }
  sync_parent_directories(directory_, paths);
}

void ExportTransaction::continue_without_links() const {
  if (const Paths staged = list_files(work_directory_ / kRemovalPhase); !staged.empty()) {
    const Paths paths = list_replaced_files(staged);
    for (const Path& path : paths) {
      if (find_weights_stem(path)) remove_file(directory_ / path);
    }
    sync_parent_directories(directory_, paths);
    publish_file(work_directory_ / kRemovalPhase, work_directory_ / kRenamePhase);
  }
  const Paths staged = list_files(work_directory_ / kRenamePhase);
  for (const bool renames_weights : {false, true}) {
    for (const Path& path : staged) {
      if (find_weights_stem(path).has_value() != renames_weights) continue;
      rename_file(work_directory_ / kRenamePhase / path, directory_ / path);
    }
    sync_parent_directories(directory_, staged);
  }
}

// Idempotent, and safe to interrupt.
void ExportTransaction::recover() const {
  if (get_file_mode(work_directory_) == 0) return;
  sync_directory(work_directory_);  // The commit is durable before any file moves.
  if (get_file_mode(work_directory_ / kCurrentLink) != 0) resolve_symlinks();
  continue_without_links();
  std::error_code error;
  fs::remove_all(work_directory_, error);
  check_error_code(error, "remove", work_directory_);
}

}  // namespace shardline::checkpoint
