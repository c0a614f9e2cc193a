#include <algorithm>
#include <array>
#include <barrier>
#include <latch>
#include <random>

#include "accelerator/cpu/stream.h"
#include "base/error.h"
#include "tests/cpp/support/errors.h"
#include "tests/cpp/support/ranks.h"

namespace shardline::comm {
namespace {

using namespace std::chrono_literals;
using accelerator::cpu::create_inline_stream;
using tests::run_ranks;
using tests::throws_with_message;
using Group = std::shared_ptr<ProcessGroup>;
using Message = std::vector<std::byte>;

// No test should reach this timeout. Its error says "timed out", whereas a disconnection says "lost
// the connection".
constexpr Timeout kTimeout = 20s;

Message make_message(int seed, std::size_t size) {
  std::minstd_rand generator(seed + 1);
  Message bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(generator());
  return bytes;
}

std::vector<int> all_gather_ints(const Group& group, const std::string& label, int local_value) {
  std::vector<int> gathered(group->get_world_size(), local_value);
  group->all_gather(*create_inline_stream(), label, std::as_writable_bytes(std::span(gathered)));
  return gathered;
}

class Collective : public testing::TestWithParam<int> {};

INSTANTIATE_TEST_SUITE_P(WorldSize, Collective, testing::Values(1, 2, 3, 5),
                         testing::PrintToStringParamName());

TEST_P(Collective, AllToAllDeliversDistinctMessagesForEachRankPair) {
  const auto make_pair_message = [](int sender, int receiver) {
    constexpr std::array kSizes = {4097, 0, 1, 300'001, 7};
    return make_message(sender * 10 + receiver, kSizes[(sender * 2 + receiver) % kSizes.size()]);
  };
  const auto check_all_to_all = [&](const Group& group) {
    const int rank = group->get_rank();
    EXPECT_EQ(group->get_local_world_size(), GetParam());
    EXPECT_EQ(group->get_local_rank(), rank);
    std::vector<Message> send_messages(group->get_world_size());
    std::vector<Message> receive_messages(group->get_world_size());
    std::vector<SendRecvBuffers> buffers_by_rank(group->get_world_size());
    Bytes expected_bytes_sent;
    for (int peer = 0; peer < group->get_world_size(); ++peer) {
      send_messages[peer] = make_pair_message(rank, peer);
      receive_messages[peer].resize(make_pair_message(peer, rank).size());
      buffers_by_rank[peer] = {send_messages[peer], receive_messages[peer]};
      if (peer != rank) expected_bytes_sent += Bytes(std::ssize(send_messages[peer]));
    }
    const auto stream = accelerator::cpu::create_thread_stream("comm");
    group->all_to_all(*stream, "testing", buffers_by_rank);
    stream->synchronize();

    for (int peer = 0; peer < group->get_world_size(); ++peer) {
      EXPECT_EQ(receive_messages[peer],
                peer == rank ? Message(send_messages[rank].size()) : make_pair_message(peer, rank));
    }
    EXPECT_EQ(group->get_bytes_sent(), expected_bytes_sent);
  };
  run_ranks(GetParam(), kTimeout, check_all_to_all, TransportMode::kAuto);
  run_ranks(GetParam(), kTimeout, check_all_to_all, TransportMode::kSocketsOnly);
}

TEST_P(Collective, AllGatherFillsPeerPartitions) {
  run_ranks(GetParam(), kTimeout, [](const Group& group) {
    for (const int partition_size : {0, 1, 13, 100'003}) {
      const Message expected =
          make_message(partition_size, partition_size * group->get_world_size());
      Message buffer(expected.size());
      const int offset = partition_size * group->get_rank();
      std::copy_n(expected.begin() + offset, partition_size, buffer.begin() + offset);
      group->all_gather(*create_inline_stream(), "testing", buffer);
      EXPECT_EQ(buffer, expected);
    }
  });
}

TEST_P(Collective, BroadcastCopiesTheBufferOfRankZero) {
  run_ranks(GetParam(), kTimeout, [](const Group& group) {
    for (const int size : {0, 1, 2, 4, 6, 11, 100'003}) {
      Message bytes = make_message(group->get_rank(), size);
      group->broadcast(*create_inline_stream(), "testing", bytes);
      EXPECT_EQ(bytes, make_message(0, size));
    }
  });
}

TEST(Subgroup, ReordersRanksAndSupportsNesting) {
  run_ranks(5, kTimeout, [](const Group& world) {
    const int rank = world->get_rank();
    const auto members = rank % 2 == 0 ? std::vector{4, 0, 2} : std::vector{3, 1};
    const Group group = world->create_subgroup(members);
    EXPECT_EQ(members[group->get_rank()], rank);
    EXPECT_EQ(all_gather_ints(group, "testing", rank), members);
    if (group->get_rank() < 2) {
      EXPECT_EQ(all_gather_ints(group->create_subgroup({1, 0}), "testing", rank),
                (std::vector{members[1], members[0]}));
    }
    EXPECT_EQ(all_gather_ints(world, "testing", rank), (std::vector{0, 1, 2, 3, 4}));
  });
}

TEST(Subgroup, RejectsInvalidMembers) {
  run_ranks(2, kTimeout, [](const Group& group) {
    const int rank = group->get_rank();
    for (const auto& members :
         std::vector<std::vector<int>>{{}, {1 - rank}, {rank, rank}, {rank, 2}, {rank, -1}}) {
      EXPECT_THROW(group->create_subgroup(members), UsageError);
    }
  });
}

TEST(CollectiveFailure, LabelMismatchReportsBothLabelsOnEveryRank) {
  for (int iteration = 0; iteration < 20; ++iteration) {
    run_ranks(3, kTimeout, [&](const Group& group) {
      const std::string label = group->get_rank() == iteration % 3 ? "saving" : "training";
      EXPECT_THAT([&] { all_gather_ints(group, label, 0); },
                  throws_with_message<CommError>("saving", "training"));
      EXPECT_THAT([&] { all_gather_ints(group, "matching", 0); },
                  throws_with_message<CommError>("saving", "training"));
      group->abort("Rank 0 has aborted.");
    });
  }
}

// Expects a collective mismatch on both ranks of the group that `derive_group` returns. The label
// of each rank is `label_prefix` followed by its global rank.
void expect_label_mismatch(const std::function<Group(const Group&)>& derive_group,
                           const std::string& label_prefix) {
  std::barrier finished(2);
  run_ranks(2, kTimeout, [&](const Group& world) {
    const Group group = derive_group(world);
    const std::string label = label_prefix + std::to_string(world->get_rank());
    EXPECT_THAT(
        [&] { all_gather_ints(group, label, 0); },
        throws_with_message<CommError>(fmt::format("Collective mismatch: rank {} is {}",
                                                   world->get_rank(), label.substr(0, 100))));
    finished.arrive_and_wait();
  });
}

TEST(CheckedProcessGroup, ChecksSubgroupsAndReportsGlobalRanks) {
  expect_label_mismatch([](const Group& world) { return world->create_subgroup({1, 0}); }, "step ");
}

TEST(CheckedProcessGroup, ChecksTheBackgroundGroup) {
  expect_label_mismatch([](const Group& world) { return world->get_background_group(); }, "step ");
}

TEST(CheckedProcessGroup, DetectsLabelsThatDifferOnlyBeyondTheHeaderPayload) {
  expect_label_mismatch([](const Group& world) { return world; }, std::string(1000, 'x'));
}

TEST(CollectiveFailure, RejectsLargeMessageWithMismatchedSize) {
  const auto all_gather_unequal_sizes = [](const Group& group) {
    Message bytes(std::size_t{1} << (20 + group->get_rank()));
    group->all_gather(*create_inline_stream(), "testing", bytes);
  };
  EXPECT_THAT([&] { run_ranks(2, kTimeout, all_gather_unequal_sizes); },
              throws_with_message<CommError>("rank"));
}

TEST(CollectiveFailure, StalledPeerCausesTimeout) {
  std::barrier finished(2);
  run_ranks(2, 1s, [&](const Group& group) {
    if (group->get_rank() == 0) {
      EXPECT_THAT(
          [&] { all_gather_ints(group, "testing", 0); },
          throws_with_message<CommError>("timed out after 1 s waiting for rank 1", "testing"));
    }
    finished.arrive_and_wait();
  });
}

TEST(CollectiveFailure, DisconnectedPeerIsDetectedBeforeTimeout) {
  for (int iteration = 0; iteration < 20; ++iteration) {
    run_ranks(2, kTimeout, [](const Group& group) {
      if (group->get_rank() == 1) return;
      EXPECT_THAT([&] { all_gather_ints(group, "testing", 0); },
                  throws_with_message<CommError>("lost the connection to rank 1"));
    });
  }
}

TEST(CollectiveFailure, AbortInterruptsLocalWaitAndFailsThePeer) {
  std::latch aborted(1);
  std::barrier finished(2);
  run_ranks(2, kTimeout, [&](const Group& group) {
    if (group->get_rank() == 0) {
      std::latch started(1);
      const auto stream = accelerator::cpu::create_thread_stream("comm");
      stream->launch_host_function([&] { started.count_down(); });
      group->all_to_all(*stream, "waiting", std::vector<SendRecvBuffers>(2));
      started.wait();
      const auto deadline = std::chrono::steady_clock::now() + kTimeout / 2;
      group->abort("Rank 0 has aborted.");
      EXPECT_THAT([&] { stream->synchronize(); },
                  throws_with_message<CommError>("Rank 0 has aborted"));
      EXPECT_TRUE(std::chrono::steady_clock::now() < deadline);
      aborted.count_down();
    } else {
      aborted.wait();
      EXPECT_THAT([&] { all_gather_ints(group, "waiting", 0); },
                  throws_with_message<CommError>("lost the connection to rank 0"));
    }
    finished.arrive_and_wait();
  });
}

TEST(CollectiveFailure, RunRanksRethrowsTheExceptionOfARank) {
  const auto run_rank = [](const Group& group) {
    if (group->get_rank() == 1) throw IoError("the cause");
    all_gather_ints(group, "testing", 0);
  };
  EXPECT_THAT([&] { run_ranks(2, kTimeout, run_rank); }, throws_with_message<IoError>("the cause"));
}

TEST(Shutdown, ExitImmediatelyAfterLargeBroadcastLosesNoData) {
  const Message expected = make_message(0, 3 << 20);
  for (int iteration = 0; iteration < 60; ++iteration) {
    run_ranks(
        2 + iteration % 3, kTimeout,
        [&](const Group& group) {
          Message bytes = group->get_rank() == 0 ? expected : Message(expected.size());
          group->broadcast(*create_inline_stream(), "exiting", bytes);
          EXPECT_TRUE(bytes == expected);
        },
        iteration % 2 == 0 ? TransportMode::kAuto : TransportMode::kSocketsOnly);
  }
}

}  // namespace
}  // namespace shardline::comm
