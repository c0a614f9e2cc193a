#pragma once

#include <nanobind/nanobind.h>

#include "engine/config/parsed_config.h"

// The private module shardline._native. python/shardline/_native.pyi describes it.
namespace shardline::python {

namespace nb = nanobind;

void bind_config(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_imports(nb::module_& module);
void bind_sizing(nb::module_& module);

}  // namespace shardline::python
