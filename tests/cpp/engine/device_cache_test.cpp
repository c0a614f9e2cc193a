#include "engine/optim/update_balancer.h"
#include "engine/runtime/planner.h"
#include "tests/cpp/engine/fixture.h"

namespace shardline::tests {
namespace {

using DeviceCache = EngineTest;

// 8 units of 4,096 bf16 elements. A unit has 40 KiB of optimizer state and 8 KiB of gradients.
Workload make_uniform_workload() {
  Workload workload = {.model = {.units = {}}};
  for (int unit = 0; unit < 8; ++unit) {
    workload.model.units.push_back(fmt::format("block.{}", unit));
    workload.model.parameters.push_back(
        {workload.model.units.back(), {4096}, DType::kBFloat16, unit});
  }
  return workload;
}

void run_accumulation_step(Trainer& trainer, int step, int backward_count) {
  for (int micro_batch = 0; micro_batch < backward_count; ++micro_batch) {
    trainer.backward(step, micro_batch);
  }
  trainer.get_engine().step();
}

TEST_P(DeviceCache, EveryBudgetAndSplitGivesTheSameBitsInEveryDtype) {
  int case_index = 0;
  for (const DType dtype : kDTypes) {
    for (const int world_size : {1, 2}) {
      const Workload workload = make_workload(dtype);
      const int stage = dtype == DType::kFloat16 ? 1 : 3;
      const auto moments = world_size == 1 ? config::Moments::kFloat32 : config::Moments::kInt8;
      Config config = make_config(stage, Tier::kDevice);
      config.optimizer.moments = moments;
      const TrainingResult expected = run_training(workload, config, world_size);
      for (const Tier tier : {Tier::kRam, Tier::kNvme}) {
        SCOPED_TRACE(++case_index);
        config.offload.optimizer = tier;
        config.offload.parameters = stage == 3 && case_index % 3 > 0 ? tier : Tier::kDevice;
        config.offload.device_memory = kKiB * (case_index * 23);
        config.offload.device_update_fraction = case_index % 5 / 4.0;
        EXPECT_TRUE(run_training(workload, config, world_size) == expected);
      }
    }
  }
}

// The CPU update downloads weights only after a write, so each kind of write must be detected.
TEST_P(DeviceCache, CpuUpdateSeesEveryWriteToWeightsOnTheDevice) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    for (const int stage : {2, 3}) {
      const auto train_with_writes = [&](Tier tier) {
        Config config = make_config(stage, tier);
        config.offload.device_update_fraction = 0;
        TrainingResult result;
        run_on_ranks(1, [&](Resources resources) {
          Trainer trainer(make_workload(dtype), config, std::move(resources));
          Engine& engine = trainer.get_engine();
          const int unit = engine.get_model().parameters[1].unit;
          const auto swap_weight = [&](Values values) {
            engine.acquire(unit, Purpose::kAccess);
            Values previous_values = trainer.read_weight(1);
            values.resize(previous_values.size(), 0.5);
            trainer.write_weight(engine.weight(1), values);
            engine.release(unit);
            return previous_values;
          };
          run_accumulation_step(trainer, 0, 1);
          swap_weight({1});
          run_accumulation_step(trainer, 0, 1);

          // Parameter 1 is unused in step 1, and is restored before its next update.
          Values original_values = swap_weight({2});
          run_accumulation_step(trainer, 1, 1);
          swap_weight(original_values);
          run_accumulation_step(trainer, 0, 1);

          original_values = swap_weight({3});
          engine.save(get_directory() / "checkpoint");
          swap_weight(original_values);
          result = trainer.run();
        });
        return result;
      };
      EXPECT_TRUE(train_with_writes(Tier::kRam) == train_with_writes(Tier::kDevice))
          << to_string(dtype) << ", stage " << stage;
    }
  }
}

TEST_P(DeviceCache, HoldsStateUntilAStepAccumulatesAndStaysWithinTheBudget) {
  run_on_ranks(1, [&](Resources resources) {
    Config config = make_config(2, Tier::kNvme);
    config.offload.device_memory = kKiB * 200;
    config.offload.gradient_log = false;
    config.loss_scale = {};
    const bool caches_gradients = !resources.accelerator->shares_host_memory();
    Trainer trainer(make_uniform_workload(), config, std::move(resources));
    Engine& engine = trainer.get_engine();
    const auto measure_written_size = [&](int backward_count) {
      engine.synchronize();
      const Bytes previous_size = engine.stats().disk_written;
      run_accumulation_step(trainer, 2, backward_count);
      engine.synchronize();
      return engine.stats().disk_written - previous_size;
    };
    // Parameter 2 has no gradient. On the CPU, gradients in RAM need no cache.
    EXPECT_EQ(engine.stats().device_cache, kKiB * (caches_gradients ? 4 * 48 : 5 * 40));
    EXPECT_EQ(measure_written_size(1), kKiB * 40 * (caches_gradients ? 4 : 3));
    run_accumulation_step(trainer, 2, 2);
    EXPECT_EQ(engine.stats().device_cache, kKiB * (caches_gradients ? 8 * 24 : 5 * 40));

    engine.set_device_memory(kMiB);
    EXPECT_EQ(measure_written_size(2), Bytes());
    engine.set_device_memory(Bytes());
    EXPECT_EQ(engine.stats().device_cache, Bytes());
    EXPECT_EQ(measure_written_size(2), kKiB * 40 * 7);
  });
}

TEST_P(DeviceCache, FootprintCoversThePeakOfARunThatAccumulates) {
  for (const Bytes budget : {kKiB * 384, kMiB}) {
    run_on_ranks(1, [&](Resources resources) {
      Config config = make_config(2, Tier::kRam);
      config.offload.device_memory = budget;
      const Workload workload = make_uniform_workload();
      const plan::Footprint footprint = runtime::compute_footprint(runtime::create_plan(
          workload.model, config,
          {.shares_host_memory = resources.accelerator->shares_host_memory()}));
      Trainer trainer(workload, config, std::move(resources));
      for (int step = 0; step < 3; ++step) run_accumulation_step(trainer, 0, 2);
      // The footprint omits the tables of a few bytes for each parameter.
      EXPECT_LE(trainer.get_engine().stats().device_memory,
                footprint.device + footprint.device_to_accumulate + kKiB * 4);
    });
  }
}

TEST_P(DeviceCache, CheckpointsLoadWithAnyOtherBudget) {
  const Workload workload = make_workload(DType::kBFloat16);
  const auto train_with_budgets = [&](Bytes saved_budget, Bytes loaded_budget) {
    TrainingResult result;
    Config config = make_config(3, Tier::kNvme, Tier::kRam);
    config.offload.device_memory = saved_budget;
    run_on_ranks(1, [&](Resources resources) {
      Trainer trainer(workload, config, std::move(resources));
      trainer.run();
      trainer.backward(0, 0);
      trainer.backward(0, 1);
      trainer.get_engine().save(get_directory() / "checkpoint");
    });
    config.offload.device_memory = loaded_budget;
    run_on_ranks(1, [&](Resources resources) {
      Trainer trainer(workload, config, std::move(resources));
      trainer.get_engine().load(get_directory() / "checkpoint");
      result = trainer.run();
    });
    return result;
  };
  const TrainingResult expected = train_with_budgets(Bytes(), Bytes());
  EXPECT_TRUE(train_with_budgets(kMiB, kKiB * 100) == expected);
  EXPECT_TRUE(train_with_budgets(kKiB * 150, kMiB) == expected);
}

TEST_P(DeviceCache, RejectsInvalidResizesAndRemainsUsable) {
  Config config = make_config(2, Tier::kNvme);
  run_on_ranks(1, [&](Resources resources) {
    Trainer trainer(make_uniform_workload(), config, std::move(resources));
    EXPECT_THAT([&] { trainer.get_engine().set_device_memory(kMiB); },
                throws_with_message<UsageError>("offload.device_memory", "Set it to 0"));
  });
  config.offload.device_memory = Bytes();
  run_on_ranks(1, [&](Resources resources) {
    Trainer trainer(make_uniform_workload(), config, std::move(resources));
    Engine& engine = trainer.get_engine();
    EXPECT_THAT([&] { engine.set_device_memory(Bytes(-1)); },
                throws_with_message<ConfigError>("offload.device_memory", "negative"));
    trainer.backward(0, 0);
    EXPECT_THAT([&] { engine.set_device_memory(kMiB); },
                throws_with_message<UsageError>("has gradients", "after step()"));
    EXPECT_FALSE(engine.step().skipped());
  });
}

SHARDLINE_INSTANTIATE_DEVICE_TESTS(DeviceCache);

TEST(UpdateBalancer, EqualizesTheTimesOfBothSidesAndIgnoresNoise) {
  EXPECT_DOUBLE_EQ(optim::compute_balanced_fraction(0.5, 1e9, 3e9), 0.75);
  EXPECT_DOUBLE_EQ(optim::compute_balanced_fraction(0.5, 1e9, 1.1e9), 0.5);
  EXPECT_DOUBLE_EQ(optim::compute_balanced_fraction(0.5, 1e9, 1), 0.1);
  EXPECT_DOUBLE_EQ(optim::compute_balanced_fraction(0.5, 1, 1e9), 0.9);
}

}  // namespace
}  // namespace shardline::tests
