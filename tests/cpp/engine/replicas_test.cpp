// Writes that differ between ranks.
#include "tests/cpp/engine/write_harness.h"

namespace shardline::tests {
namespace {

constexpr DType kDType = DType::kBFloat16;

class EngineReplicas : public WriteTest {
 protected:
  static auto throws_mismatch(const Engine& engine, int parameter) {
    return throws_with_message<UsageError>(
        fmt::format("'{}' was written on some ranks only",
                    engine.get_model().parameters[parameter].name),
        "broadcast_weights()");
  }

  // Changes one element on `rank`, and returns the original values.
  static Values write_on_rank(WriteHarness& harness, int parameter, int rank) {
    Values original = harness.read(parameter);
    Values changed = original;
    changed.back() = 7;
    harness.write(parameter, harness.engine.rank() == rank ? changed : original);
    return original;
  }

  // Afterwards the engine holds the gradients of one backward pass.
  static void expect_step_to_throw(WriteHarness& harness, int parameter) {
    harness.run_backward();
    if (defers_errors(harness.engine)) {
      EXPECT_TRUE(harness.run_step(0.1).skipped());
      harness.run_backward();
    }
    EXPECT_THAT([&] { harness.run_step(0.1); }, throws_mismatch(harness.engine, parameter));
  }
};

SHARDLINE_INSTANTIATE_DEVICE_TESTS(EngineReplicas);

TEST_P(EngineReplicas, StepThrowsAndKeepsGradientsUntilBroadcast) {
  for_each_placement(2, kDType, [&](WriteHarness& harness) {
    harness.initialize();
    for (const int parameter : {kWeight, kFrozen, kNorm}) {
      const Values master = harness.get_master(kBias);
      const double loss_scale = harness.engine.loss_scale();
      write_on_rank(harness, parameter, 1);
      expect_step_to_throw(harness, parameter);
      EXPECT_THAT([&] { harness.run_step(0.1); }, throws_mismatch(harness.engine, parameter));
      EXPECT_EQ(harness.engine.loss_scale(), loss_scale);

      harness.broadcast(parameter);
      EXPECT_EQ(harness.get_master(kBias), master);
      Values gradient(master.size());
      harness.engine.full_grad(kBias, gradient);
      EXPECT_THAT(gradient, testing::Each(1));
      EXPECT_FALSE(harness.run_step(0.1).skipped());
      EXPECT_NEAR(harness.get_master(kBias)[0], master[0] - 0.1, 1e-5);
    }
  });
}

TEST_P(EngineReplicas, StateReadsThrowUntilLoad) {
  for_each_placement(2, kDType, [&](WriteHarness& harness) {
    Engine& engine = harness.engine;
    harness.initialize();
    harness.run_backward();
    harness.run_step();
    engine.save(get_directory() / "valid");
    write_on_rank(harness, kEmbedding, 0);

    const auto throws_error = throws_mismatch(engine, kEmbedding);
    EXPECT_THAT([&] { harness.get_master(kEmbedding); }, throws_error);
    EXPECT_THAT([&] { engine.save(get_directory() / "invalid"); }, throws_error);
    EXPECT_THAT([&] { engine.export_model(get_directory() / "invalid"); }, throws_error);
    EXPECT_THAT([&] { engine.verify_replicas(); }, throws_error);
    EXPECT_FALSE(std::filesystem::exists(get_directory() / "invalid"));

    engine.load(get_directory() / "valid");
    engine.verify_replicas();
    EXPECT_EQ(harness.get_master(kEmbedding), harness.get_initial_values(kEmbedding));
  });
}

TEST_P(EngineReplicas, RestoringValuesClearsErrorBelowStage3) {
  for_each_placement(2, kDType, [&](WriteHarness& harness) {
    if (harness.engine.get_config().zero.stage == 3) return;
    harness.initialize();
    // Rank 1 owns the element, so an all-gather after a skipped step would propagate it to rank 0.
    const Values original = write_on_rank(harness, kWeight, 1);
    expect_step_to_throw(harness, kWeight);
    if (harness.engine.rank() == 1) harness.write(kWeight, original);
    EXPECT_FALSE(harness.run_step().skipped());
    EXPECT_EQ(harness.get_master(kWeight), harness.get_initial_values(kWeight));
  });
}

// After the all-gather both ranks have observed the same change, but in different intervals.
TEST_P(EngineReplicas, DetectsWriteToLocalShardAfterAllGather) {
  for_each_placement(2, kDType, [&](WriteHarness& harness) {
    harness.initialize();
    write_on_rank(harness, kFrozen, 1);
    harness.read(kFrozen);
    EXPECT_THAT([&] { harness.engine.verify_replicas(); },
                throws_mismatch(harness.engine, kFrozen));
  });
}

TEST_P(EngineReplicas, AcceptsEqualWritesRegardlessOfRetainedAliases) {
  for_each_placement(2, kDType, [&](WriteHarness& harness) {
    Engine& engine = harness.engine;
    harness.initialize();
    engine.acquire(1, Purpose::kAccess);
    const Weight alias = engine.rank() == 0 ? engine.weight(kWeight) : Weight();
    engine.release(1);
    for (int iteration = 0; iteration < 3; ++iteration) {
      harness.write(kWeight, make_values(1500, 20 + iteration));
      engine.verify_replicas();
      harness.run_backward();
      EXPECT_FALSE(harness.run_step(0.1).skipped());
    }
    engine.verify_replicas();

    if (engine.rank() == 0) harness.write(alias, make_values(1500, 30));
    EXPECT_THAT([&] { engine.verify_replicas(); }, throws_mismatch(engine, kWeight));
  });
}

TEST_P(EngineReplicas, DetectsWriteThroughAliasOfPrefetchedUnit) {
  run_on_ranks(2, [&](Resources resources) {
    WriteHarness harness(make_write_model(kDType), make_config(3, Tier::kDevice, Tier::kRam),
                         std::move(resources));
    Engine& engine = harness.engine;
    harness.initialize();
    engine.acquire(2, Purpose::kAccess);
    const Weight alias = engine.weight(kFrozen);
    engine.release(2);
    for (int pass = 0; pass < 2; ++pass) {
      for (int unit = 0; unit < 3; ++unit) {
        engine.acquire(unit, Purpose::kForward);
        // Unit 2 has been loaded, but not yet all-gathered.
        if (pass == 1 && unit == 0) harness.write(alias, make_values(700, engine.rank()));
        engine.release(unit);
      }
      harness.run_backward();
    }
    EXPECT_THAT([&] { engine.verify_replicas(); }, throws_mismatch(engine, kFrozen));
  });
}

TEST_P(EngineReplicas, ExpertsAreComparedOnlyAmongTheirReplicas) {
  const auto body = [&](WriteHarness& harness) {
    Engine& engine = harness.engine;
    harness.initialize();
    for (const int parameter : {kSplit, kLocal}) {
      const Values values = make_values(harness.read(parameter).size(), engine.rank() % 2);
      harness.write(parameter, values);
      engine.verify_replicas();
      write_on_rank(harness, parameter, 3);
      expect_step_to_throw(harness, parameter);
      engine.acquire(2, Purpose::kAccess);
      if (engine.rank() < 2) harness.write(engine.weight(parameter), values);
      harness.broadcast(parameter);
      EXPECT_FALSE(harness.run_step().skipped());
      EXPECT_EQ(harness.read(parameter), round_values(values, kDType));
    }
  };
  for_each_placement(4, kDType, body, /*expert_parallel_size=*/2);
}

// More parameters than one launch has jobs, or one thread block has threads.
TEST_P(EngineReplicas, ErrorNamesFirstMismatchedParameter) {
  Model model;
  for (int parameter = 0; parameter < 300; ++parameter) {
    model.parameters.push_back({fmt::format("p{}", parameter), {3}, kDType});
  }
  run_on_ranks(2, [&](Resources resources) {
    WriteHarness harness(model, make_config(1, Tier::kDevice), std::move(resources));
    harness.engine.initialize(0, std::vector(300, harness.upload({1, 2, 3}, kDType)));
    for (const int parameter : {299, 257, 200}) {
      write_on_rank(harness, parameter, 0);
      EXPECT_THAT([&] { harness.engine.verify_replicas(); },
                  throws_mismatch(harness.engine, parameter));
    }
  });
}

}  // namespace
}  // namespace shardline::tests
