#include <array>
#include <barrier>
#include <fstream>
#include <future>
#include <map>

#include "base/error.h"
#include "comm/rendezvous/directory_store.h"
#include "comm/rendezvous/environment.h"
#include "tests/cpp/support/errors.h"
#include "tests/cpp/support/temporary_directory.h"

namespace shardline::comm {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using tests::TemporaryDirectory;
using tests::throws_with_message;

// Runs a rendezvous of three ranks, in which each sets one key and reads the keys of all ranks.
void run_rendezvous(const fs::path& directory) {
  constexpr int kWorldSize = 3;
  const auto make_value = [](int rank) { return std::string("a\0\n", 3) + std::to_string(rank); };
  std::barrier finished(kWorldSize);
  const auto run_rank = [&](int rank) {
    DirectoryStore store(directory, rank, kWorldSize, 20s);
    store.set(fmt::format("key-{}", rank), make_value(rank));
    for (int peer = 0; peer < kWorldSize; ++peer) {
      EXPECT_EQ(store.get(fmt::format("key-{}", peer), 20s), make_value(peer));
    }
    finished.arrive_and_wait();
  };
  std::array<std::future<void>, kWorldSize> futures;
  for (int rank = kWorldSize; rank-- > 0;) {
    futures[rank] = std::async(std::launch::async, run_rank, rank);
  }
  for (auto& future : futures) future.get();
}

TEST(DirectoryStore, SharesValuesAndRemovesItsFiles) {
  const TemporaryDirectory directory;
  for (int iteration = 0; iteration < 5; ++iteration) {
    run_rendezvous(directory.get_path() / "new");
    EXPECT_TRUE(fs::is_empty(directory.get_path() / "new"));
  }
}

TEST(DirectoryStore, IgnoresStaleFilesOfAKilledRun) {
  const TemporaryDirectory directory;
  const std::string token = "0123456789abcdef";
  const fs::path session_directory = directory.get_path() / token;
  fs::create_directory(session_directory);
  for (const std::string rank : {"0", "1", "2"}) {
    std::ofstream(directory.get_path() / ("hello-" + rank)) << token;
    std::ofstream(directory.get_path() / ("hello-" + rank + ".partial")) << "01";
    std::ofstream(directory.get_path() / ("welcome-" + rank)) << token << token;
    std::ofstream(session_directory / ("rank-" + rank)) << "";
    std::ofstream(session_directory / ("key-" + rank)) << "stale";
  }
  EXPECT_THROW(DirectoryStore(directory.get_path(), 1, 3, 20ms), CommError);
  EXPECT_THROW(DirectoryStore(directory.get_path(), 0, 3, 20ms), CommError);
  run_rendezvous(directory.get_path());
}

TEST(DirectoryStore, TimeoutErrorNamesTheMissingRankOrKey) {
  const TemporaryDirectory directory;
  const std::string path = directory.get_path();
  EXPECT_THAT([&] { return DirectoryStore(path, 0, 2, 20ms); },
              throws_with_message<CommError>("rank 1", path));
  EXPECT_THAT([&] { return DirectoryStore(path, 1, 2, 20ms); },
              throws_with_message<CommError>("rank 0", path));
  EXPECT_THAT([&] { DirectoryStore(path, 0, 1, 20ms).get("absent", 20ms); },
              throws_with_message<CommError>("absent", path));
}

TEST(DirectoryStore, RejectsAPathThatIsARegularFile) {
  const TemporaryDirectory directory;
  const std::string path = directory.get_path() / "file";
  std::ofstream(path) << "";
  EXPECT_THAT([&] { return DirectoryStore(path, 0, 1, 20ms); }, throws_with_message<IoError>(path));
}

// Isolates each test from the environment variables of the launcher that started the test process.
class LauncherVariables : public testing::Test {
 protected:
  using Variables = std::map<std::string, std::string>;

  void SetUp() override {
    for (const char* name : kVariableNames) {
      if (const char* value = std::getenv(name)) saved_variables_[name] = value;
    }
  }
  void TearDown() override { replace_variables(saved_variables_); }

  static void replace_variables(const Variables& variables) {
    for (const char* name : kVariableNames) unsetenv(name);
    for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  }

  static std::string parse_and_format_rank(const Variables& variables) {
    replace_variables(variables);
    const RankInfo rank_info = get_rank_info_from_environment();
    return fmt::format("{} of {}", rank_info.rank, rank_info.world_size);
  }

 private:
  static constexpr std::array kVariableNames = {"RANK",
                                                "WORLD_SIZE",
                                                "OMPI_COMM_WORLD_RANK",
                                                "OMPI_COMM_WORLD_SIZE",
                                                "PMI_RANK",
                                                "PMI_SIZE",
                                                "SLURM_PROCID",
                                                "SLURM_STEP_NUM_TASKS",
                                                "SLURM_NTASKS",
                                                "SHARDLINE_RENDEZVOUS"};
  Variables saved_variables_;
};

TEST_F(LauncherVariables, ParsesTheVariablesOfEachLauncher) {
  EXPECT_EQ(parse_and_format_rank({{"RANK", "1"}, {"WORLD_SIZE", "2"}}), "1 of 2");
  EXPECT_EQ(parse_and_format_rank({{"OMPI_COMM_WORLD_RANK", "2"}, {"OMPI_COMM_WORLD_SIZE", "3"}}),
            "2 of 3");
  EXPECT_EQ(parse_and_format_rank({{"PMI_RANK", "0"}, {"PMI_SIZE", "4"}}), "0 of 4");
  EXPECT_EQ(parse_and_format_rank({{"SLURM_PROCID", "4"}, {"SLURM_STEP_NUM_TASKS", "5"}}),
            "4 of 5");
}

TEST_F(LauncherVariables, InnermostLauncherTakesPrecedence) {
  for (const std::string world_size : {"1", "8"}) {
    const Variables variables = {{"RANK", "0"},
                                 {"WORLD_SIZE", world_size},
                                 {"SLURM_PROCID", "1"},
                                 {"SLURM_STEP_NUM_TASKS", "2"}};
    EXPECT_EQ(parse_and_format_rank(variables), "0 of " + world_size);
  }
}

TEST_F(LauncherVariables, WorldSizeIsOneWithoutLauncherOrInBatchScript) {
  EXPECT_EQ(parse_and_format_rank({}), "0 of 1");
  EXPECT_EQ(parse_and_format_rank({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}}), "0 of 1");
  EXPECT_EQ(create_group_from_environment(1s)->get_world_size(), 1);
}

TEST_F(LauncherVariables, RejectsInvalidRanks) {
  for (const char* rank : {"2", "-1", "1x", "", "99999999999"}) {
    replace_variables({{"RANK", rank}, {"WORLD_SIZE", "2"}});
    EXPECT_THAT(get_rank_info_from_environment,
                throws_with_message<ConfigError>("RANK", "WORLD_SIZE", rank));
  }
}

TEST_F(LauncherVariables, MultipleRanksRequireARendezvousDirectory) {
  replace_variables({{"RANK", "0"}, {"WORLD_SIZE", "2"}});
  EXPECT_THAT([] { create_group_from_environment(1s); },
              throws_with_message<ConfigError>("SHARDLINE_RENDEZVOUS"));
}

}  // namespace
}  // namespace shardline::comm
