#include "ops/compression.h"

#include "ops/cuda/launch.h"
#include "ops/cuda/low_rank_kernels.h"
#include "ops/cuda/quantizer_kernels.h"

namespace shardline::ops::cuda {
namespace {

class CudaCompressionKernels final : public CompressionKernels {
 public:
  void run(Stream& stream, std::vector<MultiplyRowsJob> jobs) override {
    launch_jobs<MultiplyRowsKernel>(stream, jobs);
  }
  void run(Stream& stream, std::vector<MultiplyColumnsJob> jobs) override {
    launch_jobs<MultiplyColumnsKernel>(stream, jobs);
  }
  void run(Stream& stream, std::vector<ReconstructJob> jobs) override {
    launch_jobs<ReconstructKernel>(stream, jobs);
  }
  void run(Stream& stream, std::vector<NormalizeJob> jobs) override {
    launch_jobs<NormalizeKernel>(stream, jobs);
  }
  void run(Stream& stream, std::vector<OrthogonalizeJob> jobs) override {
    launch_jobs<OrthogonalizeKernel>(stream, jobs);
  }
  void run(Stream& stream, std::vector<AbsmaxJob> jobs) override {
    launch_jobs<AbsmaxKernel>(stream, jobs);
  }
  void run(Stream& stream, std::vector<QuantizeJob> jobs) override {
    launch_jobs<QuantizeKernel>(stream, jobs);
  }
  void run(Stream& stream, std::vector<DequantizeJob> jobs) override {
    launch_jobs<DequantizeKernel>(stream, jobs);
  }
};

}  // namespace

std::unique_ptr<CompressionKernels> create_compression() {
  return std::make_unique<CudaCompressionKernels>();
}

}  // namespace shardline::ops::cuda
