#pragma once

#include <nanobind/ndarray.h>

#include "engine/engine.h"
#include "python/bindings/bindings.h"

// Tensors are exchanged through DLPack, so the module does not depend on the version of torch.
namespace shardline::python {

using Array = nb::ndarray<>;

// Throws UsageError unless `array` is contiguous.
ByteSpan to_byte_span(const Array& array);
// Throws UsageError unless `array` is contiguous and its dtype is fp32, bf16 or fp16.
TensorView to_tensor_view(const Array& array);
std::span<float> to_float_span(const Array& array);

// Returns a torch tensor that shares the memory of `weight` and keeps it alive. An empty
// `gpu_index` means host memory.
nb::object to_torch(Weight weight, std::span<const std::int64_t> shape,
                    std::optional<int> gpu_index);

}  // namespace shardline::python
