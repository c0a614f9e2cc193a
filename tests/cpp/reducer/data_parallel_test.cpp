#include "engine/data_parallel.h"

#include <cmath>

#include "engine/reducer/hooks/factory.h"
#include "engine/runtime/planner.h"
#include "tests/cpp/engine/fixture.h"

namespace shardline::tests {
namespace {

using config::HookType;
using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;

Model create_test_model() {
  return {{{"large", {40, 100}},
           {"frozen", {3}, DType::kFloat32, 0, std::nullopt},
           {"weight", {20, 30}},
           {"bias", {5}}}};
}
constexpr int kLarge = 0;
constexpr int kWeight = 2;
constexpr int kBias = 3;

// One rank's DataParallel, with helpers that copy fp32 tensors between host and device.
class RankHarness {
 public:
  RankHarness(const Config& config, const Resources& resources)
      : index(resources.group->get_rank()),
        accelerator(resources.accelerator),
        data_parallel(create_test_model(), config, {resources.group, accelerator}) {}

  SharedTensor copy_to_device(const Values& values) {
    const Bytes size = size_of<float>(std::ssize(values));
    const accelerator::Buffer pinned = accelerator->allocate_pinned(size, kDiskAlignment);
    std::ranges::copy(values, pinned.as<float>().begin());
    const auto& buffer = device_buffers_.emplace_back(accelerator->allocate(size));
    accelerator->get_current_stream().copy(pinned.get_bytes(), buffer.get_bytes());
    accelerator->get_current_stream().synchronize();
    return {view_of(buffer.as<float>())};
  }

  Values copy_to_host(ConstTensorView tensor, accelerator::Stream* source_stream = nullptr) const {
    accelerator::Stream& stream =
        source_stream != nullptr ? *source_stream : accelerator->get_current_stream();
    const auto pinned = accelerator->allocate_pinned(size_of<float>(tensor.numel), kDiskAlignment);
    stream.copy(tensor.get_bytes(), pinned.get_bytes());
    stream.synchronize();
    return {pinned.as<float>().begin(), pinned.as<float>().end()};
  }

  void add_gradient(int parameter, const Values& values) {
    data_parallel.add_gradient(parameter, {copy_to_device(values).values});
  }
  void add_constant_gradient(int parameter, float value) {
    add_gradient(
        parameter,
        Values(plan::compute_numel(create_test_model().parameters[parameter].shape), value));
  }
  std::vector<Values> finish_backward() {
    std::vector<Values> means;
    for (const TensorView mean : data_parallel.finish()) {
      means.push_back(mean.empty() ? Values() : copy_to_host(mean));
    }
    return means;
  }

 private:
  std::vector<accelerator::Buffer> device_buffers_;

 public:
  const int index;
  const std::shared_ptr<accelerator::Accelerator> accelerator;
  DataParallel data_parallel;
};

class FunctionHook final : public CommHook {
 public:
  explicit FunctionHook(std::function<void(GradBucket&)> body) : body_(std::move(body)) {}
  void reduce(GradBucket& bucket) override { body_(bucket); }

 private:
  std::function<void(GradBucket&)> body_;
};

class DataParallelTest : public EngineTest {
 protected:
  void run_on_each_rank(int world_size, const std::function<void(RankHarness&)>& body) const {
    run_on_ranks(world_size, [&](const Resources& resources) {
      RankHarness rank(make_config(2, Tier::kDevice), resources);
      body(rank);
    });
  }

  static void register_hook(RankHarness& rank, std::function<void(GradBucket&)> body) {
    rank.data_parallel.register_comm_hook(std::make_shared<FunctionHook>(std::move(body)));
  }

  // Runs `body` at world size 1 with a PowerSGD hook of rank 3, which it passes to `body`.
  void run_with_power_sgd(const std::function<void(RankHarness&, CommHook&)>& body) const {
    Config config = make_config(0, Tier::kDevice);
    config.reducer.hook = {HookType::kPowerSgd, 3, 0};
    const plan::Plan plan = runtime::create_plan(create_test_model(), config,
                                                 {0, 1, get_accelerator().shares_host_memory()});
    const ops::cpu::ThreadPool thread_pool(1);
    run_on_each_rank(1, [&](RankHarness& rank) {
      const std::shared_ptr hook = reducer::create_hook(plan, *rank.accelerator, thread_pool);
      rank.data_parallel.register_comm_hook(hook);
      body(rank, *hook);
    });
  }
};

TEST_P(DataParallelTest, AveragesRepeatedMissingAndOutOfOrderGradients) {
  run_on_each_rank(3, [](RankHarness& rank) {
    const auto local_value = static_cast<float>(rank.index + 1);
    for (const float scale : {1.0F, 5.0F}) {
      if (rank.index == 1) rank.add_constant_gradient(kLarge, 6 * scale);
      rank.add_constant_gradient(kWeight, local_value * scale);
      rank.add_constant_gradient(kLarge, local_value * scale);
      rank.add_constant_gradient(kWeight, scale);
      EXPECT_THAT(rank.finish_backward(), ElementsAre(Values(4000, 4 * scale), Values(),
                                                      Values(600, 3 * scale), Values(5, 0)));
    }
    EXPECT_GT(rank.data_parallel.get_bytes_sent(), size_of<float>(4000));
    EXPECT_THAT([&] { rank.add_constant_gradient(1, 0); },
                throws_with_message<UsageError>("'frozen' is frozen"));
    EXPECT_THAT([&] { rank.add_gradient(kBias, {1}); },
                throws_with_message<UsageError>("'bias': expected 5"));
  });
}

TEST_P(DataParallelTest, GradBucketExposesEntriesAndOwnedRanges) {
  run_on_each_rank(2, [](RankHarness& rank) {
    std::vector<std::pair<int, bool>> visited_buckets;
    register_hook(rank, [&](GradBucket& bucket) {
      visited_buckets.emplace_back(bucket.index(), bucket.is_last());
      EXPECT_EQ(bucket.get_process_group().get_world_size(), 2);
      EXPECT_EQ(bucket.get_process_group_kind(), comm::ProcessGroupKind::kWorld);
      EXPECT_TRUE(bucket.needs_full_result());
      Elements end = 0;
      for (const auto& round : bucket.get_owned_ranges()) {
        for (const Range range : round) EXPECT_EQ(range.offset, std::exchange(end, range.end()));
      }
      EXPECT_EQ(end, bucket.get_numel());
      if (bucket.index() == 0) {
        const GradBucket::Entry& weight = bucket.get_entries()[0];
        const GradBucket::Entry& bias = bucket.find_entry(kBias);
        EXPECT_EQ(weight.parameter, kWeight);
        EXPECT_THAT(weight.shape, ElementsAre(20, 30));
        EXPECT_TRUE(weight.gradient.empty());
        EXPECT_EQ(std::pair(bias.offset, bias.numel), std::pair(Elements{600}, Elements{5}));
        EXPECT_THAT(rank.copy_to_host(bucket.get_gradient(0), &bucket.stream()), Each(0));
        EXPECT_THAT(rank.copy_to_host(bucket.get_gradient(1), &bucket.stream()),
                    Each(1 + 2 * rank.index));
      }
      bucket.average(bucket.buffer().values);
    });
    rank.add_constant_gradient(kBias, static_cast<float>(1 + 2 * rank.index));
    EXPECT_EQ(rank.finish_backward()[kBias], Values(5, 2));
    EXPECT_THAT(visited_buckets, ElementsAre(std::pair(0, false), std::pair(1, true)));
  });
}

TEST_P(DataParallelTest, DefersHookCallbackAndReconcilesReplicasFromOwners) {
  run_on_each_rank(2, [](RankHarness& rank) {
    std::string calls;
    register_hook(rank, [&](GradBucket& bucket) {
      calls += "start ";
      bucket.then([&](GradBucket& callback_bucket) {
        calls += "finish ";
        callback_bucket.set_buffer(rank.copy_to_device(
            Values(callback_bucket.get_numel(), static_cast<float>(7 + rank.index))));
      });
    });
    rank.add_constant_gradient(kWeight, 1);
    rank.add_constant_gradient(kBias, 1);
    EXPECT_EQ(calls, "start ");
    const std::vector<Values> means = rank.finish_backward();
    EXPECT_EQ(calls, "start finish start finish ");
    EXPECT_EQ(means[kLarge].front(), 7);
    EXPECT_EQ(means[kLarge].back(), 8);
  });
}

TEST_P(DataParallelTest, RejectsNullHookSecondHookAndWrongResultSize) {
  run_on_each_rank(1, [](RankHarness& rank) {
    EXPECT_THAT([&] { rank.data_parallel.register_comm_hook(nullptr); },
                throws_with_message<UsageError>("null"));
    const auto set_undersized_buffer = [&](GradBucket& bucket) {
      bucket.set_buffer(rank.copy_to_device({1, 2}));
    };
    register_hook(rank, set_undersized_buffer);
    EXPECT_THAT([&] { register_hook(rank, set_undersized_buffer); },
                throws_with_message<UsageError>("a comm hook already"));
    EXPECT_THAT([&] { rank.finish_backward(); },
                throws_with_message<Error>("expected 605 elements", "got 2."));
    EXPECT_THAT([&] { rank.finish_backward(); },
                throws_with_message<Error>("stopped after an error", "got 2."));
  });
}

TEST_P(DataParallelTest, PowerSgdIsExactForLowRankGradientsAfterZeroGradient) {
  run_with_power_sgd([](RankHarness& rank, CommHook& /*hook*/) {
    for (const int matrix_rank : {0, 1, 3, 2}) {
      Values values(600);
      for (int component = 1; component <= matrix_rank; ++component) {
        for (int i = 0; i < 600; ++i) {
          const int row = i / 30;
          values[i] += static_cast<float>(std::sin(row * component) * std::cos(i % 30 * component));
        }
      }
      rank.add_gradient(kWeight, values);
      EXPECT_THAT(rank.finish_backward()[kWeight], Pointwise(FloatNear(1e-4), values))
          << matrix_rank;
      rank.data_parallel.settle(true);
    }
  });
}

TEST_P(DataParallelTest, PowerSgdCommitsStateOnlyWhenAppliedAndAllowsRestore) {
  run_with_power_sgd([](RankHarness& rank, CommHook& hook) {
    const auto read_hook_state = [&] {
      std::vector<Values> states;
      for (const auto& state : hook.state()) {
        states.push_back(rank.copy_to_host(view_of(state.values)));
      }
      return states;
    };
    const auto reduce_gradient = [&](float first_value) {
      Values values(600, first_value);
      for (int i = 1; i < 600; ++i) values[i] = std::sin(static_cast<float>(i * i));
      rank.add_gradient(kWeight, values);
      return rank.finish_backward()[kWeight];
    };
    reduce_gradient(1);
    rank.data_parallel.settle(true);
    const std::vector<Values> saved_state = read_hook_state();
    ASSERT_EQ(saved_state.size(), 4);  // A residual and a right factor for each matrix.
    EXPECT_THAT(saved_state[0], Each(0));
    EXPECT_THAT(saved_state[2], testing::Not(Each(0)));

    EXPECT_TRUE(std::isnan(reduce_gradient(NAN)[0]));
    EXPECT_EQ(read_hook_state(), saved_state);
    rank.data_parallel.settle(false);
    EXPECT_EQ(read_hook_state(), saved_state);

    const Values second_result = reduce_gradient(2);
    rank.data_parallel.settle(true);
    EXPECT_NE(read_hook_state(), saved_state);
    for (std::size_t i = 0; i < saved_state.size(); ++i) {
      rank.accelerator->get_current_stream().copy(
          rank.copy_to_device(saved_state[i]).values.get_bytes(),
          view_of(hook.state()[i].values).get_bytes());
    }
    rank.data_parallel.settle(false);
    EXPECT_EQ(reduce_gradient(2), second_result);
  });
}

SHARDLINE_INSTANTIATE_DEVICE_TESTS(DataParallelTest);

TEST(BucketGroups, FirstGroupIsSmallToStartCommunicationEarly) {
  Model model;
  for (int p = 0; p < 40; ++p) model.parameters.push_back({std::to_string(p), {256, 256}});
  const plan::Plan plan =
      runtime::create_plan(model, {.reducer = {.bucket_size = kMiB * 8}}, {0, 2});
  std::vector<Bytes> sizes;
  sizes.reserve(plan.bucket_groups.size());
  for (const plan::BucketGroup& bucket_group : plan.bucket_groups) {
    sizes.push_back(size_of<float>(bucket_group.numel));
  }
  EXPECT_THAT(sizes, ElementsAre(kMiB, kMiB * 7, kMiB * 2));
  EXPECT_EQ(plan.bucket_groups[0].slices.back().parameter, 39);
}

}  // namespace
}  // namespace shardline::tests
