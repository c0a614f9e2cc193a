#include "comm/rendezvous/environment.h"

#include <array>
#include <charconv>
#include <cstdlib>
#include <string_view>

#include "base/error.h"
#include "comm/gloo/group.h"
#include "comm/rendezvous/directory_store.h"

namespace shardline::comm {
namespace {

struct LauncherVariables {
  const char* rank;
  const char* world_size;
};

// The innermost launcher is first, because torchrun often runs under srun. SLURM_NTASKS is not
// used, because it is set in a batch script even if the script starts a single process.
constexpr std::array<LauncherVariables, 4> kLauncherVariables = {{
    {"RANK", "WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
}};

std::string_view get_environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// Returns -1 if `text` is not an integer.
int parse_int(std::string_view text) {
  int value = -1;
  return std::from_chars(text.begin(), text.end(), value).ptr == text.end() ? value : -1;
}

}  // namespace

RankInfo get_rank_info_from_environment() {
  for (const auto& [rank_variable, world_size_variable] : kLauncherVariables) {
    if (get_environment_variable(world_size_variable).empty()) continue;
    const RankInfo rank_info = {parse_int(get_environment_variable(rank_variable)),
                                parse_int(get_environment_variable(world_size_variable))};
    if (rank_info.world_size == 1) break;
    if (rank_info.rank < 0 || rank_info.rank >= rank_info.world_size) {
      throw ConfigError(
          "{} is '{}' and {} is '{}', but they must be integers with 0 <= rank < world size.",
          rank_variable, get_environment_variable(rank_variable), world_size_variable,
          get_environment_variable(world_size_variable));
    }
    return rank_info;
  }
  return {};
}

std::shared_ptr<ProcessGroup> create_group_from_environment(Timeout timeout) {
  const RankInfo rank_info = get_rank_info_from_environment();
  if (rank_info.world_size == 1) return create_single_rank_group();

  const std::string_view directory = get_environment_variable("SHARDLINE_RENDEZVOUS");
  if (directory.empty()) {
    throw ConfigError(
        "This is rank {} of {}, but SHARDLINE_RENDEZVOUS is not set. Set it to a directory that "
        "all ranks can write and that no other running job uses.",
        rank_info.rank, rank_info.world_size);
  }
  DirectoryStore store(directory, rank_info.rank, rank_info.world_size, timeout);
  return create_gloo_group(store, rank_info.rank, rank_info.world_size, timeout);
}

}  // namespace shardline::comm
