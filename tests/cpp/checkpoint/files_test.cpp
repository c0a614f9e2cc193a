#include "engine/checkpoint/io/files.h"

#include <pwd.h>
#include <unistd.h>

#include <fstream>

#include "base/paths.h"
#include "engine/checkpoint/format/safetensors.h"
#include "tests/cpp/checkpoint/faults.h"
#include "tests/cpp/support/errors.h"
#include "tests/cpp/support/temporary_directory.h"

namespace shardline::checkpoint {
namespace {

void replace_text(const Path& path, const std::string& text) {
  replace_file(path, [&](const Path& temporary) { std::ofstream(temporary) << text; });
}

TEST(ReplaceFile, FailedSyscallThrowsAndLeavesOldOrNewFile) {
  const tests::TemporaryDirectory directory;
  const Path path = directory.get_path() / "run" / "latest";
  std::vector<std::string> failed_functions;
  for (int index = 0;; ++index) {
    replace_text(path, "old");
    tests::ScopedFaultInjector injector(index, tests::Fault::kIoError);
    bool threw = false;
    try {
      replace_text(path, "new");
    } catch (const CheckpointError&) {
      threw = true;
    }
    const std::string function_name = injector.disable();
    const std::string text = read_text(path, kKiB).value_or("");
    EXPECT_TRUE(text == "new" || (threw && text == "old")) << function_name;
    EXPECT_FALSE(std::filesystem::exists(path.native() + ".partial")) << function_name;
    if (function_name.empty()) break;
    if (threw && (function_name == "fsync" || function_name == "rename")) {
      failed_functions.push_back(function_name);
    }
  }
  EXPECT_THAT(failed_functions, testing::ElementsAre("fsync", "rename", "fsync"));
}

TEST(ExpandUser, ExpandsOnlyALeadingTildeOfAKnownUser) {
  const passwd* user = getpwuid(getuid());
  const char* home = std::getenv("HOME");
  if (user == nullptr || home == nullptr) GTEST_SKIP() << "The user has no home directory.";
  EXPECT_EQ(expand_user("~"), home);
  EXPECT_EQ(expand_user("~/run"), Path(home) / "run");
  EXPECT_EQ(expand_user(fmt::format("~{}/run", user->pw_name)), Path(user->pw_dir) / "run");
  for (const char* path : {"", "run/~", "~no-such-user/run"}) EXPECT_EQ(expand_user(path), path);
}

TEST(Safetensors, FindsTheNameOfATorchDtype) {
  EXPECT_EQ(find_safetensors_name("bfloat16"), to_safetensors_name(DType::kBFloat16));
  EXPECT_EQ(find_safetensors_name("float8_e4m3fn"), "F8_E4M3");
  EXPECT_EQ(find_safetensors_name("complex128"), std::nullopt);
}

}  // namespace
}  // namespace shardline::checkpoint
