// Injects a fault into each file system call of an operation, one call at a time.
#include "tests/cpp/checkpoint/faults.h"

#include <barrier>
#include <set>

#include "tests/cpp/checkpoint/fixture.h"
#include "tests/cpp/support/child_process.h"

namespace shardline::tests {
namespace {

using testing::HasSubstr;
using testing::IsSupersetOf;

class FaultInjection : public CheckpointTest {
 protected:
  struct FaultResult {
    std::string function_name;  // Empty if the operation made too few calls.
    std::string error;          // Empty if the operation completed.
  };

  Config make_fault_config(Tier tier) const {
    Config config = make_config(3, tier, tier);
    config.offload.io = IoBackendKind::kThreads;
    return config;
  }

  // Expects that any error is an IoError with the path and errno, and that a short transfer causes
  // none.
  FaultResult run_with_fault(int call_index, Fault fault, const std::function<void()>& operation) {
    FaultResult result;
    ScopedFaultInjector injector(call_index, fault);
    try {
      operation();
    } catch (const IoError& error) {
      result.error = error.what();
      EXPECT_THAT(result.error, HasSubstr(get_directory().native()));
      EXPECT_THAT(result.error, HasSubstr(fault == Fault::kIoError ? "(errno 5)" : "(errno 28)"));
    }
    result.function_name = injector.disable();
    if (!result.error.empty()) reported_functions_.insert(result.function_name);
    return result;
  }

  // For each fault, increments `call_index` until `body` returns false: no fault was injected.
  static void for_each_fault(const std::function<bool(int call_index, Fault fault)>& body) {
    for (const Fault fault : {Fault::kIoError, Fault::kNoSpace, Fault::kShortTransfer}) {
      int call_index = 0;
      for (bool was_injected = true; was_injected && !HasFailure(); ++call_index) {
        SCOPED_TRACE(fmt::format("fault {} at call {}", static_cast<int>(fault), call_index));
        was_injected = body(call_index, fault);
      }
      EXPECT_GT(call_index, 4);
    }
  }

  // Returns the functions whose injected failure was reported as an error.
  const std::set<std::string>& get_reported_functions() const { return reported_functions_; }

  const Workload workload = make_stepless_workload(DType::kBFloat16);

 private:
  std::set<std::string> reported_functions_;
};

INSTANTIATE_TEST_SUITE_P(On, FaultInjection, testing::Values("cpu"));

TEST_P(FaultInjection, StepCompletesOrStopsEngineAndPreventsSave) {
  const auto run_step = [](Trainer& trainer) {
    run_steps(trainer, 1, 2);
    trainer.get_engine().synchronize();
  };
  std::optional<TrainingResult> expected;
  run_with_trainers(1, workload, make_fault_config(Tier::kDevice), [&](Trainer& trainer) {
    run_steps(trainer, 0, 2);
    expected = trainer.run();
  });
  for_each_fault([&](int call_index, Fault fault) {
    FaultResult result;
    run_with_trainers(1, workload, make_fault_config(Tier::kNvme), [&](Trainer& trainer) {
      run_steps(trainer, 0, 1);
      trainer.get_engine().synchronize();
      result = run_with_fault(call_index, fault, [&] { run_step(trainer); });
      if (result.error.empty()) {
        EXPECT_TRUE(trainer.run() == expected);
      } else {
        EXPECT_THAT([&] { trainer.get_engine().save(get_checkpoint_path()); },
                    throws_with_message<Error>(result.error));
      }
    });
    return !result.function_name.empty();
  });
  EXPECT_THAT(get_reported_functions(), IsSupersetOf({"pread", "pwrite"}));
}

TEST_P(FaultInjection, SaveIsAtomicAndTrainingContinuesAfterFailure) {
  run_with_trainers(1, workload, make_fault_config(Tier::kRam), [&](Trainer& trainer) {
    Trainer reader(workload, make_fault_config(Tier::kDevice),
                   {.accelerator = make_device("cpu").accelerator});
    int step_count = 0;
    for_each_fault([&](int call_index, Fault fault) {
      trainer.get_engine().save(get_checkpoint_path());
      EXPECT_EQ(list_directory(get_checkpoint_path()).size(), 2);
      const TrainingResult previous = trainer.run();
      run_steps(trainer, step_count % 8, step_count % 8 + 1);
      ++step_count;
      const FaultResult result = run_with_fault(
          call_index, fault, [&] { trainer.get_engine().save(get_checkpoint_path()); });
      reader.get_engine().load(get_checkpoint_path());
      const TrainingResult actual = reader.run();
      EXPECT_TRUE(actual == trainer.run() || (actual == previous && !result.error.empty()));
      return !result.function_name.empty();
    });
  });
  EXPECT_THAT(get_reported_functions(),
              IsSupersetOf({"open", "close", "pread", "pwrite", "fallocate", "ftruncate", "fsync",
                            "rename", "unlink"}));
}

TEST_P(FaultInjection, FirstSaveFailsOnAllRanksOrNone) {
  std::barrier barrier(2);
  std::array<std::string, 2> errors;
  std::optional<ScopedFaultInjector> injector;
  bool was_injected = true;
  run_with_trainers(2, workload, make_fault_config(Tier::kRam), [&](Trainer& trainer) {
    const int rank = trainer.get_engine().rank();
    run_steps(trainer, 0, 1);
    for (int call_index = 0; was_injected; ++call_index) {
      const Path path = get_checkpoint_path() / std::to_string(call_index);
      if (rank == 0) injector.emplace(call_index, Fault::kNoSpace);
      barrier.arrive_and_wait();
      errors[rank].clear();
      try {
        trainer.get_engine().save(path);
      } catch (const CheckpointError& error) {
        errors[rank] = error.what();
        EXPECT_THAT(errors[rank], HasSubstr("(errno 28)"));
      }
      barrier.arrive_and_wait();
      if (rank == 0) {
        was_injected = !injector->disable().empty();
        EXPECT_EQ(errors[0].empty(), errors[1].empty()) << call_index;
        if (errors[0].empty() || exists(path / "manifest.json")) {
          checkpoint::inspect_checkpoint(path);
        }
      }
      barrier.arrive_and_wait();
    }
    run_steps(trainer, 1, 2);
  });
  EXPECT_GT(list_directory(get_checkpoint_path()).size(), 30);
}

TEST_P(FaultInjection, SwapFileReadErrorDuringSavePreservesPreviousCheckpoint) {
  int stop_count = 0;
  for (int call_index = 0, was_injected = 1; was_injected != 0; ++call_index) {
    run_with_trainers(1, workload, make_fault_config(Tier::kNvme), [&](Trainer& trainer) {
      if (call_index == 0) trainer.get_engine().save(get_checkpoint_path());
      run_steps(trainer, 0, 1);
      trainer.get_engine().synchronize();
      const FaultResult result = run_with_fault(
          call_index, Fault::kIoError, [&] { trainer.get_engine().save(get_checkpoint_path()); });
      was_injected = result.function_name.empty() ? 0 : 1;
      EXPECT_NO_THROW(checkpoint::inspect_checkpoint(get_checkpoint_path()));
      if (result.error.find("swap file") == std::string::npos) return;
      ++stop_count;
      EXPECT_THAT([&] { trainer.get_engine().step(); }, throws_with_message<Error>("stopped"));
    });
  }
  EXPECT_GT(stop_count, 0);
}

TEST_P(FaultInjection, LoadCompletesOrLeavesStateUnchangedOrStopsEngine) {
  TrainingResult expected, initial;
  run_with_trainers(2, workload, make_fault_config(Tier::kRam), [&](Trainer& trainer) {
    std::array results = {trainer.run(), TrainingResult()};
    run_steps(trainer, 0, 2);
    trainer.get_engine().save(get_checkpoint_path());
    results[1] = trainer.run();
    if (trainer.get_engine().rank() == 0) std::tie(initial, expected) = std::tuple_cat(results);
  });
  for_each_fault([&](int call_index, Fault fault) {
    FaultResult result;
    run_with_trainers(1, workload, make_fault_config(Tier::kNvme), [&](Trainer& trainer) {
      trainer.get_engine().synchronize();
      result = run_with_fault(call_index, fault,
                              [&] { trainer.get_engine().load(get_checkpoint_path()); });
      std::optional<TrainingResult> actual;
      try {
        actual = trainer.run();
      } catch (const Error& error) {
        EXPECT_NE(result.error, "");
        EXPECT_THAT(error.what(), testing::ContainsRegex(
                                      "failed after it had overwritten|stopped after an error"));
      }
      EXPECT_TRUE(!actual || *actual == (result.error.empty() ? expected : initial));
    });
    return !result.function_name.empty();
  });
  EXPECT_THAT(get_reported_functions(), IsSupersetOf({"open", "pread", "pwrite"}));
}

TEST_P(FaultInjection, ExportCompletesOrLeavesNoTemporaryFiles) {
  const Path reference_directory = get_directory() / "reference";
  const Path output_directory = get_directory() / "output";
  run_with_trainers(1, workload, make_fault_config(Tier::kRam),
                    [&](Trainer& trainer) { trainer.get_engine().save(get_checkpoint_path()); });
  checkpoint::export_model(get_checkpoint_path(), reference_directory);
  checkpoint::export_model(get_checkpoint_path(), output_directory);
  for_each_fault([&](int call_index, Fault fault) {
    const FaultResult result = run_with_fault(call_index, fault, [&] {
      checkpoint::export_model(get_checkpoint_path(), output_directory);
    });
    EXPECT_THAT(list_directory(reference_directory),
                IsSupersetOf(list_directory(output_directory)));
    EXPECT_TRUE(read_file_contents(output_directory / "model.safetensors") ==
                read_file_contents(reference_directory / "model.safetensors"));
    return !result.function_name.empty();
  });
  EXPECT_EQ(list_directory(output_directory), list_directory(reference_directory));
}

// Each run starts from the files that the previous one left, so this also kills the removal of
// stale files.
TEST_P(FaultInjection, KillAtAnySyscallLeavesValidCheckpointAndBoundedStaleFiles) {
  const auto run_save_in_child = [&](int call_index) {
    return run_in_child([&] {
      run_with_trainers(1, workload, make_fault_config(Tier::kRam), [&](Trainer& trainer) {
        if (exists(get_checkpoint_path())) trainer.get_engine().load(get_checkpoint_path());
        run_steps(trainer, 0, 1);
        const ScopedFaultInjector injector(call_index, Fault::kKill);
        trainer.get_engine().save(get_checkpoint_path());
      });
    });
  };
  ASSERT_EQ(run_save_in_child(-1), 0);
  std::ofstream(get_checkpoint_path() / "notes.txt") << "mine";
  int call_index = 0;
  for (int status = 0; (status = run_save_in_child(call_index)) != 0; ++call_index) {
    ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    ASSERT_NO_THROW(checkpoint::inspect_checkpoint(get_checkpoint_path())) << call_index;
    // Each of two saves has at most a marker, a manifest and a shard file.
    EXPECT_LE(list_directory(get_checkpoint_path()).size(), 7) << call_index;
  }
  EXPECT_GT(call_index, 30);
  EXPECT_EQ(list_directory(get_checkpoint_path()).size(), 3);
  EXPECT_EQ(read_file_contents(get_checkpoint_path() / "notes.txt"), "mine");
}

}  // namespace
}  // namespace shardline::tests
