#pragma once

#include <utility>
#include <vector>

#include "ops/kernels.h"

namespace shardline::ops {

// Batches copies and casts between tensors of any dtypes into a few kernel launches.
class ConversionBatch {
 public:
  // A null `source.data` fills with zeros. Equal dtypes are copied bitwise, because a cast would
  // flush denormals.
  void add(ConstTensorView source, TensorView destination) {
    if (source.data == nullptr || source.dtype == destination.dtype) {
      copies_.push_back({source.data, destination.get_bytes()});
    } else {
      casts_.push_back({.inputs = {source.dtype, source.data}, .result = destination});
    }
  }

  void enqueue(Kernels& kernels, accelerator::Stream& stream) {
    if (!copies_.empty()) kernels.copy(stream, std::exchange(copies_, {}));
    if (!casts_.empty()) kernels.accumulate(stream, std::exchange(casts_, {}));
  }

 private:
  std::vector<CopyJob> copies_;
  std::vector<AccumulateJob> casts_;
};

}  // namespace shardline::ops
