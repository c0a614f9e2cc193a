#pragma once

#include "ops/cuda/core_kernels.h"

// The bytes of memory that each kernel reads and writes, which set its duration in timed
// mode. A kernel without an overload of count_memory_bytes() cannot run in that mode.
namespace shardline::simulator {

// Reads the gradient, and reads and writes the weight, the master and both moments.
inline Bytes count_memory_bytes(const ops::AdamJob& job) {
  const Elements numel = job.weight.numel;
  const Bytes state_size = ops::get_master_size(numel, job.weight.dtype) +
                           ops::get_moment_size(numel, job.quantized_exp_avg != nullptr) * 2;
  return get_size_in_bytes(numel, job.weight.dtype) * 3 + state_size * 2;
}

inline Bytes count_memory_bytes(const ops::AccumulateJob& job) {
  const Elements numel = job.result.numel;
  Bytes total = get_size_in_bytes(numel, job.result.dtype) +
                get_size_in_bytes(job.previous.numel, job.previous.dtype);
  for (int index = 0; index < job.inputs.input_count; ++index) {
    if (job.inputs[index] != nullptr) total += get_size_in_bytes(numel, job.inputs.dtype);
  }
  if (job.accumulator != nullptr) total += size_of<float>(numel);
  if (job.block_square_sums != nullptr) total += size_of<double>(ceil_div(numel, ops::kBlockNumel));
  return total;
}

inline Bytes count_memory_bytes(const ops::CopyJob& job) {
  return Bytes(std::ssize(job.destination)) * (job.source == nullptr ? 1 : 2);
}

inline Bytes count_memory_bytes(const ops::ChecksumJob& job) {
  const std::int64_t size = std::ssize(job.bytes);
  return Bytes(size) + size_of<std::uint64_t>(ceil_div(size, job.chunk_size.value()));
}

inline Bytes count_memory_bytes(const ops::RecordChecksumJob& job) {
  return size_of<std::uint64_t>(job.sum_count + 1) + size_of<ops::ChecksumRecord>(2);
}

template <class Job>
requires requires(const Job& job) {
  count_memory_bytes(job);
}
Bytes count_memory_bytes(const ops::cuda::JobBatch<Job>& batch) {
  Bytes total;
  for (int index = 0; index < batch.job_count; ++index) {
    total += count_memory_bytes(batch.jobs[index]);
  }
  return total;
}

// For a condition that is false.
inline Bytes count_memory_bytes(const ops::cuda::ConditionalCopyKernel& kernel) {
  return size_of<bool>(kernel.condition.flag_count);
}

inline Bytes count_memory_bytes(const ops::cuda::SumKernel& kernel) {
  return size_of<double>(kernel.numel + 1);
}

inline Bytes count_memory_bytes(const ops::cuda::CompareReplicasKernel& kernel) {
  const ops::CompareReplicasJob& job = kernel.job;
  return size_of<std::uint64_t>(std::int64_t{job.end - job.begin} * job.world_size);
}

inline Bytes count_memory_bytes(const ops::cuda::ClipCoefficientKernel& /*kernel*/) {
  return size_of<double>() + size_of<ops::GradScaleOptions>() + size_of<ops::GradNormResult>();
}

}  // namespace shardline::simulator
