#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "comm/device_mesh.h"
#include "comm/gloo/group.h"
#include "comm/rendezvous/environment.h"
#include "engine/engine.h"
#include "python/bindings/bindings.h"

namespace shardline::python {
namespace {

// Adapts a Python object with set(key, bytes) and get(key), which enforces the timeout itself.
class PythonStore final : public comm::Store {
 public:
  explicit PythonStore(nb::handle store) : store_(store) {}

  void set(const std::string& key, const std::string& value) override {
    const nb::gil_scoped_acquire gil;
    store_.attr("set")(key.c_str(), nb::bytes(value.data(), value.size()));
  }

  std::string get(const std::string& key, comm::Timeout /*timeout*/) override {
    const nb::gil_scoped_acquire gil;
    const nb::bytes value(store_.attr("get")(key.c_str()));
    return {value.c_str(), value.size()};
  }

 private:
  nb::handle store_;
};

void bind_errors(nb::module_& module) {
  const nb::exception<Error> base(module, "Error", PyExc_RuntimeError);
  const auto make_bases = [&](PyObject* builtin) {
    return nb::make_tuple(base, nb::handle(builtin));
  };
  const nb::exception<ConfigError> config(module, "ConfigError", make_bases(PyExc_ValueError));
  const nb::exception<UsageError> usage(module, "UsageError", base);
  const nb::exception<SkippedStepsError> skipped_steps(module, "SkippedStepsError", usage);
  const nb::exception<IoError> io(module, "IoError", make_bases(PyExc_OSError));
  const nb::exception<CheckpointError> checkpoint(module, "CheckpointError", io);
  const nb::exception<CommError> comm(module, "CommError", base);
}

auto create_group_lister(comm::ProcessGroupKind kind) {
  return [kind](int world_size, int expert_parallel_size) {
    if (world_size < 1 || expert_parallel_size < 1 || world_size % expert_parallel_size != 0) {
      throw UsageError("experts.parallel_size ({}) must divide the world size ({}).",
                       expert_parallel_size, world_size);
    }
    return comm::list_groups(kind, world_size, expert_parallel_size);
  };
}

void bind_process_groups(nb::module_& module) {
  nb::class_<comm::ProcessGroup>(module, "ProcessGroup")
      .def("get_local_rank", &comm::ProcessGroup::get_local_rank);
  module.def("get_world_size_from_environment",
             [] { return comm::get_rank_info_from_environment().world_size; });
  module.def("create_group_from_store",
             [](nb::handle store, int rank, int world_size, const config::ParsedConfig& config) {
               PythonStore adapter(store);
               const nb::gil_scoped_release gil_release;
               return comm::create_gloo_group(adapter, rank, world_size, config.timeout);
             });
  module.def("create_group_from_environment", [](const config::ParsedConfig& config) {
    const nb::gil_scoped_release gil_release;
    return comm::create_group_from_environment(config.timeout);
  });
  module.def("create_single_rank_group", comm::create_single_rank_group);
  module.def("list_expert_parallel_groups",
             create_group_lister(comm::ProcessGroupKind::kExpertParallel));
  module.def("list_expert_data_parallel_groups",
             create_group_lister(comm::ProcessGroupKind::kExpertDataParallel));
}

}  // namespace
}  // namespace shardline::python

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // Tensors that share our memory may outlive the module.
  shardline::python::bind_errors(module);
  shardline::python::bind_config(module);
  shardline::python::bind_process_groups(module);
  shardline::python::bind_engine(module);
  shardline::python::bind_imports(module);
  shardline::python::bind_sizing(module);
}
