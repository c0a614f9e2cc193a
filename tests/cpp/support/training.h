#pragma once

#include <vector>

#include "engine/engine.h"
#include "tests/cpp/support/devices.h"

// Training with synthetic gradients: each is a deterministic function of the current weight, the
// rank, the step and the micro-batch. A stale weight therefore changes all later results.
namespace shardline::tests {

using Values = std::vector<float>;

struct Workload {
  Model model;
  std::vector<int> backward_counts = {1, 3, 2};  // The number of micro-batches in each step.

  float get_initial_value(int parameter, Elements index) const;
  // Parameter 1 is unused in the second step, and parameter 2 is never used on rank 0.
  bool is_parameter_used(int parameter, int step, int rank) const;
  float compute_gradient(float weight, Elements index, int step, int micro_batch, int rank) const;
};

// Four units, with a frozen, an empty and a scalar parameter, an fp32 one among those of `dtype`,
// and one that spans buckets and tiles.
Workload make_workload(DType dtype);

struct TrainingResult {
  std::vector<double> grad_norms;  // By step.
  // By parameter. `gradients` are the last step's.
  std::vector<Values> weights, gradients, masters, exp_avgs, exp_avg_sqs;
  std::vector<std::int64_t> step_counts;

  bool operator==(const TrainingResult&) const = default;
};

// Computes the expected result of Trainer::run() in fp64, rounding where the engine is documented
// to round.
TrainingResult compute_reference_result(const Workload& workload, const Config& config,
                                        int world_size);

// Drives one rank's engine as a C++ program would, with all tensors in device memory.
class Trainer {
 public:
  Trainer(Workload workload, const Config& config, Resources resources);

  Engine& get_engine() { return engine_; }

  void forward();
  void backward(int step, int micro_batch);
  TrainingResult run();

  // The unit of `parameter` must be acquired.
  Values read_weight(int parameter) { return read_weight(engine_.weight(parameter)); }
  Values read_weight(const Weight& weight);
  // Reads the weights of `unit` on the device, as a forward pass does, without blocking the host.
  void read_unit_on_device(int unit);
  void write_weight(const Weight& weight, const Values& values);
  Gradient to_device(const Values& values, DType dtype);

 private:
  std::vector<int> get_unit_parameters(int unit) const;

  Workload workload_;
  // A separate instance, so that the engine's stats exclude the trainer's allocations. Both
  // accelerators have the same current stream.
  std::shared_ptr<accelerator::Accelerator> accelerator_;
  // Freed after the current stream has been synchronized.
  std::shared_ptr<std::vector<accelerator::Buffer>> deferred_buffers_;
  Engine engine_;
};

}  // namespace shardline::tests
