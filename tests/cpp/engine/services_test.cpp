// The Engine's calls for a framework layer: per-unit reduction, gradients of parameters in no
// group, skipped steps and error propagation.
#include <cmath>

#include "engine/runtime/binding_services.h"
#include "tests/cpp/engine/fixture.h"

namespace shardline::tests {
namespace {

using EngineServices = EngineTest;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr int kUnit = 1;
constexpr int kParameter = 1;  // In kUnit.
constexpr Elements kNumel = 1500;

void run_backward(Trainer& trainer, float gradient) {
  trainer.get_engine().add_gradient(kParameter,
                                    trainer.to_device(Values(kNumel, gradient), DType::kFloat32));
  trainer.get_engine().end_backward();
}

void run_steps(Trainer& trainer, int step_count, float gradient) {
  for (int step = 0; step < step_count; ++step) {
    run_backward(trainer, gradient);
    trainer.get_engine().step();
  }
}

// Returns the result of average_gradient().
Values average_values(Trainer& trainer, int parameter, const Values& values, DType dtype) {
  const Gradient gradient = trainer.to_device(values, dtype);
  const TensorView view = {const_cast<std::byte*>(gradient.values.data), std::ssize(values), dtype};
  trainer.get_engine().average_gradient(parameter, view);
  return trainer.read_weight(Weight{view, gradient.owner});
}

TEST_P(EngineServices, EndUnitBackwardReducesOnceAndKeepsTheUnitAcquired) {
  run_on_ranks(2, [&](Resources resources) {
    Trainer trainer(make_workload(DType::kFloat32), make_config(3, Tier::kDevice),
                    std::move(resources));
    Engine& engine = trainer.get_engine();
    const auto count_sent_bytes = [&](const auto& operation) {
      engine.synchronize();
      const Bytes before = engine.stats().sent;
      operation();
      engine.synchronize();
      return (engine.stats().sent - before).value();
    };
    const auto end_unit = [&] { engine.end_unit_backward(kUnit); };

    EXPECT_EQ(count_sent_bytes(end_unit), 0);
    engine.acquire(kUnit, Purpose::kForward);
    EXPECT_EQ(count_sent_bytes(end_unit), 0);
    engine.acquire(kUnit, Purpose::kBackward);
    const Values weights = trainer.read_weight(kParameter);
    const auto value = static_cast<float>(engine.loss_scale() * (1 + 2 * engine.rank()));
    engine.add_gradient(kParameter, trainer.to_device(Values(kNumel, value), DType::kFloat32));
    EXPECT_GT(count_sent_bytes(end_unit), 0);
    EXPECT_EQ(trainer.read_weight(kParameter), weights);
    EXPECT_EQ(count_sent_bytes(end_unit), 0);
    EXPECT_EQ(count_sent_bytes([&] { engine.release(kUnit); }), 0);
    engine.end_backward();

    Values gradient(kNumel);
    engine.full_grad(kParameter, gradient);
    EXPECT_THAT(gradient, Each(2));
    EXPECT_THROW(engine.end_unit_backward(99), UsageError);
  });
}

TEST_P(EngineServices, AverageGradientSumsInFp32InRankOrder) {
  // Of the parameters in no group, one is smaller than a block, and one ends in a partial chunk
  // after several full chunks.
  constexpr std::array<Elements, 2> kNumels = {1, 20'011};
  const Model model = {{{"scalar", {kNumels[0]}, DType::kFloat32, 0, std::nullopt},
                        {"vector", {kNumels[1]}, DType::kFloat32, 0, std::nullopt},
                        {"grouped", {4}}}};
  run_on_ranks(3, [&](Resources resources) {
    Trainer trainer({model}, make_config(2, Tier::kDevice), std::move(resources));
    const int rank = trainer.get_engine().rank();
    for (const DType dtype : kDTypes) {
      for (const int parameter : {0, 1}) {
        // A 16-bit sum would lose rank 1's term.
        Values values(kNumels[parameter]), expected(kNumels[parameter]);
        for (std::size_t i = 0; i < values.size(); ++i) {
          expected[i] = static_cast<float>(i % 61 + 1);
          values[i] = std::array{32768.F, 3 * expected[i], -32768.F}[rank];
        }
        EXPECT_EQ(average_values(trainer, parameter, values, dtype), expected);
      }
    }
    // In fp32, (2^25 - 2^25) + 3 is 3, and every other association gives 4.
    const float term = std::array{0x1p25F, -0x1p25F, 3.F}[rank];
    EXPECT_THAT(average_values(trainer, 1, Values(kNumels[1], term), DType::kFloat32), Each(1));

    EXPECT_THAT([&] { average_values(trainer, 2, Values(4), DType::kFloat32); },
                throws_with_message<UsageError>("'grouped'", "add_gradient()"));
    EXPECT_THAT([&] { average_values(trainer, 0, Values(2), DType::kFloat32); },
                throws_with_message<UsageError>("'scalar'", "expected 1 elements, got 2"));
  });
}

TEST_P(EngineServices, AverageGradientOfExpertsSumsReplicasAndDividesByWorldSize) {
  const Model model = {
      {{"expert", {600}, DType::kFloat32, 0, std::nullopt, false, Spread::kLocal}}};
  Config config = make_config(2, Tier::kDevice);
  config.experts.parallel_size = 2;
  for (const int world_size : {2, 4}) {
    run_on_ranks(world_size, [&](Resources resources) {
      Trainer trainer({model}, config, std::move(resources));
      const int rank = trainer.get_engine().rank();
      const Values values(600, std::array{4.F, 8.F, 16.F, 32.F}[rank]);
      const Values expected = world_size == 2 ? Values{2, 4} : Values{5, 10};
      EXPECT_THAT(average_values(trainer, 0, values, DType::kFloat32), Each(expected[rank % 2]));
    });
  }
}

TEST_P(EngineServices, RanksWithDifferentTiersThrowSkippedStepsErrorInTheSameStep) {
  run_on_ranks(2, [&](Resources resources) {
    Config config = make_config(2, resources.group->get_rank() == 0 ? Tier::kDevice : Tier::kRam);
    config.loss_scale = {};
    resources.on_warning = [](const std::string& /*message*/) {};
    Trainer trainer(make_workload(DType::kFloat32), config, std::move(resources));
    run_steps(trainer, 49, NAN);
    EXPECT_THROW(run_steps(trainer, 1, NAN), SkippedStepsError);
  });
}

TEST_P(EngineServices, SkippedStepsWarnOnceAndThrowAtTheLimit) {
  for (const Tier tier : {Tier::kDevice, Tier::kRam}) {
    const int delay_steps = GetParam() != "cpu" && tier == Tier::kDevice ? 1 : 0;
    Config config = make_config(2, tier);
    config.loss_scale = {};
    run_on_ranks(2, [&](Resources resources) {
      std::vector<std::string> warnings;
      resources.on_warning = [&](const std::string& message) { warnings.push_back(message); };
      Trainer trainer(make_workload(DType::kFloat32), config, std::move(resources));
      Engine& engine = trainer.get_engine();
      const float nan_on_rank_0 = engine.rank() == 0 ? NAN : 1;

      run_steps(trainer, 1, nan_on_rank_0);
      EXPECT_EQ(std::ssize(warnings), 1 - delay_steps);
      run_steps(trainer, 48, nan_on_rank_0);
      run_steps(trainer, 1, 1);
      EXPECT_THAT(warnings, ElementsAre(HasSubstr("Step 1 was skipped")));

      run_steps(trainer, 49 + delay_steps, nan_on_rank_0);
      EXPECT_THAT([&] { run_steps(trainer, 1, nan_on_rank_0); },
                  throws_with_message<SkippedStepsError>("50 consecutive steps", "learning rate"));
      EXPECT_EQ(engine.stats().skipped_steps, 99);
      EXPECT_EQ(warnings.size(), 2);

      engine.save(get_directory() / "checkpoint");
      engine.load(get_directory() / "checkpoint");
      run_steps(trainer, 2, nan_on_rank_0);
      EXPECT_EQ(warnings.size(), 3);
      run_backward(trainer, 1);
      EXPECT_FALSE(engine.step().skipped());
    });
  }
}

TEST_P(EngineServices, SkippedStepsCountOnlyAtTheMinimumOfADynamicLossScale) {
  run_on_ranks(1, [&](Resources resources) {
    std::vector<std::string> warnings;
    resources.on_warning = [&](const std::string& message) { warnings.push_back(message); };
    Trainer trainer(make_workload(DType::kFloat32), make_config(2, Tier::kRam),
                    std::move(resources));
    run_steps(trainer, 2, INFINITY);  // With the scales 4 and 2.
    EXPECT_THAT(warnings, ElementsAre());
    run_steps(trainer, 49, INFINITY);
    EXPECT_THAT(warnings, ElementsAre(HasSubstr("Step 3 was skipped")));
    EXPECT_THAT(
        [&] { run_steps(trainer, 1, INFINITY); },
        throws_with_message<SkippedStepsError>("50 consecutive steps", "loss_scale.minimum"));
  });
}

TEST_P(EngineServices, PropagateErrorThrowsOnAllRanksAndKeepsTheEngineUsable) {
  run_on_ranks(2, [&](Resources resources) {
    Trainer trainer(make_workload(DType::kFloat32), make_config(2, Tier::kDevice),
                    std::move(resources));
    Engine& engine = trainer.get_engine();
    std::optional<std::string> error;
    runtime::propagate_error(engine, "writing a file", error);
    if (engine.rank() == 1) error = "The disk is full.";
    EXPECT_THAT([&] { runtime::propagate_error(engine, "writing a file", error); },
                throws_with_message<CheckpointError>("The disk is full."));
    run_backward(trainer, 1);
    EXPECT_FALSE(engine.step().skipped());
  });
}

SHARDLINE_INSTANTIATE_DEVICE_TESTS(EngineServices);

}  // namespace
}  // namespace shardline::tests
