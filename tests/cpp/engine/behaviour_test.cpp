#include <cmath>

#include "engine/optim/lr_schedule.h"
#include "tests/cpp/engine/fixture.h"
#include "tests/cpp/support/faulty_backend.h"

namespace shardline::tests {
namespace {

using EngineBehaviour = EngineTest;
using testing::Each;

constexpr int kProbeWeight = 1;  // 1500 elements, in unit 1.
constexpr Elements kProbeNumel = 1500;

Values get_exp_avg(Engine& engine, int parameter, Elements numel) {
  Values master(numel), exp_avg(numel), exp_avg_sq(numel);
  engine.full_state(parameter, {master, exp_avg, exp_avg_sq});
  return exp_avg;
}

TEST_P(EngineBehaviour, OverflowOnOneRankSkipsStepOnAllRanks) {
  for (const Tier tier : kTiers) {
    for (const DType dtype : kDTypes) {
      run_on_ranks(2, [&](Resources resources) {
        Trainer trainer(make_workload(dtype), make_config(2, tier), std::move(resources));
        Engine& engine = trainer.get_engine();
        trainer.backward(0, 0);
        engine.step();
        const Values exp_avg = get_exp_avg(engine, kProbeWeight, kProbeNumel);
        engine.acquire(1, Purpose::kAccess);
        const Values weights = trainer.read_weight(kProbeWeight);

        for (const float non_finite_value : {INFINITY, NAN}) {
          const double scale = engine.loss_scale();
          Values gradient(kProbeNumel, 1);
          if (engine.rank() == 0) gradient.back() = non_finite_value;  // In rank 1's shard.
          engine.add_gradient(kProbeWeight, trainer.to_device(gradient, dtype));
          engine.end_backward();
          EXPECT_TRUE(engine.step().skipped());
          EXPECT_EQ(engine.loss_scale(), scale / 2);
        }
        EXPECT_EQ(get_exp_avg(engine, kProbeWeight, kProbeNumel), exp_avg);
        engine.acquire(1, Purpose::kAccess);
        EXPECT_EQ(trainer.read_weight(kProbeWeight), weights);

        trainer.backward(0, 0);
        EXPECT_FALSE(engine.step().skipped());
        EXPECT_EQ(engine.stats().skipped_steps, 2);
      });
    }
  }
}

TEST_P(EngineBehaviour, AccumulatesRepeatedAndLateGradients) {
  for (const int stage : {0, 1, 2, 3}) {
    run_on_ranks(2, [&](Resources resources) {
      Trainer trainer(make_workload(DType::kBFloat16), make_config(stage, Tier::kRam),
                      std::move(resources));
      Engine& engine = trainer.get_engine();
      const auto scale = static_cast<float>(engine.loss_scale());
      for (int micro_batch = 0; micro_batch < 2; ++micro_batch) {
        // Rank 0 adds 256 + 1 + 1 and rank 1 adds -256. A sum in bf16 would lose the ones.
        for (const float value : engine.rank() == 0 ? Values{256, 1, 1} : Values{-256}) {
          engine.add_gradient(kProbeWeight, trainer.to_device(Values(kProbeNumel, value * scale),
                                                              DType::kBFloat16));
        }
        engine.end_backward();
      }
      Values gradient(kProbeNumel);
      engine.full_grad(kProbeWeight, gradient);
      EXPECT_THAT(gradient, Each(2)) << "stage " << stage;
    });
  }
}

TEST_P(EngineBehaviour, RetainedWeightAliasesParameterAcrossSteps) {
  for (const int stage : {0, 2, 3}) {
    for (const Tier tier : kTiers) {
      run_on_ranks(2, [&](Resources resources) {
        Config config = make_config(stage, tier, stage == 3 ? tier : Tier::kDevice);
        config.optimizer.defaults = {.lr = 0.5, .weight_decay = 0};
        Trainer trainer(make_workload(DType::kBFloat16), config, std::move(resources));
        Engine& engine = trainer.get_engine();
        for (const float initial_value : {8.0F, 0.0F}) {
          engine.acquire(1, Purpose::kAccess);
          const Weight retained_weight = engine.weight(kProbeWeight);
          engine.release(1);
          trainer.write_weight(retained_weight, Values(kProbeNumel, initial_value));

          engine.add_gradient(
              kProbeWeight,
              trainer.to_device(Values(kProbeNumel, engine.loss_scale()), DType::kBFloat16));
          engine.end_backward();
          engine.step();
          EXPECT_THAT(trainer.read_weight(retained_weight), Each(initial_value - 0.5F))
              << "stage " << stage;
        }
        trainer.forward();
        engine.step();
        EXPECT_EQ(engine.stats().gathered_units, 0);
      });
    }
  }
}

TEST_P(EngineBehaviour, AnyFailedTransferAbortsAllRanks) {
  // Returns the number of ranks that got an error.
  const auto count_failed_ranks = [&](const Config& config, IoFault& fault) {
    std::atomic<int> failure_count = 0;
    run_on_ranks(2, [&](Resources resources) {
      const bool is_faulty_rank = resources.group->get_rank() == 0;
      if (is_faulty_rank) resources.io = std::make_unique<FaultyBackend>(fault);
      std::optional<Trainer> created_trainer;
      try {
        Trainer& trainer =
            created_trainer.emplace(make_workload(DType::kBFloat16), config, std::move(resources));
        for (int step = 0; step < 2; ++step) {
          trainer.backward(0, 0);
          trainer.get_engine().step();
        }
        trainer.get_engine().synchronize();
        trainer.get_engine().end_backward();  // Runs a collective.
      } catch (const Error& error) {
        ++failure_count;
        EXPECT_THAT(error.what(), testing::HasSubstr(is_faulty_rank ? "errno 28" : "rank"));
        if (!created_trainer) return;
        EXPECT_THAT([&] { created_trainer->get_engine().step(); },
                    throws_with_message<Error>("stopped after an error"));
      }
    });
    return failure_count.load();
  };

  for (Config config : {make_config(2, Tier::kNvme), make_config(3, Tier::kNvme, Tier::kNvme)}) {
    config.timeout = std::chrono::seconds(GetParam() == "simulated" ? 3 : 60);
    IoFault no_fault;
    ASSERT_EQ(count_failed_ranks(config, no_fault), 0);
    ASSERT_GT(no_fault.operation_count, 0);
    const int stride = GetParam() == "cpu" ? 1 : 7;
    for (std::int64_t failing_index = 0; failing_index < no_fault.operation_count;
         failing_index += stride) {
      IoFault fault = {.target_index = failing_index, .injected_result = -ENOSPC};
      EXPECT_EQ(count_failed_ranks(config, fault), 2) << "operation " << failing_index;
    }
  }
}

TEST_P(EngineBehaviour, FailedAsynchronousWriteAbortsEngineWithoutWait) {
  run_on_ranks(1, [&](Resources resources) {
    IoFault fault = {.target_index = 0};
    resources.io = std::make_unique<FaultyBackend>(fault);
    Trainer trainer(make_workload(DType::kFloat32), make_config(2, Tier::kNvme),
                    std::move(resources));
    trainer.backward(0, 0);
    const auto step_and_poll = [&] {
      trainer.get_engine().step();
      while (true) trainer.get_engine().loss_scale();
    };
    EXPECT_THAT(step_and_poll, throws_with_message<IoError>("errno 5"));
  });
}

TEST_P(EngineBehaviour, ConstructionFailurePropagatesToPeersImmediately) {
  run_on_ranks(2, [&](Resources resources) {
    const auto group = resources.group;  // The caller may retain the group.
    Config config = make_config(2, Tier::kNvme);
    if (group->get_rank() == 1) config.offload.paths = {get_directory() / "missing"};
    const auto create_trainer = [&] {
      Trainer(make_workload(DType::kFloat32), config, std::move(resources));
    };
    EXPECT_THAT(create_trainer, throws_with_message<Error>(group->get_rank() == 1
                                                               ? "missing"
                                                               : "lost the connection to rank 1"));
  });
}

TEST_P(EngineBehaviour, CollectiveMismatchErrorNamesBothUnits) {
  run_on_ranks(2, [&](Resources resources) {
    Trainer trainer(make_workload(DType::kFloat32), make_config(3, Tier::kDevice),
                    std::move(resources));
    const auto acquire_different_units = [&] {
      trainer.get_engine().acquire(1 + trainer.get_engine().rank(), Purpose::kForward);
      trainer.get_engine().step();
    };
    EXPECT_THAT(acquire_different_units, throws_with_message<CommError>("unit 'a'", "unit 'b'"));
  });
}

TEST_P(EngineBehaviour, RejectsInvalidCallsWithoutChangingState) {
  const Workload workload = make_workload(DType::kFloat32);
  const Config config = make_config(3, Tier::kDevice);
  const TrainingResult expected = run_training(workload, config, 1);
  run_on_ranks(1, [&](Resources resources) {
    Trainer trainer(workload, config, std::move(resources));
    Engine& engine = trainer.get_engine();
    const Gradient ones = trainer.to_device(Values(kProbeNumel, 1), DType::kFloat32);
    Values output(kProbeNumel);
    EXPECT_THAT([&] { engine.weight(kProbeWeight); },
                throws_with_message<UsageError>("'a'", "acquire()"));
    EXPECT_THAT([&] { engine.acquire(4, Purpose::kForward); },
                throws_with_message<UsageError>("no unit 4"));
    EXPECT_THAT([&] { engine.add_gradient(3, ones); },
                throws_with_message<UsageError>("b.frozen", "frozen"));
    EXPECT_THAT([&] { engine.add_gradient(2, ones); },
                throws_with_message<UsageError>("a.bias", "1500"));
    EXPECT_THAT([&] { engine.full_grad(kProbeWeight, output); },
                throws_with_message<UsageError>("no gradient"));
    EXPECT_THAT(
        [&] {
          engine.initialize(1, {&ones.values, 1});
        },
        throws_with_message<UsageError>("needs 2 tensors"));
    EXPECT_THAT([&] { engine.initialize(1, {}); },
                throws_with_message<UsageError>("Unit 'a' is already initialized"));
    EXPECT_THAT([&] { engine.step(std::vector<Hyperparameters>{{.lr = -1}}); },
                throws_with_message<ConfigError>("parameter group 0", "lr"));

    engine.add_gradient(kProbeWeight, ones);
    EXPECT_THAT([&] { engine.step(); }, throws_with_message<UsageError>("middle of a backward"));
    engine.abort_backward();
    EXPECT_THAT([&] { engine.step(); }, throws_with_message<UsageError>("incomplete"));
    engine.discard_gradients();
    EXPECT_TRUE(trainer.run() == expected);
  });
}

SHARDLINE_INSTANTIATE_DEVICE_TESTS(EngineBehaviour);

TEST(LrMultiplier, WarmsUpThenDecaysToMinimum) {
  using enum config::ScheduleType;
  const auto compute_multipliers = [](const config::Schedule& schedule) {
    std::vector<double> values(8);
    for (int update_count = 0; update_count < 8; ++update_count) {
      values[update_count] = optim::compute_lr_multiplier(schedule, update_count);
    }
    return values;
  };
  const auto equals_approximately = [](const std::vector<double>& values) {
    return testing::Pointwise(testing::DoubleNear(1e-12), values);
  };
  EXPECT_THAT(compute_multipliers({kConstant, 4}),
              equals_approximately({0, 0.25, 0.5, 0.75, 1, 1, 1, 1}));
  EXPECT_THAT(compute_multipliers({kLinear, 2, 6, 0.2}),
              equals_approximately({0, 0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2}));
  EXPECT_THAT(compute_multipliers({kCosine, 0, 3}),
              equals_approximately({1, 0.75, 0.25, 0, 0, 0, 0, 0}));
}

}  // namespace
}  // namespace shardline::tests
