#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "base/tensor_view.h"

// Marks a function that is also callable from CUDA kernels.
#if defined(__CUDACC__)
#define SHARDLINE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define SHARDLINE_HOST_DEVICE inline
#endif

// The job descriptors of the kernels. Each kernel is a pure function of its job: results are
// bitwise independent of the SIMD target and of how a range is split into jobs. Kernels round after
// every operation, use IEEE division and square root, and flush fp32 denormals to zero. Pointers
// need only the alignment of their element type.
namespace shardline::ops {

// Squares are summed per block in a fixed order, so split ranges only at block boundaries.
inline constexpr Elements kBlockNumel = 256;

struct GradScaleOptions {
  double loss_scale = 1;
  double max_norm = INFINITY;
};

// A step's global gradient norm, and the resulting gradient scale and skip decision.
struct GradNormResult {
  double norm = 0;           // Unscaled, before clipping.
  float gradient_scale = 1;  // Unscales and clips.
  bool found_inf = false;
  bool replicas_differ = false;  // `found_inf` was set because only some ranks wrote a weight.
};

// `sum_of_squares` covers all ranks, so every rank computes the same result.
SHARDLINE_HOST_DEVICE GradNormResult compute_clip_coefficient(double sum_of_squares,
                                                              const GradScaleOptions& options) {
  constexpr double kNormFloor = 1e-6;  // As in torch.nn.utils.clip_grad_norm_.
  const double norm = std::sqrt(sum_of_squares) / options.loss_scale;
  const double clip_coefficient = std::fmin(1.0, options.max_norm / (norm + kNormFloor));
  return {norm, static_cast<float>(clip_coefficient / options.loss_scale), !std::isfinite(norm)};
}

struct AdamOptions {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  bool decoupled_weight_decay;
};

// One parameter's update in one step. The default is no update.
struct AdamScalars {
  bool is_active = false;
  bool is_first_step = false;      // The moments start from zero, and are not read.
  bool ignores_master = false;     // The master starts from the weight, and is not read.
  float coupled_weight_decay = 0;  // Adam's: added to the gradient.
  float decay_multiplier = 1;      // AdamW's: 1 - lr * decay.
  float one_minus_beta1 = 0;
  float beta2 = 0;
  float one_minus_beta2 = 0;
  float step_size = 0;               // lr / (1 - beta1^step).
  float bias_correction2_rsqrt = 0;  // 1 / sqrt(1 - beta2^step).
  float eps = 0;
  std::int32_t seed = 0;  // Of the step's dither.
};

// Converts `options` to the scalars that a kernel reads. All back ends use it. `step` is 1-based.
AdamScalars compute_adam_scalars(const AdamOptions& options, std::int64_t step);

enum class Moment : std::uint8_t { kFirst, kSecond };

// One block of a moment, quantized to 8 bits. A level is the first moment itself, or the square
// root of the second moment: level = scale * code * |code| / kMaxCode^2. First-moment codes are
// signed.
//
// Levels are rounded stochastically and without bias, because rounding to nearest would discard
// every small update. A positive second moment never becomes zero.
struct MomentBlock {
  float scale;  // The absmax of the levels.
  std::uint8_t codes[kBlockNumel];
};

template <Moment kMoment>
inline constexpr float kMaxCode = kMoment == Moment::kFirst ? 127 : 255;

constexpr float compute_inverse_scale(float scale) {
  return scale > 0 ? 1 / scale : 0;
}

constexpr Bytes get_moment_size(Elements numel, bool is_quantized) {
  return is_quantized ? size_of<MomentBlock>(ceil_div(numel, kBlockNumel)) : size_of<float>(numel);
}

// Scales the gradient, updates the moments and the master, and rounds the weight, in one pass.
//
// The fp32 master depends on the weight's dtype:
//   fp32  The weight itself; `master` is unused.
//   bf16  The bits (weight << 16) + remainder, with the int16 remainder in `master`. The weight
//         is the master rounded to nearest even. An exact tie moves the master by one ulp, so
//         that any externally written weight is still the rounding of its master.
//   fp16  `master` holds it. If it does not round to the weight, the weight replaces it.
struct AdamJob {
  TensorView weight;
  const std::byte* gradient = nullptr;  // In the weight's dtype.
  std::byte* master = nullptr;
  float* exp_avg = nullptr;
  float* exp_avg_sq = nullptr;
  // Read when the kernel runs, so the job can be enqueued or captured before their values are set.
  const AdamScalars* scalars = nullptr;
  const GradNormResult* grad_norm_result = nullptr;
  // If set, these replace `exp_avg` and `exp_avg_sq`.
  MomentBlock* quantized_exp_avg = nullptr;
  MomentBlock* quantized_exp_avg_sq = nullptr;
};

inline constexpr std::size_t kGradientLogDepth = 3;

// CPU only: an update whose fp32 moments lag by the steps in `log`. The kernel first replays those
// steps' gradients, which gives moments bitwise identical to those of an update that stores them in
// every step. No logged step may use coupled weight decay.
struct LoggedAdamJob : AdamJob {
  struct LogEntry {
    const std::byte* gradient = nullptr;
    const AdamScalars* scalars = nullptr;  // Null past the last entry.
    float gradient_scale = 1;              // From that step's GradNormResult.
  };

  std::array<LogEntry, kGradientLogDepth> log{};  // Oldest first.
  std::byte* log_destination = nullptr;           // If set, receives this update's gradient.
};

constexpr Bytes get_master_size(Elements numel, DType dtype) {
  return Bytes(dtype == DType::kFloat32 ? 0 : numel * (dtype == DType::kBFloat16 ? 2 : 4));
}

// The inputs of a reduction, one array per rank. The peers' arrays are `stride` apart in
// `received`.
struct ReduceInputs {
  DType dtype = DType::kFloat32;
  const std::byte* local = nullptr;  // Null if this rank has none.
  int local_index = 0;
  int input_count = 1;
  const std::byte* received = nullptr;
  Bytes stride;
  float scale = 1;  // Multiplies their sum.

  constexpr const std::byte* operator[](int index) const {
    return index == local_index ? local : received + index * stride.value();
  }
};

// sum = (inputs[0] + inputs[1] + ...) * inputs.scale + previous * previous_scale, in fp32 and in
// that order, and result = sum / divisor. With one input it is a cast. An input may alias an output
// of the same dtype.
struct AccumulateJob {
  ReduceInputs inputs;
  ConstTensorView previous;  // May be empty.
  float previous_scale = 1;
  float divisor = 1;
  TensorView result;
  float* accumulator = nullptr;         // If set, receives the sum.
  double* block_square_sums = nullptr;  // If set, receives each block's sum of squares of `result`.
};

// Squares are summed in fp64, where they cannot overflow. Element i of a block is added to partial
// sum i % kPartialSquareSumCount, and reduce_pairwise() combines the partial sums.
inline constexpr int kPartialSquareSumCount = 32;
// The number of partial sums in a long fp64 sum, which uses the same scheme.
inline constexpr int kPartialSumCount = 256;

// Returns the sum of `values`, computed in place by repeatedly adding the second half to the first.
template <int kCount>
constexpr double reduce_pairwise(double* values) {
  for (int i = 0; i < kCount / 2; ++i) values[i] += values[i + kCount / 2];
  if constexpr (kCount > 2) return reduce_pairwise<kCount / 2>(values);
  return values[0];
}

struct CopyJob {
  const std::byte* source = nullptr;  // If null, `destination` is filled with zeros.
  ByteSpan destination;
};

// Holds if any of `flag_count` flags in device memory, which are `stride` bytes apart, is true.
struct CopyCondition {
  const bool* first_flag = nullptr;
  int flag_count = 1;
  int stride = 0;

  SHARDLINE_HOST_DEVICE const bool* get_flag(int index) const {
    return first_flag + std::int64_t{index} * stride;
  }
};

// A counter-based generator. Changing it would change the results of resumed runs.
constexpr std::uint64_t generate_random_bits(std::uint64_t seed, std::uint64_t index) {
  const std::uint64_t mixed = (seed + index * 0x9e3779b97f4a7c15) * 0xd6e8feb86659fd93;
  return (mixed ^ (mixed >> 32)) * 0xd6e8feb86659fd93;
}

}  // namespace shardline::ops
