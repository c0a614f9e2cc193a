#pragma once

#include <functional>

#include "tests/cpp/support/errors.h"
#include "tests/cpp/support/ranks.h"
#include "tests/cpp/support/temporary_directory.h"
#include "tests/cpp/support/training.h"

namespace shardline::tests {

inline constexpr std::array kTiers = {Tier::kDevice, Tier::kRam, Tier::kNvme};
inline constexpr std::array kDTypes = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};

class EngineTest : public DeviceTest {
 protected:
  // The bucket size is small enough that parameters of make_workload() span several buckets.
  Config make_config(int stage, Tier optimizer_tier, Tier parameter_tier = Tier::kDevice) const {
    return {
        .zero = {.stage = stage},
        .optimizer = {.defaults = {.lr = 0.01, .weight_decay = 0.1}},
        .loss_scale = {.type = config::LossScaleType::kDynamic, .initial = 4, .growth_interval = 1},
        .offload = {.optimizer = optimizer_tier,
                    .parameters = parameter_tier,
                    .paths = {directory_.get_path()}},
        .reducer = {.bucket_size = kKiB * 12},
        .threads = 1,
        .timeout = std::chrono::seconds(60)};
  }

  // Runs `body` on each rank, with the resources for an engine.
  void run_on_ranks(int world_size, const std::function<void(Resources)>& body) const {
    run_ranks(world_size, std::chrono::seconds(60), [&](std::shared_ptr<comm::ProcessGroup> group) {
      // Ranks that are threads could deadlock in NCCL, so on physical GPUs they all use GPU 0.
      const int device_index = GetParam() == "simulated" ? group->get_rank() : 0;
      body({.group = std::move(group),
            .accelerator = make_device(GetParam(), device_index).accelerator});
    });
  }

  // Also checks that the results of all ranks are bitwise identical.
  TrainingResult run_training(const Workload& workload, const Config& config,
                              int world_size) const {
    std::vector<TrainingResult> results(world_size);
    run_on_ranks(world_size, [&](Resources resources) {
      const int rank = resources.group->get_rank();
      results[rank] = Trainer(workload, config, std::move(resources)).run();
    });
    for (const TrainingResult& result : results) EXPECT_TRUE(result == results[0]);
    return results[0];
  }

  const std::filesystem::path& get_directory() const { return directory_.get_path(); }

 private:
  TemporaryDirectory directory_;
};

}  // namespace shardline::tests
