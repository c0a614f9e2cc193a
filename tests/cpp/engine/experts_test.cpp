// Four ranks route rows to four experts. The reference does not depend on process groups, so it is
// the same for every experts.parallel_size.
#include <cmath>
#include <numeric>

#include "engine/plan/plan.h"
#include "engine/runtime/binding_services.h"
#include "tests/cpp/engine/fixture.h"

namespace shardline::tests {
namespace {

using comm::ProcessGroupKind;

constexpr int kWorldSize = 4;
constexpr int kExpertCount = 4;
constexpr int kRowNumel = 7;

Parameter make_dense_parameter(const std::string& name, Elements numel, int unit) {
  return {.name = name, .shape = {numel}, .unit = unit};
}

Parameter make_expert_parameter(const std::string& name, Elements expert_numel, int unit,
                                Spread spread) {
  return {.name = name, .shape = {kExpertCount, expert_numel}, .unit = unit, .spread = spread};
}

// "a.up" spans buckets, and "a.bias" has fewer elements than its process group has ranks.
Workload make_two_layer_workload() {
  Workload workload = {
      {{make_dense_parameter("embedding", 4000, 0), make_dense_parameter("a.router", 30, 1),
        make_expert_parameter("a.up", 3500, 1, Spread::kSplit),
        make_expert_parameter("a.bias", 1, 1, Spread::kSplit),
        make_dense_parameter("a.norm", 11, 1),
        make_expert_parameter("b.frozen", 90, 2, Spread::kSplit),
        make_expert_parameter("b.local", 700, 2, Spread::kLocal),
        make_dense_parameter("head", 600, 0)},
       {"root", "a", "b"}},
      {1, 2}};
  workload.model.parameters[5].group.reset();
  return workload;
}

// In the second step experts 2 and 3 receive no rows, so some ranks receive none at all.
int get_row_count(int expert, int rank, int step) {
  return step == 1 && expert >= 2 ? 0 : (expert + 2 * rank + step) % 3;
}

float get_row_value(int expert, int rank, int micro_batch, int row, Elements column) {
  return std::cos(static_cast<float>(expert + 3 * rank + 5 * micro_batch + 7 * row + 11 * column));
}

// Returns the gradient of `rank` for element `i` of the unsharded `parameter`.
double compute_rank_gradient(const Workload& workload, int parameter, Elements i, float weight,
                             int step, int micro_batch, int rank) {
  const Parameter& metadata = workload.model.parameters[parameter];
  if (metadata.spread == Spread::kShared) {
    return workload.compute_gradient(weight, i, step, micro_batch, rank);
  }
  const auto expert = static_cast<int>(i / metadata.shape[1]);
  double sum = 0;
  for (int row = 0; row < get_row_count(expert, rank, step); ++row) {
    sum += get_row_value(expert, rank, micro_batch, row, i % kRowNumel) + 0.25 * weight;
  }
  return sum;
}

// AdamW in fp64. Every parameter has an entry, which is empty where it is frozen.
TrainingResult compute_expert_reference(const Workload& workload,
                                        const Hyperparameters& hyperparameters) {
  TrainingResult result = {.grad_norms = std::vector<double>(workload.backward_counts.size())};
  for (int parameter = 0; parameter < std::ssize(workload.model.parameters); ++parameter) {
    const Parameter& metadata = workload.model.parameters[parameter];
    for (auto* tensors : {&result.weights, &result.gradients, &result.exp_avgs}) {
      tensors->emplace_back();
    }
    for (Elements i = 0; i < plan::compute_numel(metadata.shape); ++i) {
      double weight = workload.get_initial_value(parameter, i), gradient = 0, exp_avg = 0,
             exp_avg_sq = 0;
      for (int step = 0; metadata.group && step < std::ssize(result.grad_norms); ++step) {
        gradient = 0;
        for (int k = 0; k < workload.backward_counts[step] * kWorldSize; ++k) {
          gradient += compute_rank_gradient(workload, parameter, i, float(weight), step,
                                            k / kWorldSize, k % kWorldSize) /
                      kWorldSize;
        }
        result.grad_norms[step] = std::hypot(result.grad_norms[step], gradient);
        exp_avg = std::lerp(gradient, exp_avg, hyperparameters.betas[0]);
        exp_avg_sq = std::lerp(gradient * gradient, exp_avg_sq, hyperparameters.betas[1]);
        const double denominator =
            std::sqrt(exp_avg_sq / (1 - std::pow(hyperparameters.betas[1], step + 1)));
        const double corrected_exp_avg =
            exp_avg / (1 - std::pow(hyperparameters.betas[0], step + 1));
        weight -= hyperparameters.lr * (hyperparameters.weight_decay * weight +
                                        corrected_exp_avg / (denominator + hyperparameters.eps));
      }
      result.weights[parameter].push_back(float(weight));
      if (!metadata.group) continue;
      result.gradients[parameter].push_back(float(gradient));
      result.exp_avgs[parameter].push_back(float(exp_avg));
    }
  }
  return result;
}

Workload partition_local_experts(Workload workload, int parallel_size) {
  for (Parameter& metadata : workload.model.parameters) {
    if (metadata.spread == Spread::kLocal) metadata.shape[0] /= parallel_size;
  }
  return workload;
}

TensorView get_mutable_view(const Gradient& tensor) {
  const ConstTensorView& view = tensor.values;
  return {const_cast<std::byte*>(view.get_bytes().data()), view.numel, view.dtype};
}

// One rank of a program that implements its own expert-parallel layer.
class ExpertTrainer : public Trainer {
 public:
  ExpertTrainer(const Workload& workload, const Config& config, Resources resources)
      : Trainer(partition_local_experts(workload, config.experts.parallel_size), config,
                std::move(resources)),
        full_workload_(workload),
        group_info_(runtime::get_group_info(get_engine(), ProcessGroupKind::kExpertParallel)),
        local_expert_count_(kExpertCount / group_info_.world_size) {}

  // The result has all experts of a Spread::kSplit parameter, and this rank's of a Spread::kLocal
  // one.
  TrainingResult run_expert_training() {
    const std::vector<Parameter>& parameters = get_engine().get_model().parameters;
    TrainingResult result;
    for (auto* tensors :
         {&result.gradients, &result.masters, &result.exp_avgs, &result.exp_avg_sqs}) {
      for (const Parameter& metadata : parameters) {
        tensors->emplace_back(metadata.group ? plan::compute_numel(metadata.shape) : 0);
      }
    }
    for (int step = 0; step < std::ssize(full_workload_.backward_counts); ++step) {
      for (int micro_batch = 0; micro_batch < full_workload_.backward_counts[step]; ++micro_batch) {
        get_engine().set_sync(micro_batch + 1 == full_workload_.backward_counts[step]);
        forward();
        run_expert_backward(step, micro_batch);
      }
      for (int parameter = 0; parameter < std::ssize(parameters); ++parameter) {
        if (parameters[parameter].group) {
          get_engine().full_grad(parameter, result.gradients[parameter]);
        }
      }
      result.grad_norms.push_back(get_engine().step().grad_norm());
    }
    for (int parameter = 0; parameter < std::ssize(parameters); ++parameter) {
      result.weights.push_back(gather_weight(parameter));
      if (!parameters[parameter].group) continue;
      result.step_counts.push_back(get_engine().full_state(
          parameter,
          {result.masters[parameter], result.exp_avgs[parameter], result.exp_avg_sqs[parameter]}));
    }
    return result;
  }

  Values gather_weight(int parameter) {
    const Parameter& metadata = get_engine().get_model().parameters[parameter];
    get_engine().acquire(metadata.unit, Purpose::kAccess);
    Values values = read_weight(parameter);
    if (full_workload_.model.parameters[parameter].spread == Spread::kSplit) {
      const Gradient full_tensor =
          to_device(Values(values.size() * group_info_.world_size, NAN), metadata.dtype);
      get_engine().gather_experts(parameter, get_mutable_view(full_tensor));
      values = read_weight({get_mutable_view(full_tensor)});
    }
    get_engine().release(metadata.unit);
    return values;
  }

 private:
  // Runs the all-to-all, and returns the received rows of each local expert.
  std::vector<Values> route_rows(int step, int micro_batch) {
    const int rank = get_engine().rank();
    std::vector<std::int64_t> counts;
    Values rows;
    for (int expert = 0; expert < kExpertCount; ++expert) {
      counts.push_back(get_row_count(expert, rank, step));
      for (int i = 0; i < counts.back() * kRowNumel; ++i) {
        rows.push_back(get_row_value(expert, rank, micro_batch, i / kRowNumel, i % kRowNumel));
      }
    }
    const std::vector<std::int64_t> received_counts =
        get_engine().exchange_counts("routing", counts);
    const auto get_offset = [](const std::vector<std::int64_t>& row_counts, int end_index) {
      return kRowNumel * std::reduce(row_counts.begin(), row_counts.begin() + end_index);
    };
    const auto get_peer_bytes = [&](const Gradient& tensor, const auto& row_counts, int peer) {
      const Elements start = get_offset(row_counts, peer * local_expert_count_);
      return get_mutable_view(tensor)
          .slice(start, get_offset(row_counts, (peer + 1) * local_expert_count_) - start)
          .get_bytes();
    };
    const Gradient sent = to_device(rows, DType::kFloat32);
    const Gradient received =
        to_device(Values(get_offset(received_counts, kExpertCount), NAN), DType::kFloat32);
    std::vector<comm::SendRecvBuffers> buffers(group_info_.world_size);
    for (int peer = 0; peer < group_info_.world_size; ++peer) {
      buffers[peer] = {get_peer_bytes(sent, counts, peer),
                       get_peer_bytes(received, received_counts, peer)};
    }
    get_engine().exchange("routing", buffers);

    rows = read_weight({get_mutable_view(received)});
    std::vector<Values> rows_by_expert(local_expert_count_);
    for (int k = 0; k < kExpertCount; ++k) {
      rows_by_expert[k % local_expert_count_].insert(
          rows_by_expert[k % local_expert_count_].end(),
          rows.begin() + get_offset(received_counts, k),
          rows.begin() + get_offset(received_counts, k + 1));
    }
    return rows_by_expert;
  }

  Values compute_local_gradient(int parameter, const std::vector<Values>& rows, int step,
                                int micro_batch) {
    const Parameter& metadata = full_workload_.model.parameters[parameter];
    const auto scale = static_cast<float>(get_engine().loss_scale());
    Values values = read_weight(parameter);
    for (Elements i = 0; i < std::ssize(values); ++i) {
      double sum = 0;
      if (metadata.spread == Spread::kShared) {
        sum = full_workload_.compute_gradient(values[i], i, step, micro_batch, get_engine().rank());
      } else {
        const Values& expert_rows = rows[i / metadata.shape[1]];
        const Elements column = (group_info_.rank * std::ssize(values) + i) % kRowNumel;
        for (Elements offset = column; offset < std::ssize(expert_rows); offset += kRowNumel) {
          sum += expert_rows[offset] + 0.25 * values[i];
        }
      }
      values[i] = float(sum) * scale;
    }
    return values;
  }

  // Adjacent ranks add gradients in opposite orders. A rank that receives no rows adds none for
  // Spread::kSplit parameters.
  void run_expert_backward(int step, int micro_batch) {
    const std::vector<Parameter>& parameters = full_workload_.model.parameters;
    const auto parameter_count = static_cast<int>(parameters.size());
    for (int unit = static_cast<int>(full_workload_.model.units.size()); unit-- > 0;) {
      get_engine().acquire(unit, Purpose::kBackward);
      const std::vector<Values> rows = route_rows(step, micro_batch);
      const bool has_no_rows = std::ranges::all_of(rows, &Values::empty);
      for (int k = 0; k < parameter_count; ++k) {
        const int parameter = get_engine().rank() % 2 == 0 ? parameter_count - 1 - k : k;
        if (parameters[parameter].unit != unit || !parameters[parameter].group) continue;
        if (has_no_rows && parameters[parameter].spread == Spread::kSplit) continue;
        get_engine().add_gradient(
            parameter, to_device(compute_local_gradient(parameter, rows, step, micro_batch),
                                 parameters[parameter].dtype));
      }
      get_engine().release(unit);
    }
    get_engine().end_backward();
  }

  Workload full_workload_;
  comm::GroupInfo group_info_;
  int local_expert_count_;
};

// For a Spread::kLocal parameter, `actual` has only the experts of `rank`.
void expect_experts_close(const std::vector<Values>& actual, const std::vector<Values>& expected,
                          int rank) {
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t parameter = 0; parameter < actual.size(); ++parameter) {
    ASSERT_EQ(actual[parameter].empty(), expected[parameter].empty());
    for (std::size_t i = 0; i < actual[parameter].size(); ++i) {
      ASSERT_NEAR(
          actual[parameter][i],
          expected[parameter][(rank * actual[parameter].size() + i) % expected[parameter].size()],
          2e-6)
          << "tensor " << parameter << ", element " << i << ", rank " << rank;
    }
  }
}

class EngineExperts : public EngineTest {
 protected:
  // A large eps prevents Adam from amplifying the rounding error of gradients near zero.
  Config make_expert_config(int parallel_size, int stage, Tier tier = Tier::kDevice) const {
    Config config = make_config(stage, tier, stage == 3 ? tier : Tier::kDevice);
    config.optimizer.defaults.eps = 1e-2;
    config.experts.parallel_size = parallel_size;
    return config;
  }

  std::vector<TrainingResult> train_on_all_ranks(const Workload& workload,
                                                 const Config& config) const {
    std::vector<TrainingResult> results(kWorldSize);
    run_on_ranks(kWorldSize, [&](Resources resources) {
      const int rank = resources.group->get_rank();
      results[rank] = ExpertTrainer(workload, config, std::move(resources)).run_expert_training();
    });
    return results;
  }

  std::vector<TrainingResult> train_and_compare_with_reference(const Workload& workload,
                                                               const Config& config) const {
    SCOPED_TRACE(
        fmt::format("parallel_size {}, stage {}", config.experts.parallel_size, config.zero.stage));
    const TrainingResult expected = compute_expert_reference(workload, config.optimizer.defaults);
    std::vector<TrainingResult> results = train_on_all_ranks(workload, config);
    for (int rank = 0; rank < kWorldSize; ++rank) {
      const TrainingResult& actual = results[rank];
      EXPECT_TRUE(actual == results[rank % config.experts.parallel_size]) << "rank " << rank;
      EXPECT_EQ(actual.grad_norms, results[0].grad_norms);
      EXPECT_THAT(actual.step_counts, testing::Each(std::ssize(expected.grad_norms)));
      for (std::size_t step = 0; step < expected.grad_norms.size(); ++step) {
        EXPECT_NEAR(actual.grad_norms[step] / expected.grad_norms[step], 1, 1e-6);
      }
      expect_experts_close(actual.gradients, expected.gradients, rank);
      expect_experts_close(actual.exp_avgs, expected.exp_avgs, rank);
      expect_experts_close(actual.weights, expected.weights, rank);
    }
    return results;
  }
};

TEST_P(EngineExperts, MatchesReferenceAtEverySizeAndStageAndOffloadIsBitwiseIdentical) {
  for (const int parallel_size : {1, 2, 4}) {
    for (const int stage : {0, 1, 2, 3}) {
      const auto results = train_and_compare_with_reference(
          make_two_layer_workload(), make_expert_config(parallel_size, stage));
      if (parallel_size != (stage % 2 == 0 ? 4 : 2)) continue;
      const Tier tier = stage < 2 ? Tier::kRam : Tier::kNvme;
      EXPECT_TRUE(train_on_all_ranks(make_two_layer_workload(),
                                     make_expert_config(parallel_size, stage, tier)) == results)
          << "parallel_size " << parallel_size << ", stage " << stage;
    }
  }
}

TEST_P(EngineExperts, OwnerIndexIsNeverUsedInAnotherProcessGroup) {
  Workload workload = {{{make_dense_parameter("before", 900, 0),
                         make_expert_parameter("experts", 300, 0, Spread::kSplit),
                         make_dense_parameter("after", 900, 0)}},
                       {1}};
  for (const bool dense_in_middle : {false, true}) {
    if (dense_in_middle) {
      workload.model.parameters = {make_expert_parameter("before", 300, 0, Spread::kSplit),
                                   make_dense_parameter("dense", 900, 0),
                                   make_expert_parameter("after", 300, 0, Spread::kLocal)};
    }
    for (const int parallel_size : {4, 2}) {
      Config config = make_expert_config(parallel_size, 2);
      config.reducer.bucket_size = kMiB;  // Large enough for all parameters.
      train_and_compare_with_reference(workload, config);
    }
  }
}

// Each rank's loss has slope 1 in every weight, so the rank that owns an expert adds 1 for each
// rank of its expert-parallel group.
TEST_P(EngineExperts, DividesGradientsByWorldSizeAndCountsEachExpertOnceInNorm) {
  const Workload workload = {{{make_dense_parameter("dense", 100, 0),
                               make_expert_parameter("split", 50, 0, Spread::kSplit),
                               make_expert_parameter("local", 25, 0, Spread::kLocal)}}};
  for (const int parallel_size : {1, 2, 4}) {
    for (const int stage : {0, 2}) {
      Config config = make_expert_config(parallel_size, stage);
      config.precision = DType::kBFloat16;
      config.loss_scale = {};
      run_on_ranks(kWorldSize, [&](Resources resources) {
        ExpertTrainer trainer(workload, config, std::move(resources));
        Engine& engine = trainer.get_engine();
        for (const int parameter : {0, 1, 2}) {
          const Values local_gradient(plan::compute_numel(engine.get_local_shape(parameter)),
                                      parameter == 0 ? 1 : float(parallel_size));
          engine.add_gradient(parameter, trainer.to_device(local_gradient, DType::kBFloat16));
        }
        engine.end_backward();
        for (const int parameter : {0, 1, 2}) {
          Values gradient(plan::compute_numel(engine.get_model().parameters[parameter].shape));
          engine.full_grad(parameter, gradient);
          EXPECT_THAT(gradient, testing::Each(1))
              << "parallel_size " << parallel_size << ", tensor " << parameter;
        }
        EXPECT_EQ(engine.step().grad_norm(), 20) << "parallel_size " << parallel_size;
      });
    }
  }
}

TEST_P(EngineExperts, ScatterAndBroadcastUpdateEveryExpertParallelGroup) {
  constexpr int kUpProjection = 2;
  const Workload workload = make_two_layer_workload();
  Values values(plan::compute_numel(workload.model.parameters[kUpProjection].shape));
  std::iota(values.begin(), values.end(), 0);
  for (const int parallel_size : {1, 2, 4}) {
    run_on_ranks(kWorldSize, [&](Resources resources) {
      ExpertTrainer trainer(
          workload, make_expert_config(parallel_size, parallel_size == 2 ? 3 : 1, Tier::kNvme),
          std::move(resources));
      Engine& engine = trainer.get_engine();
      const Values input = engine.rank() == 0 ? values : Values(values.size(), NAN);
      engine.acquire(1, Purpose::kAccess);
      engine.scatter_experts(kUpProjection, trainer.to_device(input, DType::kFloat32).values);
      engine.broadcast_weights(1);
      engine.release(1);
      EXPECT_TRUE(trainer.gather_weight(kUpProjection) == values)
          << "parallel_size " << parallel_size;
    });
  }
}

TEST_P(EngineExperts, RejectsMalformedCallsWithoutChangingState) {
  run_on_ranks(2, [&](Resources resources) {
    ExpertTrainer trainer(make_two_layer_workload(), make_expert_config(2, 3),
                          std::move(resources));
    Engine& engine = trainer.get_engine();
    const Gradient four_elements = trainer.to_device(Values(4), DType::kFloat32);
    const TensorView view = get_mutable_view(four_elements);
    EXPECT_THAT([&] { engine.gather_experts(3, view); }, throws_with_message<UsageError>("'a'"));
    engine.acquire(1, Purpose::kAccess);
    EXPECT_THAT([&] { engine.gather_experts(2, view); }, throws_with_message<UsageError>("'a.up'"));
    EXPECT_THAT([&] { engine.scatter_experts(4, view); },
                throws_with_message<UsageError>("'a.norm'"));
    const TensorView fp16_view = {view.data, view.numel, DType::kFloat16};
    EXPECT_THAT([&] { engine.gather_experts(3, fp16_view); },
                throws_with_message<UsageError>("'a.bias'"));
    engine.release(1);

    const std::vector<std::int64_t> counts = {1, 2, 3};
    EXPECT_THAT([&] { engine.exchange_counts("x", counts); },
                throws_with_message<UsageError>("counts.size() (3)"));
    const std::vector<comm::SendRecvBuffers> mismatched_buffers(2, {.send = view.get_bytes()});
    EXPECT_THAT([&] { engine.exchange("x", {}); }, throws_with_message<UsageError>("2 ranks"));
    EXPECT_THAT([&] { engine.exchange("x", mismatched_buffers); },
                throws_with_message<UsageError>("this rank's entry must be equal"));
    EXPECT_THAT(trainer.run_expert_training().step_counts, testing::Each(2));
  });
}

TEST_P(EngineExperts, MismatchedExchangeLabelsThrowCommError) {
  run_on_ranks(2, [&](Resources resources) {
    ExpertTrainer trainer(make_two_layer_workload(), make_expert_config(2, 2),
                          std::move(resources));
    Engine& engine = trainer.get_engine();
    const auto exchange_with_different_labels = [&] {
      engine.exchange(fmt::format("in layer {}", engine.rank()),
                      std::vector<comm::SendRecvBuffers>(2));
      engine.synchronize();
    };
    EXPECT_THROW(exchange_with_different_labels(), CommError);
  });
}

SHARDLINE_INSTANTIATE_DEVICE_TESTS(EngineExperts);

}  // namespace
}  // namespace shardline::tests
