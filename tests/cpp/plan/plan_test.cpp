#include "engine/plan/plan.h"

#include <map>
#include <sstream>

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "base/error.h"
#include "engine/runtime/planner.h"
#include "ops/jobs.h"
#include "tests/cpp/support/errors.h"

namespace shardline::plan {
namespace {

using ops::kBlockNumel;
using tests::throws_with_message;

// Returns a random value in [low, high], which shrinks towards `low`.
int draw_value(int low, int high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1));
}

template <class T>
T draw_value(std::initializer_list<T> choices) {
  return choices.begin()[draw_value(0, static_cast<int>(choices.size()) - 1)];
}

struct PlanInputs {
  Model model = {.units = {"a", "b", "c"}};
  config::Config config;
  int world_size = 1;
  bool shares_host_memory = true;

  int get_expert_parallel_size() const { return config.experts.parallel_size; }
  // Whether the parameter has different values on different ranks.
  bool is_expert(int parameter_index) const {
    return get_expert_parallel_size() > 1 &&
           model.parameters[parameter_index].spread != Spread::kShared;
  }
  // Returns the ranks that have the same values of the parameter as `rank`, in ascending order.
  std::vector<int> get_replica_ranks(int parameter_index, int rank) const {
    const int stride = is_expert(parameter_index) ? get_expert_parallel_size() : 1;
    std::vector<int> replica_ranks;
    for (int other = rank % stride; other < world_size; other += stride) {
      replica_ranks.push_back(other);
    }
    return replica_ranks;
  }
  Elements get_local_numel(int parameter_index) const {
    const Parameter& parameter = model.parameters[parameter_index];
    return compute_numel(parameter.shape) /
           (parameter.spread == Spread::kSplit ? get_expert_parallel_size() : 1);
  }

  Plan create_plan(int rank) const {
    return runtime::create_plan(model, config, {rank, world_size, shares_host_memory});
  }
};

PlanInputs generate_inputs() {
  PlanInputs inputs;
  const int expert_parallel_size = inputs.config.experts.parallel_size =
      draw_value({1, 1, 2, 3, 4});
  for (int parameter_index = draw_value(expert_parallel_size > 1 ? 1 : 0, 10); parameter_index > 0;
       --parameter_index) {
    inputs.model.parameters.push_back(
        {.name = std::to_string(parameter_index),
         .shape = {draw_value({0, 1, 255, 256, 257, draw_value(2, 3000), draw_value(2, 60'000)}),
                   draw_value(1, 3)},
         .dtype = draw_value({DType::kFloat32, DType::kBFloat16, DType::kFloat16}),
         .unit = draw_value(0, 2),
         .group = draw_value<std::optional<int>>({0, 0, 1, std::nullopt}),
         .spread = draw_value({Spread::kShared, Spread::kShared, Spread::kSplit, Spread::kLocal})});
  }
  std::vector<Parameter>& parameters = inputs.model.parameters;
  if (expert_parallel_size > 1) {  // Expert parallelism requires an expert parameter.
    parameters[draw_value(0, static_cast<int>(parameters.size()) - 1)].spread =
        draw_value({Spread::kSplit, Spread::kLocal});
  }
  for (Parameter& parameter : parameters) {
    if (parameter.spread == Spread::kSplit) parameter.shape[0] *= expert_parallel_size;
  }
  inputs.config.zero.stage = draw_value(0, 3);
  inputs.config.reducer.bucket_size = Bytes(draw_value({1, draw_value(1, 100'000), 32 << 20}));
  inputs.world_size = expert_parallel_size * draw_value(1, expert_parallel_size > 1 ? 3 : 5);
  inputs.shares_host_memory = draw_value(0, 1) == 0;
  return inputs;
}

PlanInputs generate_offloaded_inputs(Tier tier) {
  PlanInputs inputs = generate_inputs();
  inputs.config.offload.optimizer = tier;
  if (tier == Tier::kNvme) inputs.config.offload.paths.resize(draw_value(1, 2), "swap");
  return inputs;
}

// Assertions inside `property` are RapidCheck's, so that a failing case is shrunk.
void check_property(const std::function<void()>& property) {
  EXPECT_TRUE(rc::check([&] { property(); }));
}

// RC_ASSERT prints its operands, which is slow to compile.
#define REQUIRE(condition) require_condition(condition, #condition)
void require_condition(bool is_satisfied, const char* condition) {
  if (!is_satisfied) RC_FAIL(condition);
}

TEST(Layout, AssignsEachElementToOneRankOfItsGroupOrToAllAtStageZero) {
  check_property([] {
    const PlanInputs inputs = generate_inputs();
    std::map<int, std::vector<int>> owner_masks;  // By parameter: a rank mask for each element.
    for (int parameter_index = 0; parameter_index < std::ssize(inputs.model.parameters);
         ++parameter_index) {
      owner_masks[parameter_index].resize(
          inputs.get_local_numel(parameter_index) *
          (inputs.is_expert(parameter_index) ? inputs.get_expert_parallel_size() : 1));
    }
    for (int rank = 0; rank < inputs.world_size; ++rank) {
      const Plan plan = inputs.create_plan(rank);
      for (const Bucket& bucket : plan.buckets) {
        for (std::int64_t index = 0; index < plan.count_tiles(bucket); ++index) {
          const Range tile = plan.get_tile_range(bucket, index);
          for (const Slice& slice : intersect_slices(bucket.shard_slices, tile)) {
            const Elements offset_in_bucket = bucket.shard.offset + tile.offset + slice.offset;
            REQUIRE(bucket.offset + get_size_in_bytes(offset_in_bucket, bucket.dtype) ==
                    plan.parameter_layouts[slice.parameter].offset +
                        get_size_in_bytes(slice.parameter_offset, bucket.dtype));
            std::vector<int>& masks = owner_masks[slice.parameter];
            const Elements start =
                plan.parameter_layouts[slice.parameter].full_offset + slice.parameter_offset;
            for (Elements i = 0; i < slice.numel; ++i) masks.at(start + i) += 1 << rank;
          }
        }
      }
    }
    for (const auto& [parameter, masks] : owner_masks) {
      const Elements numel = inputs.get_local_numel(parameter);
      for (int expert_rank = 0; expert_rank * numel < std::ssize(masks); ++expert_rank) {
        unsigned group_mask = 0;
        for (const int rank : inputs.get_replica_ranks(parameter, expert_rank)) {
          group_mask |= 1U << rank;
        }
        for (const unsigned mask : std::span(masks).subspan(expert_rank * numel, numel)) {
          REQUIRE(inputs.config.zero.stage == 0
                      ? mask == group_mask
                      : std::has_single_bit(mask) && (mask & group_mask) != 0);
        }
      }
    }
  });
}

TEST(Layout, AlignsPartitionsTilesAndSlicesToBlocks) {
  check_property([] {
    const PlanInputs inputs = generate_inputs();
    const Plan plan = inputs.create_plan(draw_value(0, inputs.world_size - 1));
    REQUIRE(plan.tile_numel > 0 && plan.tile_numel % kBlockNumel == 0);
    for (const Bucket& bucket : plan.buckets) {
      const auto partition_count =
          std::ssize(inputs.get_replica_ranks(bucket.slices.at(0).parameter, 0));
      REQUIRE(bucket.partition_numel % kBlockNumel == 0 &&
              bucket.numel == bucket.partition_numel * partition_count);
      REQUIRE(bucket.shard.offset % kBlockNumel == 0 && bucket.shard.end() <= bucket.numel);
      for (const auto* slices : {&bucket.slices, &bucket.shard_slices}) {
        for (const Slice& slice : *slices) {
          REQUIRE(slice.offset % kBlockNumel == 0 && slice.parameter_offset % kBlockNumel == 0);
        }
      }
    }
  });
}

TEST(Layout, BucketsAreHomogeneousAndRespectBucketSize) {
  check_property([] {
    const PlanInputs inputs = generate_inputs();
    for (const Bucket& bucket : inputs.create_plan(0).buckets) {
      REQUIRE(bucket.partition_numel == kBlockNumel ||
              get_size_in_bytes(bucket.numel, bucket.dtype) <= inputs.config.reducer.bucket_size);
      for (const Slice& slice : bucket.slices) {
        const Parameter& parameter = inputs.model.parameters[slice.parameter];
        REQUIRE(parameter.dtype == bucket.dtype && parameter.unit == bucket.unit);
        REQUIRE(parameter.group.has_value() == bucket.trainable);
      }
    }
  });
}

TEST(Layout, ParametersAreContiguousAndDisjointInBucketsThatFillTheirUnit) {
  check_property([] {
    const PlanInputs inputs = generate_inputs();
    const Plan plan = inputs.create_plan(draw_value(0, inputs.world_size - 1));
    for (const Unit& unit : plan.units) {
      std::map<Bytes, Bytes> sizes;
      for (const int bucket_index : unit.buckets) {
        const Bucket& bucket = plan.buckets[bucket_index];
        REQUIRE(sizes.emplace(bucket.offset, get_size_in_bytes(bucket.numel, bucket.dtype)).second);
      }
      Bytes end;
      for (const auto& [offset, size] : sizes) REQUIRE(std::exchange(end, end + size) == offset);
      REQUIRE(end == unit.size);
    }

    std::vector<Elements> assigned_numel(plan.parameter_layouts.size());
    for (int bucket_index = 0; const Bucket& bucket : plan.buckets) {
      Elements end = 0;
      for (const Slice& slice : bucket.slices) {
        const ParameterLayout& layout = plan.parameter_layouts[slice.parameter];
        REQUIRE(slice.offset >= end && slice.parameter_offset == assigned_numel[slice.parameter]);
        REQUIRE(bucket.offset + get_size_in_bytes(slice.offset, bucket.dtype) ==
                layout.offset + get_size_in_bytes(slice.parameter_offset, bucket.dtype));
        REQUIRE(std::ranges::count(layout.buckets, bucket_index) == 1);
        end = slice.offset + slice.numel;
        assigned_numel[slice.parameter] += slice.numel;
      }
      REQUIRE(end <= bucket.numel);
      ++bucket_index;
    }
    for (std::size_t parameter_index = 0; parameter_index < assigned_numel.size();
         ++parameter_index) {
      REQUIRE(assigned_numel[parameter_index] == plan.parameter_layouts[parameter_index].numel);
    }
  });
}

TEST(Layout, NoBucketOrBucketGroupSpansTwoProcessGroups) {
  check_property([] {
    const PlanInputs inputs = generate_inputs();
    const int rank = draw_value(0, inputs.world_size - 1);
    const Plan plan = inputs.create_plan(rank);
    const auto check_group_info = [&](const auto& range) {
      for (const Slice& slice : range.slices) {
        const std::vector<int> replica_ranks = inputs.get_replica_ranks(slice.parameter, rank);
        REQUIRE(range.group_info.world_size == std::ssize(replica_ranks) &&
                replica_ranks.at(range.group_info.rank) == rank);
        REQUIRE(range.group_info.kind == (inputs.is_expert(slice.parameter)
                                              ? comm::ProcessGroupKind::kExpertDataParallel
                                              : comm::ProcessGroupKind::kWorld));
      }
    };
    std::ranges::for_each(plan.buckets, check_group_info);
    std::ranges::for_each(plan.bucket_groups, check_group_info);
  });
}

TEST(Layout, EachTrainableParameterIsInExactlyOneBucketGroup) {
  check_property([] {
    const PlanInputs inputs = generate_inputs();
    const Plan plan = inputs.create_plan(draw_value(0, inputs.world_size - 1));
    std::vector<int> occurrence_counts(inputs.model.parameters.size());
    for (int group_index = 0; group_index < std::ssize(plan.bucket_groups); ++group_index) {
      const BucketGroup& bucket_group = plan.bucket_groups[group_index];
      REQUIRE(bucket_group.buckets.size() == 1 || bucket_group.slices.size() == 1);
      REQUIRE(std::ranges::count(plan.units[bucket_group.unit].bucket_groups, group_index) == 1);
      Elements end = 0;
      for (const auto& [parameter_index, parameter_offset, offset, numel] : bucket_group.slices) {
        REQUIRE(parameter_offset == 0 && offset == end &&
                numel == inputs.get_local_numel(parameter_index));
        REQUIRE(plan.parameter_layouts[parameter_index].bucket_group == group_index &&
                plan.parameter_layouts[parameter_index].buckets == bucket_group.buckets);
        end += numel;
        ++occurrence_counts[parameter_index];
      }
      REQUIRE(end == bucket_group.numel);
    }
    for (int parameter_index = 0; parameter_index < std::ssize(occurrence_counts);
         ++parameter_index) {
      const bool is_reduced = inputs.model.parameters[parameter_index].group &&
                              inputs.get_local_numel(parameter_index) > 0;
      REQUIRE(occurrence_counts[parameter_index] == (is_reduced ? 1 : 0));
    }
  });
}

TEST(Layout, AllRanksReduceTheSameBucketGroupsInTheSameOrder) {
  check_property([] {
    const PlanInputs inputs = generate_inputs();
    const Plan first = inputs.create_plan(0);
    const Plan other = inputs.create_plan(draw_value(0, inputs.world_size - 1));
    REQUIRE(std::ranges::equal(first.parameter_layouts, other.parameter_layouts, {},
                               &ParameterLayout::bucket_group, &ParameterLayout::bucket_group));
    REQUIRE(std::ranges::equal(first.buckets, other.buckets, {}, &Bucket::numel, &Bucket::numel));
  });
}

TEST(Layout, FirstBucketGroupIsAtMostOneMiBOrOneParameter) {
  check_property([] {
    PlanInputs inputs = generate_inputs();
    inputs.config.reducer.bucket_size = kMiB * 32;
    for (Parameter& parameter : inputs.model.parameters) {
      parameter.shape[1] *= draw_value({1, 30, 1000});
      parameter.unit = draw_value({0, 0, 0, parameter.unit});
    }
    const Plan plan = inputs.create_plan(0);
    if (plan.bucket_groups.empty()) return;
    const BucketGroup& first = plan.bucket_groups[0];
    REQUIRE(first.slices.size() == 1 || get_size_in_bytes(first.numel, first.dtype) <= kMiB);
  });
}

TEST(Layout, SupportsNumelAboveThirtyTwoBits) {
  PlanInputs inputs = {.world_size = 3};
  inputs.model.parameters = {{"table", {(1 << 20) + 1, 12'289}, DType::kBFloat16}, {"bias", {5}}};
  inputs.config.reducer.bucket_size = kGiB * 32;
  const Elements numel = Elements{(1 << 20) + 1} * 12'289;
  Elements next_offset = 0;
  for (int rank = 0; rank < inputs.world_size; ++rank) {
    const Plan plan = inputs.create_plan(rank);
    const Bucket& bucket = plan.buckets.at(0);
    EXPECT_GT(bucket.partition_numel, Elements{1} << 32);
    EXPECT_EQ(plan.get_tile_range(bucket, plan.count_tiles(bucket) - 1).end(), bucket.shard.numel);
    EXPECT_GE(plan.parameter_layouts[1].offset.value(), numel * 2);
    EXPECT_EQ(bucket.shard_slices.at(0).parameter_offset, next_offset);
    next_offset += bucket.shard_slices[0].numel;
  }
  EXPECT_EQ(next_offset, numel);
}

// Parses the size from a message that contains, for example, "at least 1.5 MiB".
Bytes parse_minimum_budget(const std::string& message) {
  constexpr std::string_view kMarker = "at least ";
  std::istringstream stream(message.substr(message.find(kMarker) + kMarker.size()));
  double amount = 0;
  char prefix = 0;
  stream >> amount >> prefix;
  const auto power = static_cast<int>(std::string_view("BKMG").find(prefix));
  return Bytes(static_cast<std::int64_t>(std::ldexp(amount, 10 * power)));
}

Bytes generate_budget() {
  const int scale = draw_value(0, 13);
  return Bytes(draw_value(1024, 2047) << scale);
}

TEST(Placement, RespectsBudgetOrReportsSufficientMinimum) {
  check_property([] {
    PlanInputs inputs = generate_offloaded_inputs(draw_value({Tier::kNvme, Tier::kRam}));
    Bytes budget = generate_budget();
    inputs.config.offload.host_memory = budget;
    try {
      inputs.create_plan(draw_value(0, inputs.world_size - 1));
    } catch (const ConfigError& error) {
      for (int rank = 0; rank < inputs.world_size; ++rank) {
        RC_ASSERT_THROWS_AS(inputs.create_plan(rank), ConfigError);
      }
      REQUIRE(parse_minimum_budget(error.what()) > budget);
      inputs.config.offload.host_memory = budget = parse_minimum_budget(error.what());
    }
    for (int rank = 0; rank < inputs.world_size; ++rank) {
      const Footprint footprint = runtime::compute_footprint(inputs.create_plan(rank));
      REQUIRE(footprint.ram + footprint.ram_to_accumulate <= budget);
    }
  });
}

// RAM that is too small for a gradient buffer may still be assigned to a smaller buffer.
TEST(Placement, PromotesGradientsToRamBeforeOtherBuffers) {
  check_property([] {
    PlanInputs inputs = generate_offloaded_inputs(Tier::kNvme);
    inputs.config.offload.host_memory = kKiB * draw_value(800, 2200);
    const Plan plan = inputs.create_plan(0);
    const auto get_max_buffer_size = [&](const Bucket& bucket, BufferKind kind) {
      return bucket.get_buffer_size(
          kind, plan.shards_optimizer_state ? bucket.partition_numel : bucket.numel);
    };
    Bytes other_ram_size;
    for (const Bucket& bucket : plan.buckets) {
      for (const BufferKind kind : kBufferKinds) {
        if (kind != BufferKind::kGradient && bucket.home_tiers[kind] == Tier::kRam) {
          other_ram_size += get_max_buffer_size(bucket, kind);
        }
      }
    }
    for (const Bucket& bucket : plan.buckets) {
      if (!bucket.trainable || bucket.home_tiers[BufferKind::kGradient] != Tier::kNvme) continue;
      REQUIRE(get_max_buffer_size(bucket, BufferKind::kGradient) > other_ram_size);
    }
  });
}

TEST(Placement, PromotesOnlyGradientsWithoutBudgetAndAllBuffersWithLargeBudget) {
  check_property([] {
    PlanInputs inputs = generate_offloaded_inputs(Tier::kNvme);
    for (const Bucket& bucket : inputs.create_plan(0).buckets) {
      REQUIRE(bucket.home_tiers[BufferKind::kGradient] == Tier::kRam);
      REQUIRE(bucket.home_tiers[BufferKind::kState0] == Tier::kNvme);
    }
    inputs.config.offload.host_memory = kGiB;
    REQUIRE(runtime::compute_footprint(inputs.create_plan(0)).disk == Bytes());
  });
}

TEST(Model, RejectsMalformedParameters) {
  const auto bind_create_plan = [](const Parameter& second) {
    return [=] { runtime::create_plan({.parameters = {{"first", {4}}, second}}, {}, {}); };
  };
  EXPECT_THAT(bind_create_plan({"first", {4}}), throws_with_message<UsageError>("'first'", "tied"));
  EXPECT_THAT(bind_create_plan({.name = "bad", .unit = 1}),
              throws_with_message<UsageError>("'bad'", "unit 1"));
  EXPECT_THAT(bind_create_plan({.name = "bad", .unit = -1}),
              throws_with_message<UsageError>("'bad'", "unit -1"));
  EXPECT_THAT(bind_create_plan({.name = "bad", .group = -1}),
              throws_with_message<UsageError>("'bad'", "group"));
  EXPECT_THAT(bind_create_plan({"bad", {-2, -2}}),
              throws_with_message<UsageError>("'bad'", "[-2, -2]"));
  EXPECT_THAT(bind_create_plan({"bad", {1 << 30, 1 << 30, 16}}),
              throws_with_message<UsageError>("'bad'", "shape"));
}

TEST(Model, RejectsIncompatibleExpertParallelSize) {
  const auto bind_create_plan = [](int expert_parallel_size, Spread spread) {
    return [=] {
      runtime::create_plan({.parameters = {{.name = "up", .shape = {6, 5}, .spread = spread}}},
                           {.experts = {.parallel_size = expert_parallel_size}}, {.world_size = 4});
    };
  };
  EXPECT_THAT(bind_create_plan(3, Spread::kSplit),
              throws_with_message<ConfigError>("is 3", "ranks, which is 4"));
  EXPECT_THAT(bind_create_plan(4, Spread::kSplit),
              throws_with_message<ConfigError>("is 4", "'up', which is 6"));
  EXPECT_THAT(bind_create_plan(2, Spread::kShared), throws_with_message<ConfigError>("no experts"));
  EXPECT_NO_THROW(bind_create_plan(4, Spread::kLocal)());
}

TEST(Model, FingerprintCoversEveryField) {
  const auto get_fingerprint = [](const Parameter& parameter) {
    return compute_fingerprint({{parameter}});
  };
  const std::uint64_t original = get_fingerprint({"w", {2, 3}});
  EXPECT_EQ(get_fingerprint({"w", {2, 3}}), original);
  for (const Parameter& other : {Parameter{"v", {2, 3}},
                                 {"w", {3, 2}},
                                 {"w", {2, 3}, DType::kFloat16},
                                 {"w", {2, 3}, DType::kFloat32, 1},
                                 {"w", {2, 3}, DType::kFloat32, 0, std::nullopt},
                                 {.name = "w", .shape = {2, 3}, .spread = Spread::kSplit}}) {
    EXPECT_NE(get_fingerprint(other), original);
  }
}

}  // namespace
}  // namespace shardline::plan
