#include "engine/checkpoint/io/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/error.h"
#include "base/strings.h"

namespace shardline::checkpoint {
namespace {

std::shared_ptr<swap::File> open_with_flags(const Path& path, int flags,
                                            std::optional<Bytes> size) {
  // Without O_NONBLOCK, opening a FIFO would block until a writer opens it.
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666);
  check_syscall(descriptor >= 0, "open", path);
  struct stat status {};
  const bool succeeded = fstat(descriptor, &status) == 0 && fcntl(descriptor, F_SETFL, 0) == 0;
  const int saved_errno = errno;
  auto file = std::make_shared<swap::File>(descriptor, size.value_or(Bytes(status.st_size)),
                                           fmt::format("'{}'", escape_string(path.native())));
  errno = saved_errno;
  check_syscall(succeeded, "stat", path);
  if ((flags & O_DIRECTORY) == 0 && !S_ISREG(status.st_mode)) {
    throw CheckpointError("{} is not a regular file.", file->get_description());
  }
  return file;
}

// Calls `transfer(offset, byte_count)`, a read or a write, until `size` bytes have been
// transferred.
void transfer_all(std::size_t size, std::string_view action, const Path& path,
                  const auto& transfer) {
  for (std::size_t offset = 0; offset < size;) {
    const ssize_t result = transfer(offset, size - offset);
    if (result == 0) errno = ENODATA;
    check_syscall(result > 0 || errno == EINTR, action, path);
    offset += std::max<ssize_t>(result, 0);
  }
}

}  // namespace

void check_syscall(bool succeeded, std::string_view action, const Path& path) {
  if (succeeded) return;
  const std::string reason = format_errno(errno);
  throw CheckpointError("Cannot {} '{}': {}.", action, escape_string(path.native()), reason);
}

std::shared_ptr<swap::File> open_file(const Path& path) {
  return open_with_flags(path, O_RDONLY, std::nullopt);
}

std::shared_ptr<swap::File> create_file(const Path& path, Bytes size) {
  remove_file(path);  // Writing through a link would change another file.
  auto file = open_with_flags(path, O_RDWR | O_CREAT | O_EXCL, size);
  check_syscall(size == Bytes() || file->preallocate(),
                fmt::format("reserve {} for", to_string(size)), path);
  return file;
}

void finish_file(swap::File& file, const Path& path, Bytes size) {
  check_syscall(ftruncate(file.get_descriptor(), size.value()) == 0, "set the size of", path);
  check_syscall(fsync(file.get_descriptor()) == 0, "sync", path);
  check_syscall(file.close(), "close", path);
}

std::string read_prefix(const swap::File& file, const Path& path, Bytes size) {
  std::string text(size.value(), '\0');
  transfer_all(text.size(), "read", path, [&](std::size_t offset, std::size_t byte_count) {
    return pread(file.get_descriptor(), &text[offset], byte_count, static_cast<off_t>(offset));
  });
  return text;
}

std::optional<std::string> read_text(const Path& path, Bytes max_size) {
  if (access(path.c_str(), F_OK) != 0 && errno == ENOENT) return std::nullopt;
  const auto file = open_file(path);
  if (file->size() > max_size) {
    throw CheckpointError("{} has {}, but the limit is {}.", file->get_description(),
                          to_string(file->size()), to_string(max_size));
  }
  return read_prefix(*file, path, file->size());
}

void write_text(const Path& path, std::string_view text) {
  const auto file = create_file(path, Bytes());
  transfer_all(text.size(), "write", path, [&](std::size_t offset, std::size_t byte_count) {
    return pwrite(file->get_descriptor(), &text[offset], byte_count, static_cast<off_t>(offset));
  });
  finish_file(*file, path, Bytes(std::ssize(text)));
}

void make_directory(const Path& path) {
  const Path absolute_path = std::filesystem::absolute(path.empty() ? "." : path);
  if (access(absolute_path.c_str(), F_OK) == 0) return;
  make_directory(absolute_path.parent_path());
  check_syscall(mkdir(absolute_path.c_str(), 0777) == 0 || errno == EEXIST, "create the directory",
                absolute_path);
  sync_directory(absolute_path.parent_path());
}

void sync_directory(const Path& path) {
  const auto directory = open_with_flags(path, O_RDONLY | O_DIRECTORY, std::nullopt);
  // EINVAL means that the file system does not support fsync() on a directory.
  check_syscall(fsync(directory->get_descriptor()) == 0 || errno == EINVAL, "sync", path);
}

void rename_file(const Path& source, const Path& destination) {
  check_syscall(rename(source.c_str(), destination.c_str()) == 0, "rename a file to", destination);
}

void remove_file(const Path& path) {
  check_syscall(unlink(path.c_str()) == 0 || errno == ENOENT, "remove", path);
}

void publish_file(const Path& temporary, const Path& path) {
  rename_file(temporary, path);
  sync_directory(path.has_parent_path() ? path.parent_path() : ".");
}

void replace_file(const Path& path, const std::function<void(const Path&)>& write) {
  make_directory(path.parent_path());
  const Path temporary = path.native() + ".partial";
  remove_file(temporary);  // Writing through a link would change another file.
  try {
    write(temporary);
    const auto file = open_with_flags(temporary, O_RDWR, std::nullopt);
    finish_file(*file, temporary, file->size());
    publish_file(temporary, path);
  } catch (...) {
    unlink(temporary.c_str());  // The original error is the one to report.
    throw;
  }
}

}  // namespace shardline::checkpoint
