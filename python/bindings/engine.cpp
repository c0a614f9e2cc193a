#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "engine/runtime/binding_services.h"
#include "python/bindings/handle.h"

namespace shardline::python {
namespace {

using namespace nb::literals;

template <class Result, class... Args>
auto wrap_method(Result (Engine::*method)(Args...)) {
  return [method](EngineHandle& self, Args... args) {
    return self.run([&](Engine& engine) { return (engine.*method)(args...); });
  };
}

template <class Result>
auto wrap_getter(Result (Engine::*method)() const) {
  return [method](EngineHandle& self) { return self.run(std::mem_fn(method)); };
}

auto wrap_group_getter(comm::ProcessGroupKind kind, int comm::GroupInfo::*field) {
  return [kind, field](EngineHandle& self) {
    return self.run([&](Engine& engine) { return runtime::get_group_info(engine, kind).*field; });
  };
}

// For a parameter that is to remain uninitialized, `initial_values` has its numel instead of an
// array.
void initialize_unit(EngineHandle& self, int unit,
                     const std::vector<std::variant<Elements, Array>>& initial_values) {
  std::vector<ConstTensorView> values;
  for (const auto& value : initial_values) {
    const Array* array = std::get_if<Array>(&value);
    values.push_back(array != nullptr ? self.to_device_view(*array)
                                      : TensorView{nullptr, std::get<Elements>(value)});
  }
  self.run([&](Engine& engine) { engine.initialize(unit, values); });
}

// Returns the dtype of `parameter`, and its shape with only this rank's experts.
std::pair<DType, std::vector<std::int64_t>> get_local_metadata(EngineHandle& self, int parameter) {
  return self.run([&](Engine& engine) {
    const std::span shape = engine.get_local_shape(parameter);
    return std::pair(engine.get_model().parameters[parameter].dtype,
                     std::vector(shape.begin(), shape.end()));
  });
}

void exchange_tensors(EngineHandle& self, const std::string& label, const std::vector<Array>& sent,
                      const std::vector<Array>& received) {
  std::vector<comm::SendRecvBuffers> peer_buffers(sent.size());
  for (std::size_t i = 0; i < sent.size(); ++i) {
    peer_buffers[i] = {self.to_device_bytes(sent[i]), self.to_device_bytes(received.at(i))};
  }
  self.run([&](Engine& engine) { engine.exchange(label, peer_buffers); });
}

template <class View>
auto wrap_tensor_method(void (Engine::*method)(int, View)) {
  return [method](EngineHandle& self, int parameter, const Array& array) {
    const TensorView values = self.to_device_view(array);
    self.run([&](Engine& engine) { (engine.*method)(parameter, values); });
  };
}

nb::list get_weights(EngineHandle& self, const std::vector<int>& parameters) {
  std::vector<std::pair<Weight, std::span<const std::int64_t>>> weights;
  self.run([&](Engine& engine) {
    for (const int parameter : parameters) {
      weights.emplace_back(engine.weight(parameter), engine.get_local_shape(parameter));
    }
  });
  nb::list tensors;
  for (auto& [weight, shape] : weights) {
    tensors.append(to_torch(std::move(weight), shape, self.get_gpu_index()));
  }
  return tensors;
}

// Warnings are issued after the step is complete, because a filter may turn them into exceptions.
StepReport run_step(EngineHandle& self, const std::vector<Hyperparameters>& groups) {
  std::vector<std::string> warnings;
  StepReport report = self.run([&](Engine& engine) {
    StepReport result = engine.step(groups);
    warnings = self.take_warnings();
    return result;
  });
  for (const std::string& message : warnings) {
    if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) != 0) throw nb::python_error();
  }
  return report;
}

nb::dict get_stats(EngineHandle& self) {
  const Stats stats = self.run(std::mem_fn(&Engine::stats));
  nb::dict result;
  result["steps"] = stats.steps;
  result["skipped_steps"] = stats.skipped_steps;
  result["device_bytes"] = stats.device_memory.value();
  result["ram_bytes"] = stats.ram.value();
  result["disk_bytes"] = stats.disk.value();
  result["device_cache_bytes"] = stats.device_cache.value();
  result["device_update_fraction"] = stats.device_update_fraction;
  result["to_device_bytes"] = stats.to_device.value();
  result["from_device_bytes"] = stats.from_device.value();
  result["disk_read_bytes"] = stats.disk_read.value();
  result["disk_written_bytes"] = stats.disk_written.value();
  result["sent_bytes"] = stats.sent.value();
  result["disk_stall_seconds"] = stats.stalled_on_disk.count();
  result["network_stall_seconds"] = stats.stalled_on_network.count();
  result["update_stall_seconds"] = stats.stalled_on_update.count();
  result["gathered_units"] = stats.gathered_units;
  result["threads"] = stats.threads;
  result["simd"] = stats.simd;
  result["collectives"] = stats.collectives;
  result["io"] = stats.io ? nb::cast(config::to_string(*stats.io)) : nb::none();
  result["direct_io"] = stats.direct_io;
  return result;
}

void bind_model(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("FLOAT32", DType::kFloat32)
      .value("BFLOAT16", DType::kBFloat16)
      .value("FLOAT16", DType::kFloat16);
  nb::enum_<Purpose>(module, "Purpose")
      .value("FORWARD", Purpose::kForward)
      .value("BACKWARD", Purpose::kBackward)
      .value("ACCESS", Purpose::kAccess);
  nb::enum_<Spread>(module, "Spread")
      .value("SHARED", Spread::kShared)
      .value("SPLIT", Spread::kSplit)
      .value("LOCAL", Spread::kLocal);
  nb::class_<Parameter>(module, "Parameter")
      .def(nb::init<std::string, std::vector<std::int64_t>, DType, int, std::optional<int>, bool,
                    Spread>(),
           "name"_a, "shape"_a, "dtype"_a, "unit"_a, "group"_a.none(), "keeps_dtype"_a, "spread"_a);
  nb::class_<Model>(module, "Model")
      .def(nb::init<std::vector<Parameter>, std::vector<std::string>>());
}

void bind_report(nb::module_& module) {
  nb::class_<StepReport>(module, "StepReport", "The result of an optimizer step.")
      .def_prop_ro("grad_norm", &StepReport::grad_norm,
                   "The global gradient norm, before clipping.")
      .def_prop_ro("lr", &StepReport::lr, "The scheduled learning rate of the first group.")
      .def_prop_ro("loss_scale", &StepReport::loss_scale,
                   "The loss scale of this step's gradients.")
      .def_prop_ro("skipped", &StepReport::skipped,
                   "Whether the update was skipped because a gradient was not finite.")
      .def("__repr__", [](const StepReport& report) {
        return fmt::format("StepReport(grad_norm={:.6g}, lr={:.6g}, loss_scale={:g}, skipped={})",
                           report.grad_norm(), report.lr(), report.loss_scale(),
                           report.skipped() ? "True" : "False");
      });
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_model(module);
  bind_report(module);
  nb::class_<GpuContext>(module, "GpuContext").def(nb::init<int, nb::object, nb::object>());
  nb::class_<EngineHandle> engine_class(module, "Engine");
  bind_checkpoints(module, engine_class);
  engine_class
      .def(nb::init<Model, const config::ParsedConfig&, std::shared_ptr<comm::ProcessGroup>,
                    std::optional<GpuContext>>(),
           "model"_a, "config"_a, "group"_a, "gpu"_a.none())
      .def("rank", wrap_getter(&Engine::rank))
      .def("world_size", wrap_getter(&Engine::ranks))
      .def("initialize", initialize_unit, "unit"_a, "values"_a.noconvert())
      .def("initialize_parameter", wrap_tensor_method(&Engine::initialize_parameter), "parameter"_a,
           "values"_a.noconvert())
      .def(
          "broadcast",
          [](EngineHandle& self, const std::string& name, const Array& array) {
            self.run([&](Engine& engine) {
              runtime::broadcast_bytes(engine, name, to_byte_span(array));
            });
          },
          "name"_a, "data"_a.noconvert())
      .def("all_reduce_max",
           [](EngineHandle& self, const std::string& label,
              const std::vector<std::uint8_t>& values) {
             return self.run(
                 [&](Engine& engine) { return runtime::all_reduce_max(engine, label, values); });
           })
      .def("acquire", wrap_method(&Engine::acquire))
      .def("release", wrap_method(&Engine::release))
      .def("end_unit_backward", wrap_method(&Engine::end_unit_backward), "unit"_a)
      .def("get_local_metadata", get_local_metadata)
      .def("get_expert_parallel_rank",
           wrap_group_getter(comm::ProcessGroupKind::kExpertParallel, &comm::GroupInfo::rank))
      .def("get_expert_parallel_size",
           wrap_group_getter(comm::ProcessGroupKind::kExpertParallel, &comm::GroupInfo::world_size))
      .def("get_expert_data_parallel_rank",
           wrap_group_getter(comm::ProcessGroupKind::kExpertDataParallel, &comm::GroupInfo::rank))
      .def("gather_experts", wrap_tensor_method(&Engine::gather_experts), "parameter"_a,
           "full_tensor"_a.noconvert())
      .def("scatter_experts", wrap_tensor_method(&Engine::scatter_experts), "parameter"_a,
           "full_tensor"_a.noconvert())
      .def("exchange_counts", wrap_method(&Engine::exchange_counts))
      .def("exchange", exchange_tensors, "label"_a, "sent"_a.noconvert(), "received"_a.noconvert())
      .def("register_comm_hook", register_comm_hook)
      .def("get_weights", get_weights)
      .def("broadcast_weights", wrap_method(&Engine::broadcast_weights))
      .def("mark_written",
           [](EngineHandle& self, const std::vector<int>& parameters) {
             self.run([&](Engine& engine) { engine.mark_written(parameters); });
           })
      .def("verify_replicas", wrap_method(&Engine::verify_replicas))
      .def("uses_loss_scaling", wrap_getter(&Engine::uses_loss_scaling))
      .def("loss_scale", wrap_method(&Engine::loss_scale))
      .def("set_sync", wrap_method(&Engine::set_sync))
      .def(
          "add_gradient",
          [](EngineHandle& self, int parameter, const Array& array) {
            const ConstTensorView values = self.to_device_view(array);
            const auto retained_array = std::make_shared<Array>(array);
            self.run([&](Engine& engine) {
              engine.add_gradient(parameter, {values, self.borrow_array(retained_array)});
            });
          },
          "parameter"_a, "gradient"_a.noconvert())
      .def("end_backward", wrap_method(&Engine::end_backward))
      .def("abort_backward",
           [](EngineHandle& self) {
             self.run(std::mem_fn(&Engine::abort_backward), /*is_cleanup=*/true);
           })
      .def("discard_gradients", wrap_method(&Engine::discard_gradients))
      .def("average_gradient", wrap_tensor_method(&Engine::average_gradient), "parameter"_a,
           "gradient"_a.noconvert())
      .def("step", run_step)
      .def(
          "full_grad",
          [](EngineHandle& self, int parameter, const Array& out) {
            self.run([&](Engine& engine) { engine.full_grad(parameter, to_float_span(out)); });
          },
          "parameter"_a, "out"_a.noconvert())
      .def(
          "full_state",
          [](EngineHandle& self, int parameter, const Array& master, const Array& exp_avg,
             const Array& exp_avg_sq) {
            const FullState out = {to_float_span(master), to_float_span(exp_avg),
                                   to_float_span(exp_avg_sq)};
            return self.run([&](Engine& engine) { return engine.full_state(parameter, out); });
          },
          "parameter"_a, "master"_a.noconvert(), "exp_avg"_a.noconvert(),
          "exp_avg_sq"_a.noconvert())
      .def("set_device_memory",
           [](EngineHandle& self, const std::string& budget) {
             const config::MemoryBudget parsed_budget = config::parse_device_memory(budget);
             self.run([&](Engine& engine) { engine.set_device_memory(parsed_budget); });
           })
      .def("synchronize", wrap_method(&Engine::synchronize))
      .def("stats", get_stats)
      .def("close", &EngineHandle::close);
}

}  // namespace shardline::python
