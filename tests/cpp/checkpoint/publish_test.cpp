// Fails or kills an ExportTransaction at each of its system calls.
#include <map>

#include "engine/checkpoint/export/file_names.h"
#include "engine/checkpoint/export/transaction.h"
#include "tests/cpp/checkpoint/faults.h"
#include "tests/cpp/checkpoint/fixture.h"
#include "tests/cpp/support/child_process.h"

namespace shardline::tests {
namespace {

namespace fs = std::filesystem;
using checkpoint::ExportTransaction;
using testing::AnyOf;
using Files = std::map<std::string, std::string>;

// The test parameter is whether the file system supports links.
class Publish : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override { set_links_supported(GetParam()); }
  void TearDown() override { set_links_supported(true); }

  static void write_files(const Path& root, const Files& files) {
    for (const auto& [path, text] : files) {
      fs::create_directories((root / path).parent_path());
      std::ofstream(root / path) << text;
    }
  }

  void reset_directory() const {
    fs::remove_all(output_directory);
    write_files(output_directory, old_files);
    write_files(output_directory, unrelated_files);
  }

  void publish_new_files() const {
    ExportTransaction transaction(output_directory);
    write_files(ExportTransaction::get_staging_directory(output_directory), new_files);
    transaction.publish();
  }

  // Returns the files that a reader sees, except for the unrelated files, which must be unchanged.
  Files read_export() const {
    Files files;
    for (const auto& entry : fs::recursive_directory_iterator(output_directory)) {
      const std::string path = entry.path().lexically_relative(output_directory);
      if (!path.starts_with('.') && fs::is_regular_file(entry)) {
        files[path] = read_file_contents(entry);
      }
    }
    for (const auto& [path, text] : unrelated_files) {
      EXPECT_EQ(files[path], text);
      files.erase(path);
    }
    return files;
  }

  void expect_no_mixture() const {
    const Files files = read_export();
    if (GetParam()) {
      EXPECT_THAT(files, AnyOf(old_files, new_files));
      return;
    }
    const auto is_weights = [](const auto& file) {
      return checkpoint::find_weights_stem(file.first).has_value();
    };
    if (std::ranges::none_of(files, is_weights)) return;
    EXPECT_TRUE(std::ranges::includes(old_files, files) || std::ranges::includes(new_files, files));
    EXPECT_TRUE(files.contains("config.json"));
  }

  void expect_recovered() const {
    EXPECT_THAT(read_export(), AnyOf(old_files, new_files));
    for (const auto& entry : fs::recursive_directory_iterator(output_directory)) {
      EXPECT_FALSE(entry.is_symlink() || entry.path().filename().native().starts_with('.'))
          << entry;
    }
  }

  static bool is_killed_at(int call_index, const std::function<void()>& operation) {
    const int status = run_in_child([&] {
      const ScopedFaultInjector injector(call_index, Fault::kKill);
      operation();
    });
    EXPECT_TRUE(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    return status != 0;
  }

  const TemporaryDirectory temporary_directory;
  const Path output_directory = temporary_directory.get_path() / "out";
  const Files unrelated_files = {{"notes.txt", "a"}, {"checkpoint-1/model.safetensors", "b"}};
  const Files old_files = {{"config.json", "old config"},
                           {"model-00001-of-00002.safetensors", "old first shard"},
                           {"model-00002-of-00002.safetensors", "old second shard"},
                           {"model.safetensors.index.json", "old index"},
                           {"dense/model.safetensors", "old dense"}};
  const Files new_files = {{"config.json", "new config"},
                           {"model.safetensors", "new weights"},
                           {"model.safetensors.index.json", "new index"},
                           {"dense/model.safetensors", "new dense"},
                           {"pooling/config.json", "new pooling"}};
};

INSTANTIATE_TEST_SUITE_P(SupportsLinks, Publish, testing::Bool());

TEST_P(Publish, FailureOfAnySyscallLeavesOneCompleteExport) {
  std::set<std::string> reported_functions;
  for (int call_index = 0; !HasFailure(); ++call_index) {
    SCOPED_TRACE(call_index);
    reset_directory();
    ScopedFaultInjector injector(call_index, Fault::kIoError);
    try {
      publish_new_files();
      EXPECT_EQ(read_export(), new_files);
    } catch (const CheckpointError& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("(errno 5)"));
      reported_functions.insert(injector.disable());
    }
    expect_recovered();
    if (injector.disable().empty()) break;
  }
  EXPECT_THAT(reported_functions, testing::IsSupersetOf({"mkdir", "fsync", "rename", "unlink"}));
  EXPECT_EQ(reported_functions.contains("link") && reported_functions.contains("symlink"),
            GetParam());
}

TEST_P(Publish, KillDuringPublishOrRecoveryNeverMixesExports) {
  std::set<Files> outcomes;
  for (int call_index = 0; !HasFailure(); ++call_index) {
    SCOPED_TRACE(call_index);
    reset_directory();
    if (!is_killed_at(call_index, [&] { publish_new_files(); })) break;
    expect_no_mixture();
    const Files files = read_export();
    const auto run_recovery = [&] { const ExportTransaction transaction(output_directory); };
    for (int recovery_call_index = 0; is_killed_at(recovery_call_index, run_recovery);
         recovery_call_index += 3) {
      expect_no_mixture();
    }
    expect_recovered();
    EXPECT_TRUE(!GetParam() || read_export() == files);
    outcomes.insert(read_export());
  }
  EXPECT_EQ(outcomes.size(), 2);
  EXPECT_EQ(read_export(), new_files);
}

TEST_P(Publish, ReplacesASymlinkWithoutChangingItsTarget) {
  write_files(temporary_directory.get_path(), {{"blob", "old config"}});
  for (int call_index = 0; !HasFailure(); ++call_index) {
    reset_directory();
    fs::remove(output_directory / "config.json");
    fs::create_symlink("../blob", output_directory / "config.json");
    if (!is_killed_at(call_index, [&] { publish_new_files(); })) break;
    expect_no_mixture();
  }
  expect_recovered();
  EXPECT_EQ(read_file_contents(temporary_directory.get_path() / "blob"), "old config");
}

TEST_P(Publish, RejectsASecondWriterAndADirectoryAtAFilePath) {
  reset_directory();
  {
    const ExportTransaction transaction(output_directory);
    EXPECT_THAT([&] { publish_new_files(); }, throws_with_message<CheckpointError>("Another run"));
  }
  fs::create_directory(output_directory / "model.safetensors");
  EXPECT_THAT([&] { publish_new_files(); }, throws_with_message<CheckpointError>("is a directory"));
  EXPECT_EQ(read_export(), old_files);
}

}  // namespace
}  // namespace shardline::tests
