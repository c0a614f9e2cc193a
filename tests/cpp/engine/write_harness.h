#pragma once

#include <map>

#include "tests/cpp/engine/fixture.h"

namespace shardline::tests {

// Indices in WriteHarness's model. The last two are ordinary parameters if experts.parallel_size
// is 1.
enum ParameterIndex : std::uint8_t { kEmbedding, kWeight, kBias, kFrozen, kNorm, kSplit, kLocal };

// kEmbedding spans buckets, tiles and staging chunks. kNorm is fp32, and the others are `dtype`.
Model make_write_model(DType dtype);

// Returns values that no 16-bit dtype represents exactly, and that are not rounding ties.
Values make_values(std::size_t numel, int seed);
Values round_values(Values values, DType dtype);

// Returns the tensors of the fp32 export in `directory`, by name.
std::map<std::string, Values> read_export(const std::filesystem::path& directory);

// One rank's engine, with blocking access to its weights from the host.
class WriteHarness {
 public:
  WriteHarness(const Model& model, const Config& config, Resources resources);
  ~WriteHarness() { engine.get_accelerator().get_current_stream().synchronize_noexcept(); }

  // Initializes all units from get_initial_values() in fp32. Ranks whose values must be ignored
  // pass NaN.
  void initialize();
  Values get_initial_values(int parameter) const;

  ConstTensorView upload(const Values& values, DType dtype);
  void write(const Weight& weight, const Values& values);
  // These three acquire and release the unit, so at stage 3 all ranks call them.
  void write(int parameter, const std::optional<Values>& values);
  Values read(int parameter);
  void broadcast(int parameter);

  // Adds a gradient of ones for each trainable parameter but `unused_parameter`.
  void run_backward(std::optional<int> unused_parameter = {});
  // With the default `lr` the update reads and stores each master without changing it.
  StepReport run_step(double lr = 0);
  Values get_master(int parameter);

 private:
  std::vector<accelerator::Buffer> buffers_;  // Outlives `engine`.

 public:
  Engine engine;
};

class WriteTest : public EngineTest {
 protected:
  // Runs `body` at every stage, and with every tier for the state and for the weights. To save
  // time, a `world_size` other than 2 gets half of those configs.
  void for_each_placement(int world_size, DType dtype,
                          const std::function<void(WriteHarness&)>& body,
                          int expert_parallel_size = 1) const;

  // Whether step() reports a replica mismatch only in the next call.
  static bool defers_errors(const Engine& engine);
};

}  // namespace shardline::tests
