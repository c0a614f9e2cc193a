// How initial values and later writes to a 16-bit weight determine its master.
#include <bit>

#include "tests/cpp/engine/write_harness.h"

namespace shardline::tests {
namespace {

using enum DType;

class MasterWeights : public WriteTest {
 protected:
  // Checks full_state() and an fp32 export.
  void expect_masters(WriteHarness& harness, const std::map<int, Values>& expected) const {
    harness.engine.export_model(get_directory() / "export", kFloat32);
    const std::map<std::string, Values> exported = read_export(get_directory() / "export");
    for (const auto& [parameter, values] : expected) {
      const Parameter& metadata = harness.engine.get_model().parameters[parameter];
      EXPECT_TRUE(harness.get_master(parameter) == values) << metadata.name;
      if (metadata.spread == Spread::kLocal) continue;
      EXPECT_TRUE(exported.at(metadata.name) == values) << metadata.name;
    }
  }

  static std::map<int, Values> get_initial_masters(const WriteHarness& harness) {
    std::map<int, Values> masters;
    for (const int parameter : {kEmbedding, kWeight, kBias, kNorm, kSplit, kLocal}) {
      masters[parameter] = harness.get_initial_values(parameter);
    }
    return masters;
  }

  static DType get_dtype(const WriteHarness& harness) {
    return harness.engine.get_model().parameters[kWeight].dtype;
  }

  // Runs `body` in fp16 on one rank, and in bf16 on two.
  void for_each_case(const std::function<void(WriteHarness&)>& body) const {
    for_each_placement(1, kFloat16, body);
    for_each_placement(2, kBFloat16, body);
  }
};

SHARDLINE_INSTANTIATE_DEVICE_TESTS(MasterWeights);

TEST_P(MasterWeights, InitializedFromRankZeroAndPreservedBySaveAtStepZero) {
  const auto body = [&](WriteHarness& harness) {
    harness.initialize();
    const std::map<int, Values> initial = get_initial_masters(harness);
    EXPECT_EQ(harness.read(kWeight), round_values(initial.at(kWeight), get_dtype(harness)));
    expect_masters(harness, initial);

    harness.engine.save(get_directory() / "saved");
    harness.run_backward();
    harness.run_step(0.5);
    harness.engine.load(get_directory() / "saved");
    // The unused parameter shares a tile with one that is updated. Adam's first update is -lr.
    harness.run_backward(kBias);
    harness.run_step(1e-5);
    EXPECT_EQ(harness.get_master(kBias), initial.at(kBias));
    Values expected = initial.at(kWeight);
    for (float& value : expected) value -= 1e-5F;
    EXPECT_THAT(harness.get_master(kWeight),
                testing::Pointwise(testing::FloatNear(3e-7), expected));
  };
  for_each_case(body);
  for_each_placement(4, kBFloat16, body, /*expert_parallel_size=*/2);
}

TEST_P(MasterWeights, LoadOf16BitWeightsWithoutUpdatesReplacesMasters) {
  const Model model = {{{"weight", {500}, kBFloat16}}};
  const Values weights = round_values(make_values(500, 9), kBFloat16);
  run_on_ranks(1, [&](Resources resources) {
    WriteHarness harness(model, make_config(2, Tier::kDevice), std::move(resources));
    harness.engine.initialize(0, std::array{harness.upload(weights, kBFloat16)});
    harness.engine.save(get_directory() / "saved");
  });
  run_on_ranks(2, [&](Resources resources) {
    WriteHarness harness(model, make_config(2, Tier::kDevice), std::move(resources));
    harness.initialize();
    harness.engine.load(get_directory() / "saved");
    EXPECT_EQ(harness.get_master(0), weights);
    harness.run_backward();
    harness.run_step();
    EXPECT_EQ(harness.get_master(0), weights);
  });
}

TEST_P(MasterWeights, TieRoundsWeightToEvenAndChangesMasterByAtMostOneUlp) {
  const Values ties = {std::bit_cast<float>(0x3f808000), std::bit_cast<float>(0x3f818000)};
  run_on_ranks(1, [&](Resources resources) {
    WriteHarness harness({{{"weight", {2}, kBFloat16}}}, make_config(2, Tier::kDevice),
                         std::move(resources));
    harness.engine.initialize(0, std::array{harness.upload(ties, kFloat32)});
    const Values expected = {1, 1 + 0x1p-6F};
    EXPECT_EQ(harness.read(0), expected);
    const Values master = harness.get_master(0);
    EXPECT_THAT(master, testing::Pointwise(testing::FloatNear(0x1p-23F), ties));
    EXPECT_EQ(round_values(master, kBFloat16), expected);
  });
}

TEST_P(MasterWeights, InitializeParameterSetsWeightAndMasterInAnyOrder) {
  const auto body = [&](WriteHarness& harness) {
    Engine& engine = harness.engine;
    const DType dtype = get_dtype(harness);
    for (int unit = 0; unit < 3; ++unit) engine.initialize(unit, {});
    engine.acquire(1, Purpose::kForward);  // At stage 3 another unit is prefetched too.
    std::map<int, Values> expected = get_initial_masters(harness);
    const std::map<int, DType> input_dtypes = {
        {kBias, dtype}, {kEmbedding, dtype == kFloat16 ? kFloat32 : kFloat16}};
    for (const int parameter : {kLocal, kBias, kEmbedding, kFrozen, kSplit, kWeight, kNorm}) {
      const DType input_dtype =
          input_dtypes.contains(parameter) ? input_dtypes.at(parameter) : kFloat32;
      Values values = harness.get_initial_values(parameter);
      // Odd, so that no fp16 value is a tie in bf16.
      if (parameter == kEmbedding) values.assign(values.size(), 1 + 0x3p-10F);
      engine.initialize_parameter(parameter, harness.upload(values, input_dtype));
      if (parameter != kFrozen) expected[parameter] = round_values(values, input_dtype);
    }
    for (const int parameter : {kWeight, kEmbedding, kFrozen, kLocal}) {
      const Values values =
          parameter == kFrozen ? harness.get_initial_values(parameter) : expected[parameter];
      EXPECT_TRUE(harness.read(parameter) == round_values(values, dtype)) << parameter;
    }
    harness.run_backward();
    EXPECT_FALSE(harness.run_step().skipped());
    expect_masters(harness, expected);
    EXPECT_THAT([&] { engine.initialize_parameter(kBias, harness.upload(Values(5), dtype)); },
                throws_with_message<UsageError>("'a.bias' after the first step"));
  };
  for_each_placement(1, kFloat16, body);
  for_each_placement(4, kBFloat16, body, /*expert_parallel_size=*/2);
}

TEST_P(MasterWeights, InitializeParameterRejectsSizeMismatchAndUninitializedUnit) {
  run_on_ranks(1, [&](Resources resources) {
    WriteHarness harness(make_write_model(kBFloat16), make_config(3, Tier::kDevice),
                         std::move(resources));
    const auto initialize_bias = [&] {
      harness.engine.initialize_parameter(kBias, harness.upload(Values(4), kFloat32));
    };
    EXPECT_THAT(initialize_bias, throws_with_message<UsageError>("Unit 'a' has no weights"));
    harness.engine.initialize(1, {});
    EXPECT_THAT(initialize_bias,
                throws_with_message<UsageError>("expected 5 values for 'a.bias', but got 4"));
  });
}

TEST_P(MasterWeights, WriteToOneElementResetsFullParameter) {
  for_each_case([&](WriteHarness& harness) {
    harness.initialize();
    harness.run_backward();
    harness.run_step();
    std::map<int, Values> expected = get_initial_masters(harness);
    for (const int parameter : {kEmbedding, kBias}) {
      expected[parameter] = harness.read(parameter);
      expected[parameter][0] = 3;
      harness.write(parameter, expected[parameter]);
    }
    expect_masters(harness, expected);
    for (int step = 0; step < 2; ++step) {
      harness.run_backward(step == 0 ? std::optional<int>(kBias) : std::nullopt);
      harness.run_step();
      expect_masters(harness, expected);
    }
    // The reset applies once: an update below the weight's resolution is not lost afterwards.
    for (const double lr : {1e-5, 0.0}) {
      harness.run_backward();
      harness.run_step(lr);
    }
    EXPECT_NEAR(harness.get_master(kEmbedding)[0], 3 - 1e-5, 1e-6);
  });
}

TEST_P(MasterWeights, RestoredWeightsKeepLowBitsAndSaveStoresSwappedValues) {
  for_each_case([&](WriteHarness& harness) {
    harness.initialize();
    harness.run_backward();
    harness.run_step();
    const Values original = harness.read(kWeight);
    Values swapped = original;
    swapped[0] = 3;
    harness.write(kWeight, swapped);
    harness.engine.save(get_directory() / "saved");
    harness.write(kWeight, original);
    harness.run_backward();
    harness.run_step();
    EXPECT_EQ(harness.get_master(kWeight), harness.get_initial_values(kWeight));
    harness.engine.load(get_directory() / "saved");
    EXPECT_EQ(harness.get_master(kWeight), swapped);
  });
}

TEST_P(MasterWeights, MarkWrittenAppliesToAllRanksUntilLoad) {
  for_each_case([&](WriteHarness& harness) {
    Engine& engine = harness.engine;
    const auto mark_on_last_rank = [&](int parameter) {
      if (engine.rank() == engine.ranks() - 1) engine.mark_written({&parameter, 1});
    };
    harness.initialize();
    engine.save(get_directory() / "saved");
    mark_on_last_rank(kEmbedding);
    engine.load(get_directory() / "saved");

    std::map<int, Values> expected = get_initial_masters(harness);
    mark_on_last_rank(kBias);
    expected[kBias] = round_values(expected[kBias], get_dtype(harness));
    expect_masters(harness, expected);
    mark_on_last_rank(kWeight);
    expected[kWeight] = round_values(expected[kWeight], get_dtype(harness));
    harness.run_backward();
    harness.run_step();
    expect_masters(harness, expected);
    EXPECT_THAT([&] { engine.mark_written(std::array{7}); },
                throws_with_message<UsageError>("no parameter 7"));
  });
}

TEST_P(MasterWeights, WriteResetsSplitExpertsOnAllRanksAndLocalExpertsOnWriter) {
  const auto body = [&](WriteHarness& harness) {
    harness.initialize();
    const bool is_writer = harness.engine.rank() == 0;
    for (const int parameter : {kSplit, kLocal}) {
      Values values = harness.read(parameter);
      if (is_writer) values[0] = 3;
      harness.write(parameter, values);
    }
    std::map<int, Values> expected = get_initial_masters(harness);
    for (const int parameter : {kSplit, kLocal}) {
      if (parameter == kLocal && !is_writer) continue;
      expected[parameter] = round_values(expected[parameter], kBFloat16);
      expected[parameter][0] = 3;
    }
    harness.run_backward();
    harness.run_step();
    expect_masters(harness, expected);
  };
  for_each_placement(2, kBFloat16, body, /*expert_parallel_size=*/2);
}

}  // namespace
}  // namespace shardline::tests
