#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "base/error.h"

namespace shardline::tests {

// An empty directory that the destructor removes. It is created in the working directory, because
// /tmp is often a tmpfs.
class TemporaryDirectory {
 public:
  TemporaryDirectory() {
    std::string path_template = (std::filesystem::current_path() / "scratch-XXXXXX").string();
    SHARDLINE_CHECK(mkdtemp(path_template.data()) != nullptr);
    path_ = path_template;
  }
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& get_path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace shardline::tests
