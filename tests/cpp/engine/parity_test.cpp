#include <cmath>

#include "tests/cpp/engine/fixture.h"

namespace shardline::tests {
namespace {

using EngineParity = EngineTest;

// Expects all errors to be at most `max_error`, and 99% at most `tolerance`: a 16-bit value near a
// rounding boundary may round in the other direction.
void expect_close(const std::vector<Values>& actual, const std::vector<Values>& expected,
                  double tolerance, double max_error) {
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t parameter = 0; parameter < actual.size(); ++parameter) {
    ASSERT_EQ(actual[parameter].size(), expected[parameter].size());
    std::size_t outlier_count = 0;
    for (std::size_t i = 0; i < actual[parameter].size(); ++i) {
      const double error = std::abs(actual[parameter][i] - expected[parameter][i]);
      ASSERT_LE(error, max_error) << "tensor " << parameter << ", element " << i;
      outlier_count += error > tolerance ? 1 : 0;
    }
    EXPECT_LE(outlier_count, actual[parameter].size() / 100) << "tensor " << parameter;
  }
}

void expect_matches(const TrainingResult& actual, const TrainingResult& expected, DType dtype) {
  const double ulp = dtype == DType::kFloat32 ? 1e-6 : 0x1p-6;
  EXPECT_EQ(actual.step_counts, expected.step_counts);
  ASSERT_EQ(actual.grad_norms.size(), expected.grad_norms.size());
  for (std::size_t step = 0; step < actual.grad_norms.size(); ++step) {
    EXPECT_NEAR(actual.grad_norms[step] / expected.grad_norms[step], 1, 1e-5);
  }
  expect_close(actual.gradients, expected.gradients, 1e-6, ulp * 2);
  expect_close(actual.exp_avgs, expected.exp_avgs, 1e-6, ulp);
  expect_close(actual.exp_avg_sqs, expected.exp_avg_sqs, 1e-8, ulp / 100);
  expect_close(actual.masters, expected.masters, 1e-6, std::max(1e-6, ulp / 100));
  expect_close(actual.weights, expected.weights, 1e-6, ulp);
}

TEST_P(EngineParity, EveryStageMatchesReferenceAndTiersAreBitwiseIdentical) {
  for (const DType dtype : kDTypes) {
    const Workload workload = make_workload(dtype);
    for (const int world_size : {1, 2, 3}) {
      const TrainingResult expected =
          compute_reference_result(workload, make_config(0, Tier::kDevice), world_size);
      for (const int stage : {0, 1, 2, 3}) {
        SCOPED_TRACE(fmt::format("{}, {} ranks, stage {}", to_string(dtype), world_size, stage));
        const TrainingResult result =
            run_training(workload, make_config(stage, Tier::kDevice), world_size);
        expect_matches(result, expected, dtype);
        EXPECT_TRUE(run_training(workload, make_config(stage, Tier::kRam), world_size) == result);
        EXPECT_TRUE(run_training(workload, make_config(stage, Tier::kNvme), world_size) == result);
      }
    }
  }
}

TEST_P(EngineParity, ClipsOnlyAboveMaxGradNorm) {
  const Workload workload = make_workload(DType::kFloat32);
  Config config = make_config(2, Tier::kDevice);
  const TrainingResult unclipped = run_training(workload, config, 2);
  config.max_grad_norm = 1e4;
  EXPECT_TRUE(run_training(workload, config, 2) == unclipped);

  config.max_grad_norm = 150;  // Between the norms of the first step and of the others.
  const TrainingResult clipped = run_training(workload, config, 2);
  ASSERT_LT(clipped.grad_norms[0], 150);
  ASSERT_GT(clipped.grad_norms[1], 150);
  expect_matches(clipped, compute_reference_result(workload, config, 2), DType::kFloat32);
}

TEST_P(EngineParity, ParameterOffloadGraphsAndOverlapAreBitwiseIdentical) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    const Workload workload = make_workload(dtype);
    for (const int world_size : {1, 2}) {
      const TrainingResult expected =
          run_training(workload, make_config(3, Tier::kDevice), world_size);
      for (const Tier optimizer_tier : kTiers) {
        for (const Tier parameter_tier : kTiers) {
          SCOPED_TRACE(fmt::format("{} ranks, tiers {} and {}", world_size, int(optimizer_tier),
                                   int(parameter_tier)));
          Config config = make_config(3, optimizer_tier, parameter_tier);
          EXPECT_TRUE(run_training(workload, config, world_size) == expected);
          config.graphs = dtype == DType::kBFloat16;
          config.offload.overlap = dtype == DType::kBFloat16;
          EXPECT_TRUE(run_training(workload, config, world_size) == expected);
        }
      }
    }
  }
}

Workload make_multi_tile_workload() {
  Workload workload = make_workload(DType::kBFloat16);
  workload.model.parameters[0].shape = {100'003};
  return workload;
}

TEST_P(EngineParity, EveryFeasibleBudgetIsRespectedAndBitwiseIdentical) {
  const Workload workload = make_multi_tile_workload();
  for (const int stage : {1, 3}) {
    Config config = make_config(stage, Tier::kNvme, stage == 3 ? Tier::kNvme : Tier::kDevice);
    config.reducer.bucket_size = kKiB * 48;
    const TrainingResult expected = run_training(workload, config, 2);

    config.offload.host_memory = Bytes(1);
    std::string error_message;
    try {
      run_training(workload, config, 2);
    } catch (const ConfigError& error) {
      error_message = error.what();
    }
    ASSERT_THAT(error_message, testing::ContainsRegex("at least [0-9.]+ KiB"));
    const double minimum_budget =
        std::stod(error_message.substr(error_message.find("at least ") + 9)) * 1024;

    for (double budget = minimum_budget + 1; budget < 2e6; budget *= 1.35) {
      config.offload.host_memory = Bytes(static_cast<std::int64_t>(budget));
      run_on_ranks(2, [&](Resources resources) {
        Trainer trainer(workload, config, std::move(resources));
        EXPECT_TRUE(trainer.run() == expected) << budget;
        // Ranks that share a GPU also stage their collectives in pinned memory.
        if (GetParam() == "cuda") return;
        EXPECT_LE(trainer.get_engine().stats().ram.value(), budget);
      });
    }
  }
}

TEST_P(EngineParity, DriveCountThreadCountAndIoBackendAreBitwiseIdentical) {
  Config config = make_config(3, Tier::kNvme, Tier::kNvme);
  const TrainingResult expected = run_training(make_multi_tile_workload(), config, 2);
  for (const auto io : {IoBackendKind::kLibaio, IoBackendKind::kThreads}) {
    config.offload.io = io;
    config.offload.paths.assign(3, get_directory());
    config.threads = 2;
    EXPECT_TRUE(run_training(make_multi_tile_workload(), config, 2) == expected)
        << config::to_string(io);
  }
}

TEST_P(EngineParity, TinyTensorsMatchReferenceInEveryOrder) {
  std::vector<std::int64_t> numels = {0, 1, 5, 11};
  do {
    Workload workload = {.model = {.units = {"root", "block"}}};
    for (int parameter = 0; parameter < 4; ++parameter) {
      workload.model.parameters.push_back(
          {std::to_string(parameter), {numels[parameter]}, DType::kFloat32, parameter / 2});
    }
    const Config config = make_config(3, Tier::kNvme);
    expect_matches(run_training(workload, config, 3), compute_reference_result(workload, config, 3),
                   DType::kFloat32);
  } while (std::ranges::next_permutation(numels).found);
}

TEST_P(EngineParity, Bf16StepWithoutGradientLogTransfersTwentyDiskBytesPerParameter) {
  constexpr Elements kNumel = 600 * 1024;
  run_on_ranks(1, [&](Resources resources) {
    Config config = make_config(2, Tier::kNvme);
    config.reducer = {};
    config.offload.gradient_log = false;
    Trainer trainer({.model = {{{"weight", {kNumel}, DType::kBFloat16}}}}, config,
                    std::move(resources));
    for (int step = 1; step <= 3; ++step) {
      trainer.backward(step, 0);
      trainer.get_engine().step();
      trainer.get_engine().synchronize();
      // The first step has no state to read.
      EXPECT_EQ(trainer.get_engine().stats().disk_read, Bytes(10 * kNumel * (step - 1)));
      EXPECT_EQ(trainer.get_engine().stats().disk_written, Bytes(10 * kNumel * step));
    }
  });
}

TEST_P(EngineParity, GradientLogIsBitwiseIdenticalInEveryPhase) {
  Workload workload = make_multi_tile_workload();
  workload.backward_counts.clear();
  while (workload.backward_counts.size() < 6) {
    workload.backward_counts.push_back(1);
    EXPECT_TRUE(run_training(workload, make_config(2, Tier::kNvme), 2) ==
                run_training(workload, make_config(2, Tier::kRam), 2))
        << workload.backward_counts.size() << " steps";
  }
}

// Offloaded moments are updated by the CPU kernel, so this also compares it with the GPU kernel.
TEST_P(EngineParity, QuantizedMomentsApproximateReferenceAndTiersAreBitwiseIdentical) {
  for (const DType dtype : kDTypes) {
    const Workload workload = make_workload(dtype);
    const auto train_with_quantized_moments = [&](int stage, Tier tier) {
      Config config = make_config(stage, tier);
      config.optimizer.moments = config::Moments::kInt8;
      return run_training(workload, config, 2);
    };
    const TrainingResult result = train_with_quantized_moments(2, Tier::kDevice);
    const TrainingResult reference =
        compute_reference_result(workload, make_config(2, Tier::kDevice), 2);
    expect_close(result.masters, reference.masters, 1e-3, 2e-3);
    EXPECT_NE(result.exp_avgs, reference.exp_avgs);
    EXPECT_TRUE(train_with_quantized_moments(2, Tier::kRam) == result);
    EXPECT_TRUE(train_with_quantized_moments(2, Tier::kNvme) == result);
  }
}

SHARDLINE_INSTANTIATE_DEVICE_TESTS(EngineParity);

}  // namespace
}  // namespace shardline::tests
