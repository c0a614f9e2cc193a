#include "tests/cpp/checkpoint/fixture.h"

namespace shardline::tests {
namespace {

using config::Moments;

class Resume : public CheckpointTest {
 protected:
  // Runs six steps on two ranks and saves after the third. Returns the states after steps 3 and 6.
  std::array<TrainingResult, 2> run_and_save(const Workload& workload, const Config& config) const {
    std::array<TrainingResult, 2> results;
    run_with_trainers(2, workload, config, [&](Trainer& trainer) {
      for (const int half : {0, 1}) {
        run_steps(trainer, 3 * half, 3 * half + 3);
        // The step's update may still be running during the save.
        if (half == 0) trainer.get_engine().save(get_checkpoint_path());
        TrainingResult result = trainer.run();
        if (trainer.get_engine().rank() == 0) results[half] = std::move(result);
      }
    });
    return results;
  }
};

SHARDLINE_INSTANTIATE_DEVICE_TESTS(Resume);

TEST_P(Resume, ResumedTrainingIsBitwiseIdentical) {
  for (const int stage : {0, 1, 2, 3}) {
    for (int tier = 0; tier < 3; ++tier) {
      SCOPED_TRACE(fmt::format("stage {}, tier {}", stage, tier));
      const Workload workload = make_stepless_workload(kDTypes[(stage + tier) % 3]);
      const Config config =
          make_config(stage, kTiers[tier], stage == 3 ? kTiers[tier] : Tier::kDevice);
      const std::array expected = run_and_save(workload, config);
      run_with_trainers(2, workload, config, [&](Trainer& trainer) {
        EXPECT_TRUE(trainer.get_engine().load(get_checkpoint_path()).has_same_world_size);
        run_steps(trainer, 3, 6);
        EXPECT_TRUE(trainer.run() == expected[1]);
        EXPECT_EQ(trainer.get_engine().loss_scale(), 4 << 6);
      });
    }
  }
}

TEST_P(Resume, RestoresIdenticalStateAcrossWorldSizesStagesAndTiers) {
  const Workload workload = make_stepless_workload(DType::kBFloat16);
  for (const Moments moments : {Moments::kFloat32, Moments::kInt8}) {
    Config config = make_config(2, Tier::kNvme);
    config.optimizer.moments = moments;
    const TrainingResult expected = run_and_save(workload, config)[0];
    for (const int world_size : {1, 3, 4}) {
      SCOPED_TRACE(fmt::format("{} ranks", world_size));
      config = make_config(world_size - 1, kTiers[(world_size + 2) / 2 - 1]);
      config.optimizer.moments = moments;
      config.reducer.bucket_size = kKiB * 5;
      run_with_trainers(world_size, workload, config, [&](Trainer& trainer) {
        EXPECT_FALSE(trainer.get_engine().load(get_checkpoint_path()).has_same_world_size);
        EXPECT_TRUE(trainer.run() == expected);
      });
    }
  }
}

TEST_P(Resume, LoadReplacesInitializeAndRestoresAttachments) {
  const Workload workload = make_stepless_workload(DType::kFloat16);
  run_with_trainers(2, workload, make_config(1, Tier::kRam), [&](Trainer& trainer) {
    const std::array<std::int64_t, 1> position = {70 + trainer.get_engine().rank()};
    run_steps(trainer, 0, 1);
    trainer.get_engine().save(get_checkpoint_path(),
                              {{{"position", "I64", {1}, std::as_bytes(std::span(position))}}});
  });
  for (const int world_size : {2, 3}) {
    run_on_ranks(world_size, [&](Resources resources) {
      Engine engine(workload.model, make_config(world_size, Tier::kNvme), std::move(resources));
      const checkpoint::LoadReport report = engine.load(get_checkpoint_path());
      ASSERT_EQ(report.attachments.size(), 1);
      EXPECT_EQ(report.attachments[0].name, "position");
      EXPECT_EQ(static_cast<int>(report.attachments[0].bytes[0]),
                world_size == 2 ? 70 + engine.rank() : 70);
      EXPECT_EQ(engine.step().grad_norm(), 0);
      EXPECT_EQ(engine.stats().steps, 2);
    });
  }
}

TEST_P(Resume, CallbackExceptionOnOneRankFailsAllRanksWithoutChangingState) {
  run_with_trainers(
      2, make_stepless_workload(DType::kBFloat16), make_config(3, Tier::kNvme),
      [&](Trainer& trainer) {
        const auto throw_on_rank_one = [&](const auto&...) {
          if (trainer.get_engine().rank() == 1) throw std::runtime_error("callback failed");
        };
        trainer.get_engine().save(get_checkpoint_path());
        const std::vector initial_files = list_directory(get_checkpoint_path());
        run_steps(trainer, 0, 1);
        const TrainingResult expected = trainer.run();
        EXPECT_THAT(
            [&] {
              trainer.get_engine().save(get_checkpoint_path(), {.progress = throw_on_rank_one});
            },
            throws_with_message<CheckpointError>("callback failed"));
        EXPECT_THAT(
            [&] {
              trainer.get_engine().load(get_checkpoint_path(), {.validate = throw_on_rank_one});
            },
            throws_with_message<CheckpointError>("callback failed"));
        EXPECT_EQ(list_directory(get_checkpoint_path()), initial_files);
        EXPECT_TRUE(trainer.run() == expected);
      });
}

TEST_P(Resume, EngineAndCheckpointExportIdenticalMasters) {
  const Path engine_export = get_directory() / "live",
             checkpoint_export = get_directory() / "later";
  Values master;
  run_with_trainers(2, make_stepless_workload(DType::kBFloat16), make_config(3, Tier::kRam),
                    [&](Trainer& trainer) {
                      run_steps(trainer, 0, 2);
                      trainer.get_engine().export_model(engine_export, DType::kFloat32);
                      trainer.get_engine().save(get_checkpoint_path());
                      const TrainingResult result = trainer.run();
                      if (trainer.get_engine().rank() == 0) master = result.masters[0];
                    });
  checkpoint::export_model(get_checkpoint_path(), checkpoint_export, DType::kFloat32);
  const std::string file = read_file_contents(engine_export / "model.safetensors");
  EXPECT_TRUE(file == read_file_contents(checkpoint_export / "model.safetensors"));
  EXPECT_EQ(list_directory(engine_export), list_directory(checkpoint_export));
  const std::string_view bytes(reinterpret_cast<const char*>(master.data()), master.size() * 4);
  EXPECT_EQ(file.find(bytes), kDiskAlignment.value());
}

// Uses the engine's default reduction, and holds two states of the embedding in device memory.
class StatefulHook final : public CommHook {
 public:
  static constexpr Elements kResidualNumel = 70 * 129;
  static constexpr Elements kFactorNumel = 6;

  StatefulHook(accelerator::Accelerator& accelerator, const Values& values)
      : stream_(accelerator.get_current_stream()),
        device_(accelerator.allocate(size_of<float>(kResidualNumel + kFactorNumel))),
        pinned_(accelerator.allocate_pinned(device_.size(), kDiskAlignment)) {
    std::ranges::copy(values, pinned_.as<float>().begin());
    stream_.copy(pinned_.get_bytes(), device_.get_bytes());
    stream_.synchronize();
  }

  void reduce(GradBucket& bucket) override { bucket.use_reduce_scatter(); }
  bool keeps_state() const override { return true; }
  void settle(const Progress& progress) override { update_count = progress.updates; }
  std::vector<State> state() override {
    return {{0, "residual", device_.as<float>().first(kResidualNumel), true},
            {0, "factor", device_.as<float>().last(kFactorNumel), false}};
  }

  Values read_values() {
    stream_.copy(device_.get_bytes(), pinned_.get_bytes());
    stream_.synchronize();
    return {pinned_.as<float>().begin(), pinned_.as<float>().end()};
  }

  static Values create_values(float residual, float factor) {
    Values values(kResidualNumel + kFactorNumel);
    for (Elements i = 0; i < std::ssize(values); ++i) {
      values[i] = static_cast<float>(i) + (i < kResidualNumel ? residual : factor);
    }
    return values;
  }

  std::int64_t update_count = -1;

 private:
  accelerator::Stream& stream_;
  accelerator::Buffer device_;
  accelerator::Buffer pinned_;
};

TEST_P(Resume, RestoresHookStatePerRankOrAveragesItAcrossWorldSizes) {
  const Workload workload = make_stepless_workload(DType::kFloat32);
  const auto register_hook = [](Trainer& trainer, const Values& values) {
    auto hook = std::make_shared<StatefulHook>(trainer.get_engine().get_accelerator(), values);
    trainer.get_engine().register_comm_hook(hook);
    return hook;
  };
  const auto create_rank_values = [](Trainer& trainer) {
    const auto rank = static_cast<float>(trainer.get_engine().rank());
    return StatefulHook::create_values(1 + rank, 5 + rank);
  };
  Config config = make_config(2, Tier::kDevice);
  run_with_trainers(2, workload, config, [&](Trainer& trainer) {
    register_hook(trainer, create_rank_values(trainer));
    run_steps(trainer, 0, 2);
    trainer.get_engine().save(get_checkpoint_path());
  });
  config.reducer.bucket_size = kKiB * 3;
  config.offload.host_memory = kMiB;  // Small tiles, so that a state spans several.
  config.offload.optimizer = Tier::kNvme;
  for (const int world_size : {2, 1, 3}) {
    run_with_trainers(world_size, workload, config, [&](Trainer& trainer) {
      const auto hook = register_hook(trainer, StatefulHook::create_values(0, 0));
      trainer.get_engine().load(get_checkpoint_path());
      EXPECT_EQ(hook->read_values(), world_size == 2 ? create_rank_values(trainer)
                                                     : StatefulHook::create_values(1.5, 5));
      EXPECT_EQ(hook->update_count, 2);
    });
  }
}

}  // namespace
}  // namespace shardline::tests
