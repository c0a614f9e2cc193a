#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "engine/runtime/planner.h"
#include "engine/swap/probe.h"
#include "python/bindings/bindings.h"

namespace shardline::python {
namespace {

// Returns the footprint of rank 0, which has the largest shards. `host_memory` is for one rank. The
// sizes are needed only for a budget that is a percentage.
nb::dict compute_footprint(const Model& model, const config::ParsedConfig& config, int world_size,
                           bool shares_host_memory, const std::optional<std::string>& host_memory,
                           const std::optional<std::string>& gpu_memory) {
  plan::Machine machine = {.world_size = world_size, .shares_host_memory = shares_host_memory};
  const auto is_percentage = [](const auto& budget) { return budget && budget->fraction; };
  const bool needs_gpu_memory = is_percentage(config.offload.device_memory) && !shares_host_memory;
  const bool needs_host_memory =
      is_percentage(config.offload.host_memory) ||
      (is_percentage(config.offload.device_memory) && shares_host_memory);
  if ((needs_host_memory && !host_memory) || (needs_gpu_memory && !gpu_memory)) {
    throw UsageError("The config has a memory budget that is a percentage. Pass {}.",
                     needs_gpu_memory && !gpu_memory ? "--gpu-memory" : "--host-memory");
  }
  if (host_memory) machine.host_memory = config::parse_size_option("--host-memory", *host_memory);
  if (gpu_memory && !shares_host_memory) {
    machine.device_memory = config::parse_size_option("--gpu-memory", *gpu_memory);
  }
  const plan::Footprint footprint =
      runtime::compute_footprint(runtime::create_plan(model, config, machine));
  nb::dict result;
  result["device"] = footprint.device.value();
  result["ram"] = footprint.ram.value();
  result["disk"] = footprint.disk.value();
  result["device_to_accumulate"] = footprint.device_to_accumulate.value();
  result["ram_to_accumulate"] = footprint.ram_to_accumulate.value();
  result["to_device"] = footprint.to_device.value();
  result["from_device"] = footprint.from_device.value();
  result["disk_read"] = footprint.disk_read.value();
  result["disk_written"] = footprint.disk_written.value();
  result["sent"] = footprint.sent.value();
  return result;
}

nb::dict probe_drive(const std::filesystem::path& directory) {
  const swap::DriveInfo drive = swap::probe_drive(directory);
  nb::dict result;
  result["io"] = config::to_string(drive.io_backend);
  result["direct_io"] = drive.direct_io;
  result["free"] = drive.free_bytes.value();
  result["read"] = drive.read_bandwidth;
  result["write"] = drive.write_bandwidth;
  result["mixed"] = drive.mixed_bandwidth;
  result["first_write"] = drive.first_write_bandwidth;
  result["warnings"] = drive.warnings;
  return result;
}

}  // namespace

void bind_sizing(nb::module_& module) {
  module.def("compute_footprint", compute_footprint, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg("host_memory") = nb::none(), nb::arg("gpu_memory") = nb::none());
  module.def("probe_drive", probe_drive);
  module.def("format_bytes", [](std::int64_t bytes) { return to_string(Bytes(bytes)); });
}

}  // namespace shardline::python
