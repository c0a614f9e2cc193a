#include <cmath>
#include <random>

#include "engine/runtime/planner.h"
#include "tests/cpp/engine/fixture.h"
#include "tests/cpp/reducer/reference.h"

namespace shardline::tests {
namespace {

using config::HookType;
using Gradients = ReferenceHook::Gradients;

constexpr int kEmbedding = 0;  // Spans multiple buckets.
constexpr int kConvolution = 2;
constexpr int kHead = 6;

Model create_small_model() {
  return {{{"embedding", {150, 41}},
           {"bias", {19}, DType::kFloat32, 1},
           {"convolution", {24, 10, 3}, DType::kFloat32, 1},
           {"thin", {2, 9}, DType::kFloat32, 1},
           {"experts", {3, 10, 20}, DType::kFloat32, 1, 0, false, Spread::kLocal},
           {"narrow", {24, 40}, DType::kBFloat16, 2},
           {"head", {33, 17}, DType::kFloat32, 2},
           {"frozen", {5, 5}, DType::kFloat32, 2, std::nullopt}},
          {"root", "a", "b"}};
}

plan::Plan create_rank_plan(const Model& model, const Config& config, const Resources& resources) {
  return runtime::create_plan(model, config,
                              {resources.group->get_rank(), resources.group->get_world_size(),
                               resources.accelerator->shares_host_memory()});
}

// Compares one rank's engine with a ReferenceHook that simulates all ranks.
class ParityHarness {
 public:
  ParityHarness(const Model& model, const Config& config, Resources resources)
      : reference_(create_rank_plan(model, config, resources)),
        trainer_({model}, config, std::move(resources)),
        sums_(model.parameters.size()) {}

  Engine& get_engine() { return trainer_.get_engine(); }

  // Returns the gradients of all ranks. Every rank generates the same values.
  Gradients generate_gradients() {
    Gradients gradients(get_engine().ranks());
    std::uniform_real_distribution<double> uniform(-1, 1);
    for (std::vector<Doubles>& rank_values : gradients) {
      for (const Parameter& parameter : get_engine().get_model().parameters) {
        Doubles& values =
            rank_values.emplace_back(parameter.group ? plan::compute_numel(parameter.shape) : 0);
        for (Elements i = 0; i < std::ssize(values); ++i) {
          values[i] =
              round_to_precision(std::ldexp(uniform(generator_), -static_cast<int>(i / 100 % 3)),
                                 parameter.dtype == DType::kFloat32 ? 24 : 8);
        }
      }
    }
    return gradients;
  }

  void run_engine_backward(const Gradients& gradients) {
    const Model& model = get_engine().get_model();
    const auto loss_scale = static_cast<float>(get_engine().loss_scale());
    for (int unit = static_cast<int>(model.units.size()); unit-- > 0;) {
      get_engine().acquire(unit, Purpose::kBackward);
      for (int p = 0; p < std::ssize(model.parameters); ++p) {
        const Doubles& gradient = gradients[get_engine().rank()][p];
        if (model.parameters[p].unit != unit || gradient.empty()) continue;
        Values values(gradient.begin(), gradient.end());
        for (float& value : values) value *= loss_scale;
        get_engine().add_gradient(p, trainer_.to_device(values, model.parameters[p].dtype));
      }
      get_engine().release(unit);
    }
    get_engine().end_backward();
  }

  void run_backward(const Gradients& gradients) {
    reference_.accumulate_gradients(gradients, get_engine().loss_scale(), sums_);
    run_engine_backward(gradients);
  }

  // Checks the gradients against the reference and runs a step. Returns the gradients of the
  // Spread::kShared parameters, followed by the gradient norm.
  Values run_step() {
    Values shared_values;
    for (int p = 0; p < std::ssize(sums_); ++p) {
      if (sums_[p].empty()) continue;
      const Values actual = check_gradient(p, std::exchange(sums_[p], {}));
      if (get_engine().get_model().parameters[p].spread != Spread::kShared) continue;
      shared_values.insert(shared_values.end(), actual.begin(), actual.end());
    }
    const StepReport report = get_engine().step();
    EXPECT_FALSE(report.skipped());
    reference_.step();
    shared_values.push_back(static_cast<float>(report.grad_norm()));
    return shared_values;
  }

 private:
  Values check_gradient(int p, const std::vector<ExpectedValue>& expected) {
    const Parameter& parameter = get_engine().get_model().parameters[p];
    Values actual(expected.size());
    get_engine().full_grad(p, actual);
    const double absolute_tolerance =
        get_engine().get_config().reducer.hook.is_low_rank() ? 1e-4 : 1e-6;
    const double relative_tolerance = parameter.dtype == DType::kFloat32 ? 0 : 0x1p-7;
    for (std::size_t i = 0; i < actual.size(); ++i) {
      const auto [value, tolerance] = expected[i];
      // The sum after the first backward pass, whose magnitude is at most about 1, may have been
      // rounded.
      if (std::abs(actual[i] - value) <=
          tolerance + absolute_tolerance + relative_tolerance * std::max(std::abs(value), 0.5)) {
        continue;
      }
      ADD_FAILURE() << parameter.name << "[" << i << "]: expected " << value << ", got "
                    << actual[i];
      break;
    }
    return actual;
  }

  ReferenceHook reference_;
  Trainer trainer_;
  std::vector<std::vector<ExpectedValue>> sums_;
  std::mt19937 generator_{1};
};

// Returns the result of each ParityHarness::run_step(). The loss scale changes in every step.
std::vector<Values> run_scenario(ParityHarness& harness) {
  std::vector<Values> step_results;
  const auto run_iteration = [&](const Gradients& gradients) {
    SCOPED_TRACE(fmt::format("step {}", step_results.size()));
    harness.run_backward(gradients);
    step_results.push_back(harness.run_step());
  };
  run_iteration(harness.generate_gradients());  // PowerSGD has not started.

  Gradients zeros = harness.generate_gradients();
  for (auto& rank_values : zeros) std::ranges::fill(rank_values[kEmbedding], 0);
  run_iteration(zeros);

  Gradients partial = harness.generate_gradients();
  partial[0][kEmbedding].clear();
  harness.run_backward(harness.generate_gradients());
  run_iteration(partial);

  // Neither backward pass is applied to the reference, so neither may change the hook's state.
  Gradients overflowing = harness.generate_gradients();
  overflowing.back()[kHead][100] = INFINITY;
  harness.run_engine_backward(overflowing);
  EXPECT_TRUE(harness.get_engine().step().skipped());
  harness.run_engine_backward(harness.generate_gradients());
  harness.get_engine().discard_gradients();

  Gradients with_unused_parameter = harness.generate_gradients();
  for (auto& rank_values : with_unused_parameter) rank_values[kConvolution].clear();
  run_iteration(with_unused_parameter);
  run_iteration(harness.generate_gradients());
  return step_results;
}

struct ParallelConfig {
  int world_size;
  int stage;
  Tier tier;
  int expert_parallel_size = 1;
};

class LossyHookTest : public EngineTest {
 protected:
  Config create_hook_config(const config::Hook& hook, const ParallelConfig& parallel_config) const {
    Config config = make_config(parallel_config.stage, parallel_config.tier);
    config.reducer.hook = hook;
    config.experts.parallel_size = parallel_config.expert_parallel_size;
    return config;
  }

  // Returns the step results of rank 0, after checking that all ranks have the same.
  std::vector<Values> check_hook(const config::Hook& hook,
                                 const ParallelConfig& parallel_config) const {
    std::vector<std::vector<Values>> step_results(parallel_config.world_size);
    run_on_ranks(parallel_config.world_size, [&](Resources resources) {
      SCOPED_TRACE(
          fmt::format("{} ranks, stage {}", parallel_config.world_size, parallel_config.stage));
      const int rank = resources.group->get_rank();
      ParityHarness harness(create_small_model(), create_hook_config(hook, parallel_config),
                            std::move(resources));
      step_results[rank] = run_scenario(harness);
    });
    for (const auto& rank_values : step_results) EXPECT_TRUE(rank_values == step_results[0]);
    return step_results[0];
  }

  void check_hook_at_all_stages(const config::Hook& hook) const {
    check_hook(hook, {3, 0, Tier::kRam});
    check_hook(hook, {1, 1, Tier::kDevice});
    check_hook(hook, {4, 2, Tier::kDevice, 2});
    check_hook(hook, {2, 3, Tier::kNvme});
  }
};

TEST_P(LossyHookTest, Float16MatchesTheReference) {
  check_hook_at_all_stages({HookType::kFloat16});
}
TEST_P(LossyHookTest, BFloat16MatchesTheReference) {
  check_hook_at_all_stages({HookType::kBFloat16});
}
TEST_P(LossyHookTest, Int8PerTensorMatchesTheReference) {
  check_hook_at_all_stages({HookType::kInt8PerTensor});
}
TEST_P(LossyHookTest, Int8PerChannelMatchesTheReference) {
  check_hook_at_all_stages({HookType::kInt8PerChannel});
  check_hook({HookType::kInt8PerChannel}, {4, 0, Tier::kDevice, 2});
}
TEST_P(LossyHookTest, PowerSgdMatchesTheReference) {
  check_hook_at_all_stages({HookType::kPowerSgd, 2, 1});
}
TEST_P(LossyHookTest, BatchedPowerSgdMatchesTheReference) {
  check_hook_at_all_stages({HookType::kBatchedPowerSgd, 2, 1});
}

TEST_P(LossyHookTest, PowerSgdMatchesTheReferenceWithEachOption) {
  const ParallelConfig parallel_config = {2, 2, Tier::kRam};
  check_hook({.type = HookType::kPowerSgd, .start_step = 0, .error_feedback = false},
             parallel_config);
  check_hook({.type = HookType::kPowerSgd, .start_step = 3, .warm_start = false}, parallel_config);
  check_hook({.type = HookType::kPowerSgd, .start_step = 1, .min_compression_rate = 4},
             parallel_config);
}

TEST_P(LossyHookTest, FootprintPredictsMemoryAndCompressedTraffic) {
  Model model = {{{"bias", {300}}, {"a", {96, 128}}, {"b", {192, 256}}}};
  constexpr std::array<std::pair<HookType, double>, 7> kCompressionRatios = {
      {{HookType::kNoop, 1.9},
       {HookType::kFloat16, 1.9},
       {HookType::kBFloat16, 1.9},
       {HookType::kInt8PerTensor, 3.8},
       {HookType::kInt8PerChannel, 3.7},
       {HookType::kPowerSgd, 25},
       {HookType::kBatchedPowerSgd, 25}}};
  // Ranks that share a GPU stage their collectives through host memory, which the plan does not
  // model.
  const int world_size = GetParam() == "cuda" ? 1 : 2;
  for (const auto& [type, compression_ratio] : kCompressionRatios) {
    Config config = create_hook_config({type}, {world_size, 0, Tier::kRam});
    if (config.reducer.hook.is_low_rank()) config.reducer.hook = {type, 2, 0};
    config.reducer.bucket_size = kKiB * 128;
    config.offload.device_update_fraction = 0;
    run_on_ranks(world_size, [&, type = type,
                              compression_ratio = compression_ratio](Resources resources) {
      SCOPED_TRACE(fmt::format("hook {}", static_cast<int>(type)));
      plan::Plan plan = create_rank_plan(model, config, resources);
      const plan::Footprint footprint = runtime::compute_footprint(plan);
      plan.hook = {};
      EXPECT_LE(footprint.sent.value() * compression_ratio,
                runtime::compute_footprint(plan).sent.value());

      ParityHarness harness(model, config, std::move(resources));
      Stats before;
      for (int step = 0; step < 2; ++step) {
        before = harness.get_engine().stats();
        harness.run_engine_backward(harness.generate_gradients());
        harness.get_engine().step();
        harness.get_engine().synchronize();
      }
      const Stats after = harness.get_engine().stats();
      // The tolerances cover control messages and the estimated sizes of small tables.
      EXPECT_NEAR((after.sent - before.sent).value(), footprint.sent.value(), 200);
      EXPECT_NEAR((after.to_device - before.to_device).value(), footprint.to_device.value(), 2000);
      EXPECT_NEAR(after.device_memory.value(), footprint.device.value(), 2000);
      EXPECT_NEAR(after.ram.value(), footprint.ram.value(), 0.02 * footprint.ram.value());
    });
  }
}

SHARDLINE_INSTANTIATE_DEVICE_TESTS(LossyHookTest);

TEST(PowerSgdPlan, ResidualsCountAgainstTheHostBudget) {
  const Model model = {{{"weight", {1024, 1024}}}};
  Config config = {.offload = {.optimizer = Tier::kNvme, .paths = {"swap"}}};
  config.offload.host_memory = kMiB * 8;
  EXPECT_NO_THROW(runtime::create_plan(model, config, {}));

  config.reducer.hook.type = HookType::kPowerSgd;
  EXPECT_THAT([&] { runtime::create_plan(model, config, {}); },
              throws_with_message<ConfigError>("at least 8."));
  config.offload.host_memory = kMiB * 14;
  EXPECT_LE(runtime::compute_footprint(runtime::create_plan(model, config, {})).ram, kMiB * 14);
}

}  // namespace
}  // namespace shardline::tests
