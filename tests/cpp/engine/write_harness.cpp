#include "tests/cpp/engine/write_harness.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <fstream>
#include <sstream>

#include "base/scalar.h"
#include "engine/checkpoint/format/safetensors.h"
#include "engine/plan/plan.h"
#include "engine/runtime/binding_services.h"

namespace shardline::tests {

Model make_write_model(DType dtype) {
  return {{{"embedding", {23'001}, dtype, 0},
           {"a.weight", {1500}, dtype, 1},
           {"a.bias", {5}, dtype, 1},
           {"b.frozen", {700}, dtype, 2, std::nullopt},
           {"b.norm", {11}, DType::kFloat32, 2},
           {"b.split", {2, 600}, dtype, 2, 0, false, Spread::kSplit},
           {"b.local", {1, 300}, dtype, 2, 0, false, Spread::kLocal}},
          {"root", "a", "b"}};
}

Values make_values(std::size_t numel, int seed) {
  Values values(numel);
  for (std::size_t i = 0; i < numel; ++i) {
    const auto value = static_cast<float>(1 + 0.5 * std::sin(seed + 0.37 * static_cast<double>(i)));
    values[i] = std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) | 1);
  }
  return values;
}

Values round_values(Values values, DType dtype) {
  for (float& value : values) {
    if (dtype == DType::kBFloat16) value = bf16_to_float(float_to_bf16(value));
    if (dtype == DType::kFloat16) value = fp16_to_float(float_to_fp16(value));
  }
  return values;
}

std::map<std::string, Values> read_export(const std::filesystem::path& directory) {
  std::ostringstream stream;
  stream << std::ifstream(directory / "model.safetensors").rdbuf();
  const std::string bytes = stream.str();
  std::uint64_t header_size = 0;
  std::memcpy(&header_size, bytes.data(), sizeof header_size);
  header_size += sizeof header_size;
  const auto header = checkpoint::SafetensorsHeader::parse(
      bytes.substr(0, header_size), Bytes(static_cast<std::int64_t>(bytes.size() - header_size)));
  std::map<std::string, Values> tensors;
  for (const checkpoint::TensorInfo& tensor : header.tensors) {
    Values& values = tensors[tensor.name] = Values(tensor.size() / size_of<float>());
    std::memcpy(values.data(), bytes.data() + header_size + tensor.offset.value(),
                tensor.size().value());
  }
  return tensors;
}

WriteHarness::WriteHarness(const Model& model, const Config& config, Resources resources)
    : engine(model, config, std::move(resources)) {}

void WriteHarness::initialize() {
  const Model& model = engine.get_model();
  for (int unit = 0; unit < std::ssize(model.units); ++unit) {
    std::vector<ConstTensorView> views;
    for (int parameter = 0; parameter < std::ssize(model.parameters); ++parameter) {
      if (model.parameters[parameter].unit != unit) continue;
      const bool is_local = model.parameters[parameter].spread == Spread::kLocal;
      const int source_rank_count =
          is_local
              ? runtime::get_group_info(engine, comm::ProcessGroupKind::kExpertParallel).world_size
              : 1;
      Values values = get_initial_values(parameter);
      if (engine.rank() >= source_rank_count) values.assign(values.size(), NAN);
      views.push_back(upload(values, DType::kFloat32));
    }
    engine.initialize(unit, views);
  }
}

Values WriteHarness::get_initial_values(int parameter) const {
  const Parameter& metadata = engine.get_model().parameters[parameter];
  const int owner_rank =
      metadata.spread == Spread::kLocal
          ? runtime::get_group_info(engine, comm::ProcessGroupKind::kExpertParallel).rank
          : 0;
  return make_values(plan::compute_numel(metadata.shape), parameter + 100 * owner_rank);
}

ConstTensorView WriteHarness::upload(const Values& values, DType dtype) {
  accelerator::Accelerator& device = engine.get_accelerator();
  const Bytes size = get_size_in_bytes(std::ssize(values), dtype);
  const accelerator::Buffer pinned = device.allocate_pinned(size, kDiskAlignment);
  if (dtype == DType::kFloat32) {
    std::ranges::copy(values, pinned.as<float>().begin());
  } else {
    std::ranges::transform(values, pinned.as<std::uint16_t>().begin(),
                           dtype == DType::kBFloat16 ? float_to_bf16 : float_to_fp16);
  }
  const ByteSpan bytes = buffers_.emplace_back(device.allocate(size)).get_bytes();
  device.get_current_stream().copy(pinned.get_bytes(), bytes);
  device.get_current_stream().synchronize();
  return {bytes.data(), std::ssize(values), dtype};
}

void WriteHarness::write(const Weight& weight, const Values& values) {
  engine.get_accelerator().get_current_stream().copy(
      upload(values, weight.values.dtype).get_bytes(), weight.values.get_bytes());
}

void WriteHarness::write(int parameter, const std::optional<Values>& values) {
  const int unit = engine.get_model().parameters[parameter].unit;
  engine.acquire(unit, Purpose::kAccess);
  if (values) write(engine.weight(parameter), *values);
  engine.release(unit);
}

Values WriteHarness::read(int parameter) {
  const int unit = engine.get_model().parameters[parameter].unit;
  engine.acquire(unit, Purpose::kAccess);
  const TensorView weight = engine.weight(parameter).values;
  accelerator::Accelerator& device = engine.get_accelerator();
  const accelerator::Buffer pinned =
      device.allocate_pinned(get_size_in_bytes(weight.numel, weight.dtype), kDiskAlignment);
  device.get_current_stream().copy(weight.get_bytes(), pinned.get_bytes());
  device.get_current_stream().synchronize();
  engine.release(unit);
  if (weight.dtype == DType::kFloat32) {
    return {pinned.as<float>().begin(), pinned.as<float>().end()};
  }
  Values values(weight.numel);
  std::ranges::transform(pinned.as<std::uint16_t>(), values.begin(),
                         weight.dtype == DType::kBFloat16 ? bf16_to_float : fp16_to_float);
  return values;
}

void WriteHarness::broadcast(int parameter) {
  const int unit = engine.get_model().parameters[parameter].unit;
  engine.acquire(unit, Purpose::kAccess);
  engine.broadcast_weights(unit);
  engine.release(unit);
}

void WriteHarness::run_backward(std::optional<int> unused_parameter) {
  const auto scale = static_cast<float>(engine.loss_scale());
  for (int parameter = 0; parameter < std::ssize(engine.get_model().parameters); ++parameter) {
    const Parameter& metadata = engine.get_model().parameters[parameter];
    if (!metadata.group || parameter == unused_parameter) continue;
    const Values gradient(plan::compute_numel(engine.get_local_shape(parameter)), scale);
    engine.add_gradient(parameter, {upload(gradient, metadata.dtype)});
  }
  engine.end_backward();
}

StepReport WriteHarness::run_step(double lr) {
  const Hyperparameters group = {.lr = lr, .weight_decay = 0};
  return engine.step({&group, 1});
}

Values WriteHarness::get_master(int parameter) {
  const Elements numel = plan::compute_numel(engine.get_model().parameters[parameter].shape);
  Values master(numel), exp_avg(numel), exp_avg_sq(numel);
  engine.full_state(parameter, {master, exp_avg, exp_avg_sq});
  return master;
}

void WriteTest::for_each_placement(int world_size, DType dtype,
                                   const std::function<void(WriteHarness&)>& body,
                                   int expert_parallel_size) const {
  std::vector<Config> configs = {make_config(0, Tier::kDevice),
                                 make_config(1, Tier::kDevice),
                                 make_config(2, Tier::kRam),
                                 make_config(2, Tier::kNvme),
                                 make_config(3, Tier::kDevice),
                                 make_config(3, Tier::kRam),
                                 make_config(3, Tier::kDevice, Tier::kRam),
                                 make_config(3, Tier::kNvme, Tier::kNvme)};
  configs[1].graphs = true;
  for (std::size_t index = 0; index < configs.size(); ++index) {
    if (world_size != 2 && index % 2 == 0) continue;
    configs[index].experts.parallel_size = expert_parallel_size;
    run_on_ranks(world_size, [&](Resources resources) {
      SCOPED_TRACE(fmt::format("config {}, {}, rank {} of {}", index, to_string(dtype),
                               resources.group->get_rank(), world_size));
      WriteHarness harness(make_write_model(dtype), configs[index], std::move(resources));
      body(harness);
    });
  }
}

bool WriteTest::defers_errors(const Engine& engine) {
  const config::Offload& offload = engine.get_config().offload;
  return !engine.get_accelerator().shares_host_memory() && offload.optimizer == Tier::kDevice &&
         offload.parameters == Tier::kDevice;
}

}  // namespace shardline::tests
