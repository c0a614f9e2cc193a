// Engine tests that require the simulator: PCIe traffic, host synchronization, launches and NCCL.
#include <cmath>

#include "comm/communicator.h"
#include "engine/runtime/binding_services.h"
#include "tests/cpp/engine/fixture.h"
#include "tests/cpp/simulator/simulator.h"

namespace shardline::tests {
namespace {

using namespace std::chrono_literals;
using simulator::NcclFault;

constexpr Elements kNumel = 400 * 1024;

class SimulatedEngine : public EngineTest {
 protected:
  static Workload make_single_weight_workload() {
    return {.model = {{{"weight", {kNumel}, DType::kBFloat16}}}};
  }

  Config make_unscaled_config(int stage, Tier tier) const {
    Config config = make_config(stage, tier);
    config.loss_scale = {};
    config.reducer = {};
    config.offload.device_update_fraction = 0;
    return config;
  }

  static StepReport run_step(Engine& engine, const Gradient& gradient) {
    engine.add_gradient(0, gradient);
    engine.end_backward();
    return engine.step();
  }
};

INSTANTIATE_TEST_SUITE_P(On, SimulatedEngine, testing::Values("simulated"));

TEST_P(SimulatedEngine, PcieTrafficPerParameterIsFourBytesForRamAndSixForNvme) {
  for (const int world_size : {1, 2}) {
    for (const auto& [tier, expected_bytes] :
         {std::pair(Tier::kDevice, 0), {Tier::kRam, 4}, {Tier::kNvme, 6}}) {
      run_on_ranks(world_size, [&, tier = tier,
                                expected_bytes = expected_bytes](Resources resources) {
        Trainer trainer(make_single_weight_workload(), make_unscaled_config(2, tier),
                        std::move(resources));
        const Gradient gradient = trainer.to_device(Values(kNumel, 1), DType::kBFloat16);
        const auto step_and_count_pcie_bytes = [&] {
          run_step(trainer.get_engine(), gradient);
          trainer.get_engine().synchronize();
          const simulator::Counters counters = simulator::get_counters(trainer.get_engine().rank());
          return static_cast<double>(counters.host_to_device_bytes + counters.device_to_host_bytes);
        };
        const double before = step_and_count_pcie_bytes();
        // Checksums and the step's scalars add a few hundred bytes.
        EXPECT_NEAR((step_and_count_pcie_bytes() - before) * world_size / kNumel, expected_bytes,
                    0.002);
      });
    }
  }
}

TEST_P(SimulatedEngine, CacheThatExceedsDeviceMemoryKeepsThePreviousBudget) {
  run_on_ranks(1, [&](Resources resources) {
    Config config = make_unscaled_config(2, Tier::kRam);
    config.offload.device_memory = Bytes();
    Trainer trainer(make_single_weight_workload(), config, std::move(resources));
    Engine& engine = trainer.get_engine();
    const Gradient gradient = trainer.to_device(Values(kNumel, 1), DType::kBFloat16);
    run_step(engine, gradient);
    simulator::set_memory_limit(0, 12 * kNumel);
    EXPECT_THAT([&] { engine.set_device_memory(kGiB); },
                throws_with_message<UsageError>("ran out of memory", "smaller"));
    simulator::set_memory_limit(0, INT64_MAX);
    EXPECT_EQ(engine.stats().device_cache, Bytes());
    EXPECT_FALSE(run_step(engine, gradient).skipped());
  });
}

TEST_P(SimulatedEngine, BlocksOfTwoSizesNeedNoAllocationInSteadyState) {
  Workload workload = {.model = {.parameters = {{"embedding", {20'000}, DType::kBFloat16}}}};
  for (int unit = 1; unit <= 10; ++unit) {
    workload.model.units.push_back(fmt::format("block.{}", unit));
    workload.model.parameters.push_back(
        {workload.model.units.back(), {unit <= 5 ? 1000 : 8000}, DType::kBFloat16, unit});
  }
  run_on_ranks(1, [&](Resources resources) {
    Trainer trainer(workload, make_config(3, Tier::kRam, Tier::kRam), std::move(resources));
    Engine& engine = trainer.get_engine();
    const auto count_allocations = [&] {
      const std::int64_t previous_count = simulator::get_counters(0).device_allocation_count;
      engine.acquire(0, Purpose::kForward);
      for (int position = 1; position <= 20; ++position) {
        const int unit = position <= 10 ? position : 21 - position;
        engine.acquire(unit, position <= 10 ? Purpose::kForward : Purpose::kBackward);
        engine.release(unit);
      }
      engine.release(0);
      engine.end_backward();
      return simulator::get_counters(0).device_allocation_count - previous_count;
    };
    for (int iteration = 0; iteration < 3; ++iteration) count_allocations();
    EXPECT_EQ(count_allocations(), 0);
  });
}

TEST_P(SimulatedEngine, HostBlocksOnlyOnStepReportWithoutOffload) {
  for (const int stage : {0, 1, 2, 3}) {
    for (const int world_size : {1, 2}) {
      std::optional<simulator::ScopedPause> pause;
      run_on_ranks(world_size, [&](Resources resources) {
        Trainer trainer(make_single_weight_workload(), make_unscaled_config(stage, Tier::kDevice),
                        std::move(resources));
        Engine& engine = trainer.get_engine();
        const Gradient gradient = trainer.to_device(Values(kNumel, 1), DType::kBFloat16);
        const auto run_between_barriers = [&](const std::function<void()>& action) {
          std::byte token{};
          runtime::broadcast_bytes(engine, "barrier", {&token, 1});
          if (engine.rank() == 0) action();
          runtime::broadcast_bytes(engine, "barrier", {&token, 1});
        };
        EXPECT_FALSE(run_step(engine, gradient).skipped());
        engine.synchronize();

        run_between_barriers([&] { pause.emplace(); });
        trainer.forward();
        const StepReport report = run_step(engine, gradient);
        trainer.forward();
        run_between_barriers([&] { pause.reset(); });
        EXPECT_DOUBLE_EQ(report.grad_norm(), std::sqrt(kNumel));
      });
    }
  }
}

TEST_P(SimulatedEngine, SingleRankWriteDetectionTakesThreeLaunchesUnlessFp32OrFrozen) {
  const auto count_launches = [&](DType dtype, std::optional<int> group) {
    Workload workload;
    for (int parameter = 0; parameter < 50; ++parameter) {
      workload.model.parameters.push_back({fmt::format("p{}", parameter), {10}, dtype, 0, group});
    }
    std::int64_t launch_count = 0;
    run_on_ranks(1, [&](Resources resources) {
      Trainer trainer(workload, make_unscaled_config(3, Tier::kDevice), std::move(resources));
      const std::int64_t before = simulator::get_counters(0).kernel_launch_count;
      trainer.get_engine().acquire(0, Purpose::kForward);
      trainer.get_engine().release(0);
      trainer.get_engine().verify_replicas();
      launch_count = simulator::get_counters(0).kernel_launch_count - before;
    });
    return launch_count;
  };
  // The checksums, their records, and the conditional write-back.
  EXPECT_EQ(count_launches(DType::kBFloat16, 0), 3);
  EXPECT_EQ(count_launches(DType::kFloat32, 0), 0);
  EXPECT_EQ(count_launches(DType::kBFloat16, std::nullopt), 0);
}

TEST_P(SimulatedEngine, CapturesGraphOnceAndReplaysWithCurrentScalars) {
  std::vector<Values> weights;
  std::vector<std::int64_t> launch_counts;
  for (const bool use_graphs : {false, true}) {
    run_on_ranks(1, [&](Resources resources) {
      Config config = make_config(2, Tier::kDevice);
      config.graphs = use_graphs;
      config.schedule = {config::ScheduleType::kCosine, 1, 5};
      Trainer trainer(make_single_weight_workload(), config, std::move(resources));
      const simulator::Counters before = simulator::get_counters(0);
      for (const float value : {1.0F, INFINITY, -2.0F, 3.0F}) {
        const Gradient gradient = trainer.to_device(Values(kNumel, value), DType::kBFloat16);
        EXPECT_EQ(run_step(trainer.get_engine(), gradient).skipped(), value == INFINITY);
      }
      EXPECT_EQ(simulator::get_counters(0).graph_launch_count - before.graph_launch_count,
                use_graphs ? 8 : 0);
      launch_counts.push_back(simulator::get_counters(0).kernel_launch_count -
                              before.kernel_launch_count);
      trainer.get_engine().acquire(0, Purpose::kAccess);
      weights.push_back(trainer.read_weight(0));
    });
  }
  EXPECT_EQ(weights[0], weights[1]);
  EXPECT_LT(launch_counts[1], launch_counts[0]);
}

TEST_P(SimulatedEngine, RanksSharingGpuUseGlooAndMatchNcclBitwise) {
  const Workload workload = make_workload(DType::kBFloat16);
  for (const int stage : {0, 2, 3}) {
    const Config config = make_config(stage, Tier::kRam);
    const TrainingResult expected = run_training(workload, config, 2);
    for (const bool shares_gpu : {true, false}) {
      run_ranks(2, 60s, [&](std::shared_ptr<comm::ProcessGroup> group) {
        const int device_index = shares_gpu ? 0 : group->get_rank();
        Trainer trainer(workload, config,
                        {std::move(group), make_device("simulated", device_index).accelerator});
        EXPECT_EQ(trainer.get_engine().stats().collectives, shares_gpu ? "gloo" : "nccl");
        EXPECT_TRUE(trainer.run() == expected);
      });
    }
  }
}

TEST_P(SimulatedEngine, ConfigSelectsDevice) {
  run_ranks(2, 60s, [&](std::shared_ptr<comm::ProcessGroup> group) {
    Engine engine({}, {.device = config::Device::kCuda}, {std::move(group)});
    EXPECT_EQ(engine.stats().collectives, "nccl");
  });
  EXPECT_THAT(
      [] {
        Engine({}, {.device = config::Device::kCpu},
               {.accelerator = make_device("simulated").accelerator});
      },
      throws_with_message<ConfigError>("device is cpu", "cuda"));
}

TEST_P(SimulatedEngine, NcclErrorOrHangAbortsAllRanks) {
  for (const NcclFault fault : {NcclFault::kError, NcclFault::kHang}) {
    Config config = make_unscaled_config(2, Tier::kDevice);
    config.timeout = 1s;
    run_on_ranks(2, [&](Resources resources) {
      Trainer trainer(make_single_weight_workload(), config, std::move(resources));
      Engine& engine = trainer.get_engine();
      const Gradient gradient = trainer.to_device(Values(kNumel, 1), DType::kBFloat16);
      run_step(engine, gradient);
      engine.synchronize();
      if (engine.rank() == 1) simulator::set_nccl_fault(1, fault);
      const auto resume_training = [&] {
        run_step(engine, gradient).grad_norm();
        engine.synchronize();
      };
      const bool receives_nccl_error = engine.rank() == 1 && fault == NcclFault::kError;
      EXPECT_THAT(resume_training, throws_with_message<CommError>(
                                       receives_nccl_error ? "a simulated network error" : "ank"));
      EXPECT_THROW(run_step(engine, gradient), Error);
    });
    simulator::set_nccl_fault(1, NcclFault::kNone);
  }
}

TEST_P(SimulatedEngine, OrdersUserCollectivesWithEngineCollectives) {
  for (const int stage : {2, 3}) {
    run_on_ranks(2, [&](Resources resources) {
      const auto gpu = resources.accelerator;
      const comm::Communicator user_communicator =
          comm::create_communicator(resources.group, gpu, 60s);
      const auto memory = gpu->allocate(Bytes(2));
      Trainer trainer(make_single_weight_workload(), make_unscaled_config(stage, Tier::kDevice),
                      std::move(resources));
      const Gradient gradient = trainer.to_device(Values(kNumel, 1), DType::kBFloat16);
      for (int iteration = 0; iteration < 10; ++iteration) {
        run_step(trainer.get_engine(), gradient);
        user_communicator.device.group->all_gather(gpu->get_current_stream(), "the loss",
                                                   memory.get_bytes());
      }
      gpu->get_current_stream().synchronize();
      EXPECT_EQ(trainer.get_engine().stats().skipped_steps, 0);
    });
  }
}

TEST_P(SimulatedEngine, NcclSubgroupAllGathersAmongMembers) {
  run_on_ranks(4, [&](const Resources& resources) {
    const comm::Communicator communicator =
        comm::create_communicator(resources.group, resources.accelerator, 60s);
    const int first_rank = communicator.get_rank() % 2;
    const auto subgroup = communicator.device.group->create_subgroup({first_rank + 2, first_rank});
    const auto pinned = resources.accelerator->allocate_pinned(Bytes(2), kDiskAlignment);
    const auto memory = resources.accelerator->allocate(Bytes(2));
    pinned.get_bytes()[subgroup->get_rank()] = std::byte(communicator.get_rank());
    communicator.device.stream->copy(pinned.get_bytes(), memory.get_bytes());
    subgroup->all_gather(*communicator.device.stream, "pairs", memory.get_bytes());
    communicator.device.stream->copy(memory.get_bytes(), pinned.get_bytes());
    communicator.device.stream->synchronize();
    EXPECT_THAT(pinned.as<std::uint8_t>(), testing::ElementsAre(first_rank + 2, first_rank));
  });
}

TEST_P(SimulatedEngine, NcclDoubleDetectsCollectiveMismatch) {
  const auto all_gather_mismatched_sizes = [&] {
    run_on_ranks(2, [&](const Resources& resources) {
      const comm::Communicator communicator =
          comm::create_communicator(resources.group, resources.accelerator, 60s);
      const auto memory = resources.accelerator->allocate(Bytes(2 + 2 * communicator.get_rank()));
      communicator.device.group->all_gather(*communicator.device.stream, "unequal",
                                            memory.get_bytes());
      communicator.device.stream->synchronize();
    });
  };
  EXPECT_THAT(simulator::collect_violations(all_gather_mismatched_sizes),
              testing::Contains(testing::HasSubstr("NCCL ranks differ")));
}

}  // namespace
}  // namespace shardline::tests
