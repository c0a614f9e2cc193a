#include "ops/cuda/kernels.h"

#include "ops/cuda/launch.h"

namespace shardline::ops::cuda {
namespace {

using accelerator::Stream;

template <DType kDType>
void launch_adam(Stream& stream, const std::vector<AdamJob>& jobs) {
  launch_elementwise_jobs<AdamKernel<kDType>>(stream, jobs, [](const AdamJob& job) {
    return job.weight.dtype == kDType && job.quantized_exp_avg == nullptr ? job.weight.numel : 0;
  });
  launch_elementwise_jobs<QuantizedAdamKernel<kDType>>(stream, jobs, [](const AdamJob& job) {
    return job.weight.dtype == kDType && job.quantized_exp_avg != nullptr ? job.weight.numel : 0;
  });
}

class CudaKernels final : public Kernels {
 public:
  void apply_adam(Stream& stream, std::vector<AdamJob> jobs) override {
    launch_adam<DType::kFloat32>(stream, jobs);
    launch_adam<DType::kBFloat16>(stream, jobs);
    launch_adam<DType::kFloat16>(stream, jobs);
  }

  void accumulate(Stream& stream, std::vector<AccumulateJob> jobs) override {
    launch_elementwise_jobs<AccumulateKernel>(stream, jobs,
                                              [](const auto& job) { return job.result.numel; });
  }

  void copy(Stream& stream, std::vector<CopyJob> jobs) override {
    launch_elementwise_jobs<CopyKernel>(
        stream, jobs, [](const auto& job) { return std::ssize(job.destination); });
  }

  void sum(Stream& stream, std::span<const double> values, double* total) override {
    launch_kernel(stream, SumKernel{values.data(), std::ssize(values), total}, 1);
  }

  void copy_if(Stream& stream, CopyCondition condition, CopyJob job) override {
    const Elements size = std::ssize(job.destination);
    const bool is_aligned =
        is_packet_aligned(job.source) && is_packet_aligned(job.destination.data());
    const Elements packet_count = is_aligned ? size / Elements{sizeof(Packet)} : 0;
    const auto grid_size = static_cast<int>(std::min<Elements>(
        ceil_div(size, kThreadsPerBlock * sizeof(Packet)), ConditionalCopyKernel::kMaxGridSize));
    launch_kernel(stream,
                  ConditionalCopyKernel{condition, job.source, job.destination.data(), size,
                                        packet_count, grid_size},
                  grid_size);
  }

  void compute_checksums(Stream& stream, std::vector<ChecksumJob> jobs) override {
    launch_jobs<ChecksumKernel>(stream, jobs, [](const ChecksumJob& job) {
      return ceil_div(std::ssize(job.bytes), job.chunk_size.value());
    });
  }

  void record_checksums(Stream& stream, std::vector<RecordChecksumJob> jobs) override {
    launch_jobs<RecordChecksumKernel>(stream, jobs, [](const RecordChecksumJob&) { return 1; });
  }

  void compare_replicas(Stream& stream, const CompareReplicasJob& job) override {
    launch_kernel(stream, CompareReplicasKernel{job}, 1);
  }

  void compute_clip_coefficient(Stream& stream, const double* sum_of_squares,
                                const GradScaleOptions* options, GradNormResult* result) override {
    launch_kernel(stream, ClipCoefficientKernel{sum_of_squares, options, result}, 1);
  }
};

}  // namespace

std::unique_ptr<Kernels> create_kernels() {
  return std::make_unique<CudaKernels>();
}

}  // namespace shardline::ops::cuda
