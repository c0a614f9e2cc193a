// Seeded random call sequences without explicit synchronization, so only the engine's events order
// the streams. Each must be bitwise identical to a run that synchronizes after every call.
#include <algorithm>
#include <random>
#include <thread>

#include "engine/swap/io_backend.h"
#include "tests/cpp/engine/fixture.h"

namespace shardline::tests {
namespace {

using EngineOrdering = EngineTest;

// Runs one operation at a time, with random delays and in random order.
class ReorderingBackend final : public swap::IoBackend {
 public:
  IoBackendKind get_kind() const override { return delegate_->get_kind(); }

  std::vector<swap::IoOperation*> submit_and_wait(
      std::span<swap::IoOperation* const> new_operations) override {
    pending_operations_.insert(pending_operations_.end(), new_operations.begin(),
                               new_operations.end());
    if (generator_() % 4 == 0) std::this_thread::sleep_for(std::chrono::microseconds(500));
    std::swap(pending_operations_[generator_() % pending_operations_.size()],
              pending_operations_.back());
    swap::IoOperation* next = pending_operations_.back();
    pending_operations_.pop_back();
    return delegate_->submit_and_wait({&next, 1});
  }

 private:
  std::unique_ptr<swap::IoBackend> delegate_ = swap::create_backend(IoBackendKind::kAuto);
  std::vector<swap::IoOperation*> pending_operations_;
  std::minstd_rand generator_;
};

class RandomCallSequence {
 public:
  RandomCallSequence(const Config& config, Resources resources, unsigned seed, bool synchronous)
      : trainer_(make_workload(DType::kBFloat16), config, std::move(resources)),
        engine_(trainer_.get_engine()),
        shared_generator_(seed),
        local_generator_(seed * 7 + engine_.rank()),
        cache_generator_(local_generator_),
        synchronous_(synchronous) {}

  // Returns a snapshot of every weight that the sequence read.
  std::vector<Values> run() {
    for (int action_index = 0; action_index < 40; ++action_index) {
      const unsigned sample = shared_generator_() % 16;
      if (sample < 2) run_forward();
      if (sample >= 2 && sample < 7) run_backward();
      if (sample >= 7 && sample < 12) engine_.step();
      if (sample == 12) engine_.discard_gradients();
      if (sample == 13) toggle_retained_weight();
      if (sample >= 14) overwrite_weight(sample == 14);
      resize_cache();
      if (retained_weight_) record_snapshot(*retained_weight_);
      synchronize_if_enabled();
    }
    engine_.step();
    run_forward();
    std::vector<Values> snapshots;
    for (const Weight& copy : snapshots_) snapshots.push_back(trainer_.read_weight(copy));
    engine_.synchronize();
    return snapshots;
  }

 private:
  const std::vector<Parameter>& get_parameters() const { return engine_.get_model().parameters; }
  accelerator::Stream& get_current_stream() const {
    return engine_.get_accelerator().get_current_stream();
  }
  void synchronize_if_enabled() {
    if (!synchronous_) return;
    engine_.synchronize();
    get_current_stream().synchronize();
  }

  Gradient copy_tensor(ConstTensorView values) {
    Gradient copy = trainer_.to_device(Values(values.numel), values.dtype);
    get_current_stream().copy(values.get_bytes(),
                              make_span(const_cast<std::byte*>(copy.values.data),
                                        get_size_in_bytes(values.numel, values.dtype)));
    return copy;
  }

  void record_snapshot(const Weight& weight) {
    const auto& [values, owner] = copy_tensor(weight.values);
    snapshots_.push_back(
        {{const_cast<std::byte*>(values.data), values.numel, values.dtype}, owner});
  }

  void visit_unit(int unit, Purpose purpose,
                  const std::function<void(int parameter)>& visit_parameter) {
    engine_.acquire(unit, purpose);
    for (int parameter = 0; parameter < std::ssize(get_parameters()); ++parameter) {
      if (get_parameters()[parameter].unit == unit) visit_parameter(parameter);
    }
    engine_.release(unit);
    synchronize_if_enabled();
  }

  void run_forward() {
    for (int unit = 0; unit < 4; ++unit) {
      if (shared_generator_() % 5 > 0) {
        visit_unit(unit, Purpose::kForward,
                   [&](int parameter) { record_snapshot(engine_.weight(parameter)); });
      }
    }
  }

  // Uses each weight as its own gradient: at most once while its unit is acquired, and up to twice
  // after all units have been released.
  void run_backward() {
    engine_.set_sync(shared_generator_() % 3 > 0);
    std::vector<std::pair<int, Gradient>> late_gradients;
    for (int unit = 4; unit-- > 0;) {
      const bool is_unused = shared_generator_() % 4 == 0;
      visit_unit(unit, Purpose::kBackward, [&](int parameter) {
        if (is_unused || !get_parameters()[parameter].group) return;
        const unsigned sample = local_generator_() % 12;
        if (sample > 0) {
          engine_.add_gradient(parameter, copy_tensor(engine_.weight(parameter).values));
        }
        for (unsigned i = 9; i < sample; ++i) {
          late_gradients.emplace_back(parameter, copy_tensor(engine_.weight(parameter).values));
        }
      });
    }
    for (const auto& [parameter, gradient] : std::exchange(late_gradients, {})) {
      engine_.add_gradient(parameter, gradient);
    }
    engine_.end_backward();
  }

  // Each rank selects its own budgets, from none to one that holds all buffers.
  void resize_cache() {
    if (!engine_.get_config().offload.device_memory || engine_.get_backward_count() > 0) return;
    if (cache_generator_() % 3 == 0)
      engine_.set_device_memory(kKiB * (cache_generator_() % 6 * 50));
  }

  void toggle_retained_weight() {
    if (std::exchange(retained_weight_, std::nullopt)) return;
    visit_unit(3, Purpose::kAccess,
               [&](int parameter) { retained_weight_ = engine_.weight(parameter); });
  }

  void overwrite_weight(bool from_rank_zero) {
    const int parameter = shared_generator_() % 2 == 0 ? 0 : 7;
    const auto value =
        static_cast<float>(1 + shared_generator_() % 8 + (from_rank_zero ? engine_.rank() : 0));
    const auto fill_weight = [&](const Weight& weight) {
      trainer_.write_weight(weight, Values(weight.values.numel, value));
    };
    if (retained_weight_ && !from_rank_zero) return fill_weight(*retained_weight_);
    engine_.acquire(get_parameters()[parameter].unit, Purpose::kAccess);
    fill_weight(engine_.weight(parameter));
    if (from_rank_zero) engine_.broadcast_weights(get_parameters()[parameter].unit);
    record_snapshot(engine_.weight(parameter));
    engine_.release(get_parameters()[parameter].unit);
  }

  Trainer trainer_;
  Engine& engine_;
  std::mt19937 shared_generator_;  // Has the same seed on all ranks.
  std::mt19937 local_generator_;
  std::mt19937 cache_generator_;
  bool synchronous_;
  std::optional<Weight> retained_weight_;
  std::vector<Weight> snapshots_;
};

TEST_P(EngineOrdering, OverlapWithRandomDelaysIsBitwiseIdentical) {
  unsigned seed = 0;
  for (const int stage : {3, 1, 2, 0}) {
    for (const int world_size : {1, 2}) {
      const auto run_sequence = [&](const Config& config, bool synchronous) {
        std::vector<std::vector<Values>> snapshots_by_rank(world_size);
        run_on_ranks(world_size, [&](Resources resources) {
          const int rank = resources.group->get_rank();
          resources.io = std::make_unique<ReorderingBackend>();
          snapshots_by_rank[rank] =
              RandomCallSequence(config, std::move(resources), seed, synchronous).run();
        });
        return snapshots_by_rank;
      };
      for (int trial = 0; trial < 2; ++trial) {
        ++seed;
        Config config = make_config(stage, Tier::kDevice);
        config.loss_scale = {};
        config.offload.overlap = false;
        const auto expected = run_sequence(config, true);

        config.offload.overlap = true;
        for (const Tier tier : kTiers) {
          for (const Tier parameter_tier : kTiers) {
            if (parameter_tier != Tier::kDevice && stage < 3) continue;
            SCOPED_TRACE(fmt::format("seed {}, stage {}, {} ranks, tiers {} and {}", seed, stage,
                                     world_size, int(tier), int(parameter_tier)));
            config.offload.optimizer = tier;
            config.offload.parameters = parameter_tier;
            // The second trial spills gradients too.
            config.offload.host_memory =
                trial == 1 && tier == Tier::kNvme ? std::optional(kKiB * 494) : std::nullopt;
            EXPECT_TRUE(run_sequence(config, false) == expected);
            if (trial == 1 || (tier == Tier::kDevice && parameter_tier == Tier::kDevice)) continue;
            Config cached_config = config;
            cached_config.offload.device_memory = kKiB * (seed % 3 * 60);
            cached_config.offload.device_update_fraction = (seed + int(parameter_tier)) % 4 / 3.0;
            EXPECT_TRUE(run_sequence(cached_config, false) == expected) << "with a device cache";
          }
        }
      }
    }
  }
}

// With so few tiles, a staging buffer is free to prefetch a tile whose last write is still in
// flight.
TEST_P(EngineOrdering, PrefetchWaitsForPendingWrite) {
  const auto compute_exp_avg = [&](Tier tier) {
    Values master(100), exp_avg(100), exp_avg_sq(100);
    run_on_ranks(1, [&](Resources resources) {
      resources.io = std::make_unique<ReorderingBackend>();
      Config config = make_config(2, tier);
      config.loss_scale = {};
      Trainer trainer({.model = {{{"weight", {100}}}}}, config, std::move(resources));
      const Gradient ones = trainer.to_device(Values(100, 1), DType::kFloat32);
      for (int step = 0; step < 30; ++step) {
        trainer.get_engine().add_gradient(0, ones);
        trainer.get_engine().end_backward();
        trainer.get_engine().step();
      }
      trainer.get_engine().full_state(0, {master, exp_avg, exp_avg_sq});
    });
    return exp_avg;
  };
  EXPECT_EQ(compute_exp_avg(Tier::kNvme), compute_exp_avg(Tier::kDevice));
}

TEST_P(EngineOrdering, LateGradientDoesNotCorruptInFlightReduction) {
  run_on_ranks(2, [&](Resources resources) {
    Config config = make_config(1, Tier::kDevice);
    config.loss_scale = {};
    Trainer trainer({.model = {{{"weight", {1000}}}}}, config, std::move(resources));
    Engine& engine = trainer.get_engine();
    const Gradient ones = trainer.to_device(Values(1000, 1), DType::kFloat32);
    for (int micro_batch = 0; micro_batch < 20; ++micro_batch) {
      engine.set_sync(micro_batch % 2 == 1);
      for (int i = 0; i < 3; ++i) engine.add_gradient(0, ones);
      engine.end_backward();
    }
    Values gradient(1000);
    engine.full_grad(0, gradient);
    EXPECT_THAT(gradient, testing::Each(60));
  });
}

SHARDLINE_INSTANTIATE_DEVICE_TESTS(EngineOrdering);

}  // namespace
}  // namespace shardline::tests
