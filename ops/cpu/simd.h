#pragma once

#include <span>
#include <string>

#include "ops/jobs.h"

// Single-threaded CPU kernels over the elements [begin, end) of a job. `begin` must be a multiple
// of kBlockNumel. They run on the best SIMD target that this CPU supports.
namespace shardline::ops::cpu {

void apply_adam(const AdamJob& job, Elements begin, Elements end);
void apply_adam(const LoggedAdamJob& job, Elements begin, Elements end);
void accumulate(const AccumulateJob& job, Elements begin, Elements end);

// See ChecksumJob.
void compute_checksums(ConstByteSpan bytes, Bytes chunk_size, std::uint64_t* sums);

// Writes the fp32 master of each weight to `output`. `master` is encoded as AdamJob::master.
void read_master(ConstTensorView weight, const std::byte* master, std::span<float> output);
// The inverse of read_master(). The round trip is exact, except for exact ties in bf16.
void write_master(std::span<const float> input, TensorView weight, std::byte* master);

void dequantize_moments(Moment moment, const MomentBlock* blocks, std::span<float> output);
void quantize_moments(Moment moment, std::span<const float> input, MomentBlock* blocks);

// Casts `source` to `destination`, which has the same numel. Equal dtypes are copied bitwise.
void convert_tensor(ConstTensorView source, TensorView destination);

std::string get_simd_target();

}  // namespace shardline::ops::cpu
