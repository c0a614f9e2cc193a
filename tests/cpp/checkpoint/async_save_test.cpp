#include <atomic>

#include "engine/swap/io_backend.h"
#include "tests/cpp/checkpoint/fixture.h"

namespace shardline::tests {
namespace {

using checkpoint::SaveHandle;

// Starts no transfer of the swap files while `is_paused` is set.
class PausableBackend final : public swap::IoBackend {
 public:
  explicit PausableBackend(const std::atomic<bool>& is_paused) : is_paused_(is_paused) {}

  IoBackendKind get_kind() const override { return backend_->get_kind(); }
  std::vector<swap::IoOperation*> submit_and_wait(
      std::span<swap::IoOperation* const> operations) override {
    is_paused_.wait(true);
    return backend_->submit_and_wait(operations);
  }

 private:
  const std::atomic<bool>& is_paused_;
  std::unique_ptr<swap::IoBackend> backend_ = swap::create_thread_backend();
};

class AsyncSave : public CheckpointTest {
 protected:
  // Calls `body` on two ranks while an asynchronous save after step 1 is blocked on its first tile.
  // Then resumes the save and calls `check`, where `expected` is the state after step 1. The
  // directory already has a checkpoint of the initial state.
  void run_during_paused_save(
      int stage, const std::function<void(Trainer&)>& body,
      const std::function<void(Trainer&, const SaveHandle&, const TrainingResult& expected)>& check)
      const {
    run_on_ranks(2, [&](Resources resources) {
      std::atomic<bool> is_paused = false;
      resources.io = std::make_unique<PausableBackend>(is_paused);
      Trainer trainer(make_stepless_workload(DType::kBFloat16), make_config(stage, Tier::kNvme),
                      std::move(resources));
      trainer.get_engine().save(get_checkpoint_path());
      run_steps(trainer, 0, 1);
      const TrainingResult expected = trainer.run();
      trainer.get_engine().synchronize();
      is_paused = true;
      const SaveHandle handle =
          trainer.get_engine().save(get_checkpoint_path(), {.blocking = false});
      body(trainer);
      EXPECT_FALSE(handle.is_done());
      is_paused = false;
      is_paused.notify_all();
      check(trainer, handle, expected);
    });
  }
};

SHARDLINE_INSTANTIATE_DEVICE_TESTS(AsyncSave);

TEST_P(AsyncSave, SnapshotsStateAtCallAndLeavesTrainingBitwiseIdentical) {
  for (const int stage : {0, 1, 2, 3}) {
    for (int tier = 0; tier < 3; ++tier) {
      SCOPED_TRACE(fmt::format("stage {}, tier {}", stage, tier));
      const Workload workload = make_stepless_workload(kDTypes[(stage + tier) % 3]);
      const Config config =
          make_config(stage, kTiers[tier], stage == 3 ? kTiers[tier] : Tier::kDevice);
      run_with_trainers(2, workload, config, [&](Trainer& trainer) {
        run_steps(trainer, 0, 2);
        const SaveHandle handle =
            trainer.get_engine().save(get_checkpoint_path(), {.blocking = false});
        run_steps(trainer, 2, 4);
        const TrainingResult expected = trainer.run();
        handle.wait();
        trainer.get_engine().load(get_checkpoint_path());
        run_steps(trainer, 2, 4);
        EXPECT_TRUE(trainer.run() == expected);
      });
    }
  }
}

TEST_P(AsyncSave, ResumesDuringGradientAccumulation) {
  for (const int stage : {0, 1, 2, 3}) {
    SCOPED_TRACE(fmt::format("stage {}", stage));
    const Config config = make_config(stage, kTiers[stage % 3]);
    run_with_trainers(2, make_stepless_workload(DType::kBFloat16), config, [&](Trainer& trainer) {
      Engine& engine = trainer.get_engine();
      const auto run_backward = [&](int call) {
        engine.set_sync(call != 1);
        trainer.forward();
        trainer.backward(1, call);
      };
      const auto finish_step = [&] {
        run_backward(2);
        const double norm = engine.step().grad_norm();
        return std::pair(norm, trainer.run());
      };
      run_steps(trainer, 0, 1);
      run_backward(0);
      run_backward(1);
      engine.save(get_checkpoint_path(), {.blocking = false, .exclude_frozen_parameters = true});
      const auto expected = finish_step();
      EXPECT_EQ(engine.load(get_checkpoint_path()).backward_count, 2);
      EXPECT_TRUE(finish_step() == expected);
    });
  }
}

TEST_P(AsyncSave, DoesNotBlockForwardPasses) {
  for (const int stage : {1, 3}) {
    const auto run_forwards = [](Trainer& trainer) {
      for (int pass = 0; pass < 3; ++pass) trainer.forward();
      trainer.get_engine().get_accelerator().get_current_stream().synchronize();
    };
    run_during_paused_save(
        stage, run_forwards,
        [&](Trainer& trainer, const SaveHandle& /*handle*/, const TrainingResult& expected) {
          run_steps(trainer, 1, 2);
          trainer.get_engine().load(get_checkpoint_path());
          EXPECT_TRUE(trainer.run() == expected);
        });
  }
}

TEST_P(AsyncSave, UnsynchronizedWeightWriteFailsSaveAndPreservesPreviousCheckpoint) {
  const auto write_weight = [](Trainer& trainer) {
    Engine& engine = trainer.get_engine();
    const int parameter = static_cast<int>(engine.get_model().parameters.size()) - 1;
    const int unit = engine.get_model().parameters[parameter].unit;
    engine.acquire(unit, Purpose::kForward);
    const Weight weight = engine.weight(parameter);
    trainer.write_weight(weight, Values(weight.values.numel, 7));
    engine.release(unit);
    engine.get_accelerator().get_current_stream().synchronize();
  };
  run_during_paused_save(
      1, write_weight,
      [&](Trainer& trainer, const SaveHandle& handle, const TrainingResult& expected) {
        try {
          handle.wait();
        } catch (const CheckpointError& error) {
          EXPECT_THAT(error.what(), testing::HasSubstr("was written before an asynchronous save"));
          EXPECT_EQ(trainer.get_engine().load(get_checkpoint_path()).step_count, 0);
          return;
        }
        EXPECT_NE(GetParam(), "cpu");  // A GPU's save may read the copy of the weights in RAM.
        trainer.get_engine().load(get_checkpoint_path());
        EXPECT_TRUE(trainer.run() == expected);
      });
}

TEST_P(AsyncSave, EngineDestructorWaitsForSave) {
  SaveHandle handle;
  run_with_trainers(2, make_stepless_workload(DType::kFloat32), make_config(3, Tier::kRam),
                    [&](Trainer& trainer) {
                      run_steps(trainer, 0, 1);
                      const SaveHandle local_handle =
                          trainer.get_engine().save(get_checkpoint_path(), {.blocking = false});
                      if (trainer.get_engine().rank() == 0) handle = local_handle;
                    });
  EXPECT_TRUE(handle.is_done());
  handle.wait();
  EXPECT_THAT(checkpoint::inspect_checkpoint(get_checkpoint_path()),
              testing::HasSubstr("\"steps\": 1"));
}

}  // namespace
}  // namespace shardline::tests
