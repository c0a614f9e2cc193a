#pragma once

#include <filesystem>

#include "engine/swap/file.h"

namespace shardline::swap {

// A preallocated temporary file without a directory entry. It has no name that could collide, and
// the kernel deletes it when the process exits or is killed.
class SwapFile : public File {
 public:
  // Throws IoError, whose message includes `directory` and `size`.
  SwapFile(const std::filesystem::path& directory, Bytes size);
};

}  // namespace shardline::swap
