#include "engine/runtime/planner.h"

#include <thread>

#include "tests/cpp/engine/fixture.h"

namespace shardline::tests {
namespace {

using EngineFootprint = EngineTest;

Workload make_six_block_workload() {
  Workload workload = {.model = {.parameters = {{"embedding", {90'000}, DType::kBFloat16}}}};
  for (int unit = 1; unit <= 6; ++unit) {
    workload.model.units.push_back(fmt::format("block.{}", unit));
    workload.model.parameters.push_back(
        {fmt::format("{}.frozen", unit), {20'000}, DType::kBFloat16, unit, {}});
    workload.model.parameters.push_back(
        {fmt::format("{}.weight", unit), {40'000}, DType::kBFloat16, unit});
  }
  return workload;
}

// As with a root module, unit 0 remains acquired while the other units run.
void run_iteration(Trainer& trainer, const Workload& workload) {
  Engine& engine = trainer.get_engine();
  const int unit_count = static_cast<int>(workload.model.units.size());
  for (int unit = 0; unit < unit_count; ++unit) {
    engine.acquire(unit, Purpose::kForward);
    if (unit > 0) engine.release(unit);
  }
  engine.acquire(0, Purpose::kBackward);
  for (int unit = unit_count; unit-- > 0;) {
    engine.acquire(unit, Purpose::kBackward);
    engine.add_gradient(2 * unit,
                        trainer.to_device(Values(unit > 0 ? 40'000 : 90'000, 1), DType::kBFloat16));
    engine.release(unit);
  }
  engine.end_backward();
  engine.step();
  engine.synchronize();
}

TEST_P(EngineFootprint, PlanPredictsMemoryAndTrafficWithinFivePercent) {
  const Workload workload = make_six_block_workload();
  std::vector<Config> configs = {make_config(0, Tier::kDevice),
                                 make_config(1, Tier::kDevice),
                                 make_config(1, Tier::kRam),
                                 make_config(2, Tier::kNvme),
                                 make_config(3, Tier::kDevice),
                                 make_config(3, Tier::kDevice, Tier::kRam),
                                 make_config(3, Tier::kRam, Tier::kRam),
                                 make_config(3, Tier::kNvme, Tier::kNvme),
                                 make_config(3, Tier::kNvme, Tier::kNvme)};
  configs.back().offload.host_memory = kKiB * 1200;
  configs.emplace_back(make_config(2, Tier::kNvme)).optimizer.moments = config::Moments::kInt8;
  for (Config& config : configs) config.offload.device_update_fraction = 0;
  configs.emplace_back(make_config(2, Tier::kRam)).offload.device_update_fraction = 0.5;
  configs.emplace_back(make_config(3, Tier::kNvme, Tier::kNvme)).offload.device_memory = kMiB * 2;
  // Ranks that share a GPU stage their collectives in host memory, which the plan excludes.
  for (const int world_size : GetParam() == "cuda" ? std::vector{1} : std::vector{1, 2}) {
    for (std::size_t config_index = 0; config_index < configs.size(); ++config_index) {
      configs[config_index].reducer.bucket_size = kKiB * 128;
      run_on_ranks(world_size, [&](Resources resources) {
        SCOPED_TRACE(fmt::format("config {}, {} ranks", config_index, world_size));
        const plan::Footprint footprint = runtime::compute_footprint(
            runtime::create_plan(workload.model, configs[config_index],
                                 {resources.group->get_rank(), world_size,
                                  resources.accelerator->shares_host_memory()}));
        Trainer trainer(workload, configs[config_index], std::move(resources));
        constexpr int kStepsPerLogCycle = ops::kGradientLogDepth + 1;
        for (int step = 0; step < kStepsPerLogCycle; ++step) run_iteration(trainer, workload);
        const Stats before = trainer.get_engine().stats();
        for (int step = 0; step < kStepsPerLogCycle; ++step) run_iteration(trainer, workload);
        const Stats after = trainer.get_engine().stats();

        const auto expect_near = [](const char* label, Bytes measured, Bytes predicted) {
          EXPECT_NEAR(measured.value(), predicted.value(), 0.05 * predicted.value()) << label;
        };
        expect_near("device", after.device_memory, footprint.device);
        expect_near("disk", after.disk, footprint.disk);
        expect_near("to device", after.to_device - before.to_device,
                    footprint.to_device * kStepsPerLogCycle);
        expect_near("from device", after.from_device - before.from_device,
                    footprint.from_device * kStepsPerLogCycle);
        expect_near("read", after.disk_read - before.disk_read,
                    footprint.disk_read * kStepsPerLogCycle);
        expect_near("written", after.disk_written - before.disk_written,
                    footprint.disk_written * kStepsPerLogCycle);
        expect_near("sent", after.sent - before.sent, footprint.sent * kStepsPerLogCycle);
        expect_near("RAM", after.ram, footprint.ram);
      });
    }
  }
}

TEST_P(EngineFootprint, PrefetchesStateDuringBackwardAndReadsItOnce) {
  run_on_ranks(1, [&](Resources resources) {
    const Workload workload = make_six_block_workload();
    Config config = make_config(2, Tier::kNvme);
    config.offload.gradient_log = false;  // The first step then writes all that step 2 reads.
    Trainer trainer(workload, config, std::move(resources));
    Engine& engine = trainer.get_engine();
    run_iteration(trainer, workload);
    const Bytes state_size = engine.stats().disk_written;

    trainer.backward(0, 0);
    while (engine.stats().disk_read == Bytes()) std::this_thread::yield();
    engine.step();
    engine.synchronize();
    EXPECT_LE(engine.stats().disk_read, state_size);
  });
}

SHARDLINE_INSTANTIATE_DEVICE_TESTS(EngineFootprint);

}  // namespace
}  // namespace shardline::tests
