#pragma once

#include <string>

#include "base/profiler.h"
#include "comm/device_mesh.h"
#include "engine/plan/plan.h"
#include "ops/kernels.h"

namespace shardline::reducer {

// All-reduces, in place, the gradients of parameters that are in no parameter group.
//
// Each chunk is a reduce-scatter followed by an all-gather. One rank computes each element, so the
// result is bitwise identical on all ranks and independent of the chunk size.
class GradientAverager {
 public:
  struct Context {
    accelerator::Accelerator& accelerator;
    ops::Kernels& kernels;
    const comm::DeviceMesh& mesh;
    Profiler& profiler;
  };

  // The first call that communicates allocates one device buffer. Its size is at most
  // `max_buffer_size`, rounded up to one fp32 block per rank.
  GradientAverager(const plan::Plan& plan, const Context& context, Bytes max_buffer_size);

  // See Engine::average_gradient(). Throws UsageError before any communication if `parameter` is in
  // a parameter group, or if `gradient.numel` differs from the parameter's numel on this rank.
  void average_gradient(int parameter, TensorView gradient);

 private:
  Bytes compute_buffer_size() const;
  void average_chunk(const comm::Communicator& communicator, const std::string& label,
                     TensorView chunk);

  const plan::Plan& plan_;
  Context context_;
  Bytes max_buffer_size_;
  accelerator::Buffer receive_buffer_;
};

}  // namespace shardline::reducer
