#include "ops/cuda/core_kernels.h"
#include "ops/cuda/low_rank_kernels.h"
#include "ops/cuda/quantizer_kernels.h"

namespace shardline::ops::cuda {

struct GlobalMemory {
  template <class T>
  __host__ __device__ static T read(const T* source) {
    return *source;
  }
  template <class T>
  __host__ __device__ static void write(T* destination, const T& value) {
    *destination = value;
  }
};

// __grid_constant__ lets a thread index the jobs without first copying them all.
template <class Kernel>
__global__ void __launch_bounds__(kThreadsPerBlock)
    run_kernel(const __grid_constant__ Kernel kernel) {
  __shared__ typename Kernel::SharedStorage shared;
#pragma unroll
  for (int phase = 0; phase < Kernel::kPhaseCount; ++phase) {
    if (phase > 0) __syncthreads();
    kernel.template run<GlobalMemory>({blockIdx.x, static_cast<int>(threadIdx.x), phase}, shared);
  }
}

template <class Kernel>
const void* get_entry_point() {
  static_assert(sizeof(Kernel) <= 4096);
  return reinterpret_cast<const void*>(&run_kernel<Kernel>);
}

SHARDLINE_INSTANTIATE_ENTRY_POINTS;
SHARDLINE_INSTANTIATE_LOW_RANK_ENTRY_POINTS;
SHARDLINE_INSTANTIATE_QUANTIZER_ENTRY_POINTS;

}  // namespace shardline::ops::cuda
