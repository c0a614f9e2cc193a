#include "comm/device_mesh.h"

#include <gtest/gtest.h>

namespace shardline::comm {
namespace {

using Groups = std::vector<std::vector<int>>;

TEST(ListGroups, ExpertParallelRanksAreAdjacentAndReplicasAreStrided) {
  EXPECT_EQ(list_groups(ProcessGroupKind::kExpertParallel, 6, 2), (Groups{{0, 1}, {2, 3}, {4, 5}}));
  EXPECT_EQ(list_groups(ProcessGroupKind::kExpertDataParallel, 6, 2),
            (Groups{{0, 2, 4}, {1, 3, 5}}));
  EXPECT_EQ(list_groups(ProcessGroupKind::kExpertDataParallel, 2, 2), (Groups{{0}, {1}}));
  EXPECT_EQ(list_groups(ProcessGroupKind::kWorld, 4, 2), (Groups{{0, 1, 2, 3}}));
}

}  // namespace
}  // namespace shardline::comm
