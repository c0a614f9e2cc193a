#include <nanobind/stl/array.h>
#include <nanobind/stl/chrono.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "base/strings.h"
#include "engine/config/parsed_config.h"
#include "engine/optim/lr_schedule.h"
#include "python/bindings/bindings.h"

namespace shardline::python {
namespace {

using namespace nb::literals;
using config::deepspeed::Batch;
using config::deepspeed::GroupRates;
using config::deepspeed::LoopSettings;
using config::deepspeed::TrainerValues;
using OptionalInt = std::optional<std::int64_t>;
using OptionalDouble = std::optional<double>;

// Parses `name` like the config key `precision`.
std::optional<DType> to_precision(const std::optional<std::string>& name) {
  if (!name) return std::nullopt;
  return config::parse("precision: " + to_yaml_string(*name), "TrainerValues").precision;
}

void bind_deepspeed(nb::module_& module) {
  nb::class_<TrainerValues>(module, "TrainerValues",
                            "The training loop settings that resolve \"auto\".")
      .def(
          "__init__",
          [](TrainerValues* self, OptionalInt micro_batch, OptionalInt accumulation,
             const std::optional<std::string>& precision, OptionalDouble max_grad_norm,
             OptionalDouble lr, std::optional<std::array<double, 2>> betas, OptionalDouble eps,
             OptionalDouble weight_decay, OptionalInt warmup_steps, OptionalInt total_steps,
             bool binding, bool replaces_optimizer, bool replaces_scheduler) {
            if (micro_batch.value_or(1) < 1 || accumulation.value_or(1) < 1) {
              throw ConfigError("TrainerValues: micro_batch and accumulation must be 1 or more.");
            }
            new (self) TrainerValues{micro_batch,
                                     accumulation,
                                     to_precision(precision),
                                     max_grad_norm,
                                     lr,
                                     betas,
                                     eps,
                                     weight_decay,
                                     warmup_steps,
                                     total_steps,
                                     binding,
                                     replaces_optimizer,
                                     replaces_scheduler};
          },
          nb::kw_only(), "micro_batch"_a = nb::none(), "accumulation"_a = nb::none(),
          "precision"_a = nb::none(), "max_grad_norm"_a = nb::none(), "lr"_a = nb::none(),
          "betas"_a = nb::none(), "eps"_a = nb::none(), "weight_decay"_a = nb::none(),
          "warmup_steps"_a = nb::none(), "total_steps"_a = nb::none(), "binding"_a = true,
          "replaces_optimizer"_a = false, "replaces_scheduler"_a = false);

  nb::class_<Batch>(module, "Batch")
      .def_ro("total", &Batch::total)
      .def_ro("micro", &Batch::micro)
      .def_ro("accumulation", &Batch::accumulation);

  nb::enum_<GroupRates>(module, "GroupRates")
      .value("FREE", GroupRates::kFree)
      .value("REPLACED", GroupRates::kReplaced)
      .value("MUST_MATCH", GroupRates::kMustMatch);

  nb::class_<LoopSettings>(module, "LoopSettings")
      .def_ro("origin", &LoopSettings::origin)
      .def_ro("group_rates", &LoopSettings::group_rates)
      .def_ro("casts_inputs", &LoopSettings::casts_inputs)
      .def_ro("gathers_on_save", &LoopSettings::gathers_on_save)
      .def_ro("drops_last", &LoopSettings::drops_last)
      .def_ro("notes", &LoopSettings::notes)
      .def("batch", &LoopSettings::batch);
}

}  // namespace

void bind_config(nb::module_& module) {
  bind_deepspeed(module);
  using config::Hyperparameters;
  using config::ParsedConfig;

  nb::class_<Hyperparameters>(module, "Hyperparameters")
      .def(nb::init<double, std::array<double, 2>, double, double>())
      .def_ro("lr", &Hyperparameters::lr)
      .def_ro("betas", &Hyperparameters::betas)
      .def_ro("eps", &Hyperparameters::eps)
      .def_ro("weight_decay", &Hyperparameters::weight_decay)
      .def("validate",
           nb::overload_cast<const Hyperparameters&, std::string_view>(config::validate));

  nb::class_<ParsedConfig>(module, "Config")
      .def_static("load", config::parse_file, "file"_a, "trainer"_a = nb::none())
      .def_static("parse", config::parse, "text"_a, "origin"_a, "trainer"_a = nb::none())
      .def("apply_overrides", config::apply_overrides)
      .def("to_yaml", [](const ParsedConfig& self) { return config::to_yaml(self); })
      .def("compute_lr_multiplier",
           [](const ParsedConfig& self, std::int64_t update_count) {
             return optim::compute_lr_multiplier(self.schedule, update_count);
           })
      .def_ro("given", &ParsedConfig::given)
      .def_ro("given_optimizer_keys", &ParsedConfig::given_optimizer_keys)
      .def_ro("keep_in_fp32_modules", &ParsedConfig::keep_in_fp32_modules)
      .def_prop_ro("warmup_steps",
                   [](const ParsedConfig& self) { return self.schedule.warmup_steps; })
      .def_prop_ro("total_steps",
                   [](const ParsedConfig& self) { return self.schedule.total_steps; })
      .def_ro("deepspeed", &ParsedConfig::deepspeed)
      .def_ro("max_grad_norm", &ParsedConfig::max_grad_norm)
      .def_prop_ro("precision",
                   [](const ParsedConfig& self) {
                     return self.precision ? to_string(*self.precision) : "auto";
                   })
      .def_ro("timeout", &ParsedConfig::timeout)
      .def_prop_ro("stage", [](const ParsedConfig& self) { return self.zero.stage; })
      .def_prop_ro("device", [](const ParsedConfig& self) { return to_string(self.device); })
      .def_prop_ro("overlaps_offload",
                   [](const ParsedConfig& self) {
                     return self.offload.overlap && self.offload.optimizer != Tier::kDevice;
                   })
      .def_prop_ro("bucket_size",
                   [](const ParsedConfig& self) { return self.reducer.bucket_size.value(); })
      .def_prop_ro("expert_parallel_size",
                   [](const ParsedConfig& self) { return self.experts.parallel_size; })
      .def_prop_ro("local_parameters",
                   [](const ParsedConfig& self) { return self.experts.local_parameters; })
      .def_prop_ro("units", [](const ParsedConfig& self) { return self.zero.units; })
      .def_prop_ro("defaults", [](const ParsedConfig& self) { return self.optimizer.defaults; })
      .def_prop_ro("decoupled_decay", [](const ParsedConfig& self) {
        return self.optimizer.type == config::OptimizerType::kAdamW;
      });
}

}  // namespace shardline::python
