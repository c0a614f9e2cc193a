#pragma once

#include <string>

#include "base/bytes.h"

namespace shardline::swap {

// Owns a file descriptor. Methods that return false on failure set errno.
class File {
 public:
  // `description` identifies the file in error messages, as in "the swap file in '/mnt'".
  File(int descriptor, Bytes size, std::string description)
      : descriptor_(descriptor), size_(size), description_(std::move(description)) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(); }

  int get_descriptor() const { return descriptor_; }
  Bytes size() const { return size_; }
  const std::string& get_description() const { return description_; }

  // Allocates size() bytes on disk, so that writes do not fail with ENOSPC.
  bool preallocate() const;

  // If the file system does not support direct I/O at kDiskAlignment, I/O remains buffered.
  void try_enable_direct_io();
  bool uses_direct_io() const { return uses_direct_io_; }

  bool close();

 private:
  int descriptor_;
  Bytes size_;
  std::string description_;
  bool uses_direct_io_ = false;
};

}  // namespace shardline::swap
