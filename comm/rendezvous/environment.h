#pragma once

#include <memory>

#include "comm/process_group.h"
#include "comm/rendezvous/store.h"

namespace shardline::comm {

struct RankInfo {
  int rank = 0;
  int world_size = 1;
};

// Reads the environment variables that torchrun, mpirun or srun set. Returns rank 0 and a world
// size of 1 if none is set. Throws ConfigError if they are invalid.
RankInfo get_rank_info_from_environment();

// Creates a Gloo group of the ranks that the environment specifies. If the world size is greater
// than 1, SHARDLINE_RENDEZVOUS must name the rendezvous directory.
std::shared_ptr<ProcessGroup> create_group_from_environment(Timeout timeout);

}  // namespace shardline::comm
