// Fits a small network to a curve, on any number of ranks and with no Python:
//
//   make build
//   export SHARDLINE_RENDEZVOUS=$(mktemp -d) WORLD_SIZE=2
//   RANK=1 build/examples/train_mlp configs/zero3-nvme.yaml &
//   RANK=0 build/examples/train_mlp configs/zero3-nvme.yaml
//
// Under mpirun or srun only SHARDLINE_RENDEZVOUS is needed.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "engine/engine.h"

namespace {

using shardline::Engine;
using shardline::Purpose;
using Vector = std::vector<float>;

constexpr int kBatch = 32;
constexpr int kSteps = 400;

// y = W x + b, through tanh in all layers but the last. Each layer is a unit with one parameter:
// a row for each output, with the bias at its end.
struct Layer {
  int index;
  int inputs;
  int outputs;
  bool squashes;

  int row() const { return inputs + 1; }

  Vector forward(Engine& engine, const Vector& x) const {
    engine.acquire(index, Purpose::kForward);
    Vector y(kBatch * outputs);
    const float* w = engine.weight(index).values.as<float>();
    for (int n = 0; n < kBatch; ++n) {
      for (int o = 0; o < outputs; ++o) {
        float sum = w[o * row() + inputs];
        for (int i = 0; i < inputs; ++i) sum += w[o * row() + i] * x[n * inputs + i];
        y[n * outputs + o] = squashes ? std::tanh(sum) : sum;
      }
    }
    engine.release(index);
    return y;
  }

  Vector backward(Engine& engine, const Vector& x, const Vector& y, const Vector& dy) const {
    engine.acquire(index, Purpose::kBackward);
    Vector dx(x.size());
    const auto dw = std::make_shared<Vector>(outputs * row());
    const float* w = engine.weight(index).values.as<float>();
    for (int n = 0; n < kBatch; ++n) {
      for (int o = 0; o < outputs; ++o) {
        const float out = y[n * outputs + o];
        const float delta = dy[n * outputs + o] * (squashes ? 1 - out * out : 1);
        (*dw)[o * row() + inputs] += delta;
        for (int i = 0; i < inputs; ++i) {
          (*dw)[o * row() + i] += delta * x[n * inputs + i];
          dx[n * inputs + i] += delta * w[o * row() + i];
        }
      }
    }
    // The engine keeps the gradient alive while it is reduced in the background.
    engine.add_gradient(index, {shardline::const_view_of(*dw), dw});
    engine.release(index);
    return dx;
  }
};

void train(shardline::Config config) {
  const std::vector<Layer> layers = {{0, 1, 64, true}, {1, 64, 64, true}, {2, 64, 1, false}};
  shardline::Model model = {.units = {"input", "hidden", "output"}};
  for (const Layer& layer : layers) {
    model.parameters.push_back({.name = model.units[layer.index] + ".weight",
                                .shape = {layer.outputs, layer.row()},
                                .unit = layer.index});
  }
  if (config.precision.value_or(shardline::DType::kFloat32) != shardline::DType::kFloat32) {
    throw shardline::ConfigError("This example computes in fp32. Set precision to auto.");
  }
  config.optimizer.defaults.lr = 1e-2;  // The shipped configs are meant for fine-tuning.
  Engine engine(model, config);

  std::mt19937 random(engine.rank());  // Each rank draws its own data. Rank 0's weights win.
  for (const Layer& layer : layers) {
    Vector weights(layer.outputs * layer.row());
    std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(layer.inputs)));
    std::ranges::generate(weights, [&] { return normal(random); });
    const shardline::ConstTensorView view = shardline::const_view_of(weights);
    engine.initialize(layer.index, {&view, 1});
  }

  for (int step = 0; step <= kSteps; ++step) {
    std::vector<Vector> values = {Vector(kBatch)};
    std::ranges::generate(values[0],
                          [&] { return std::uniform_real_distribution(-2.F, 2.F)(random); });
    for (const Layer& layer : layers) values.push_back(layer.forward(engine, values.back()));

    float loss = 0;
    Vector gradient(kBatch);
    for (int n = 0; n < kBatch; ++n) {
      const float error = values.back()[n] - std::sin(2 * values[0][n]);
      loss += error * error / kBatch;
      gradient[n] = static_cast<float>(engine.loss_scale()) * 2 * error / kBatch;
    }
    for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) {
      gradient = layer->backward(engine, values[layer->index], values[layer->index + 1], gradient);
    }
    engine.end_backward();

    const shardline::StepReport report = engine.step();
    if (engine.rank() == 0 && step % 100 == 0) {
      std::printf("step %3d on %d ranks: loss %.5f, gradient norm %.4f\n", step, engine.ranks(),
                  loss, report.grad_norm());
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  train(argc > 1 ? shardline::config::load(argv[1]) : shardline::Config());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
