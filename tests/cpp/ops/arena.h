#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "base/error.h"
#include "base/scalar.h"
#include "ops/cpu/simd.h"

namespace shardline::ops {

inline constexpr std::array kDTypes = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};
inline constexpr AdamOptions kAdamW = {1e-2, 0.9, 0.99, 1e-3, 0.1, true};
inline constexpr AdamOptions kAdam = {1e-2, 0.8, 0.999, 1e-3, 0.1, false};

inline float get_element(ConstTensorView view, Elements i) {
  if (view.dtype == DType::kFloat32) return view.as<float>()[i];
  return (view.dtype == DType::kBFloat16 ? bf16_to_float
                                         : fp16_to_float)(view.as<std::uint16_t>()[i]);
}

inline void set_element(TensorView view, Elements i, float value) {
  if (view.dtype == DType::kFloat32) {
    view.as<float>()[i] = value;
  } else {
    view.as<std::uint16_t>()[i] =
        (view.dtype == DType::kBFloat16 ? float_to_bf16 : float_to_fp16)(value);
  }
}

inline float round_to_dtype(float value, DType dtype) {
  float storage = 0;
  const TensorView view = {reinterpret_cast<std::byte*>(&storage), 1, dtype};
  set_element(view, 0, value);
  return get_element(view, 0);
}

// Lets a test write a field that is read-only for the job.
template <class T>
T* remove_const(const T* pointer) {
  return const_cast<T*>(pointer);
}

inline TensorView get_gradient_view(const AdamJob& job) {
  return {remove_const(job.gradient), job.weight.numel, job.weight.dtype};
}

inline void run_single_threaded(const AdamJob& job) {
  cpu::apply_adam(job, 0, job.weight.numel);
}
inline void run_single_threaded(const AccumulateJob& job) {
  cpu::accumulate(job, 0, job.result.numel);
}

using MemorySnapshot = std::vector<std::byte>;

inline testing::AssertionResult is_bitwise_equal(const MemorySnapshot& a, const MemorySnapshot& b) {
  if (a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size()) == 0) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "The snapshots differ at byte " << std::ranges::mismatch(a, b).in1 - a.begin() << ".";
}

// Holds all memory of a set of jobs in one host range, so that it can be saved, compared and copied
// to a device as a unit. Arrays have only the alignment of their elements, are initialized to NaN,
// and are surrounded by guard bytes.
class Arena {
 public:
  Arena() { bytes_.reserve((kMiB * 64).value()); }
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  const MemorySnapshot& get_snapshot() const { return bytes_; }
  void restore_snapshot(const MemorySnapshot& snapshot) {
    std::ranges::copy(snapshot, bytes_.begin());
  }

  bool are_guards_intact() const {
    return std::ranges::all_of(guard_offsets_,
                               [&](std::size_t offset) { return bytes_[offset] == kGuardByte; });
  }

  template <class T>
  T* allocate_array(Elements numel) {
    add_guard(round_up(std::ssize(bytes_) + 1, alignof(T)) - std::ssize(bytes_));
    std::byte* data = append_bytes(numel * sizeof(T), std::byte{0xff});
    add_guard(alignof(T));
    return reinterpret_cast<T*>(data);
  }

  template <class T>
  T* create_value(const T& value) {
    return std::construct_at(allocate_array<T>(1), value);
  }

  TensorView allocate_tensor(Elements numel, DType dtype) {
    void* data = dtype == DType::kFloat32 ? static_cast<void*>(allocate_array<float>(numel))
                                          : allocate_array<std::uint16_t>(numel);
    return {static_cast<std::byte*>(data), numel, dtype};
  }

  // Values are in (-1, 1), and span enough binades to reach fp16's subnormals.
  TensorView fill_random(TensorView view) {
    std::uniform_real_distribution<float> fraction(-1, 1);
    for (Elements i = 0; i < view.numel; ++i) {
      const auto divisor = static_cast<float>(1 << rng_() % 12);
      set_element(view, i, fraction(rng_) / divisor);
    }
    return view;
  }

  // Returns a job at step 1, with random weights and gradients.
  AdamJob make_adam_job(Elements numel, DType dtype, const AdamOptions& options = kAdamW) {
    const DType master_dtype = dtype == DType::kFloat16 ? DType::kFloat32 : dtype;
    return {
        .weight = fill_random(allocate_tensor(numel, dtype)),
        .gradient = fill_random(allocate_tensor(numel, dtype)).data,
        .master = dtype == DType::kFloat32 ? nullptr : allocate_tensor(numel, master_dtype).data,
        .exp_avg = allocate_array<float>(numel),
        .exp_avg_sq = allocate_array<float>(numel),
        .scalars = create_value(compute_adam_scalars(options, 1)),
        .grad_norm_result = create_value(GradNormResult{.gradient_scale = 0.7F})};
  }

  // For each length and dtype, one job at its first step and one at its second.
  std::vector<AdamJob> make_adam_jobs(const std::vector<Elements>& lengths) {
    std::vector<AdamJob> jobs;
    for (const Elements numel : lengths) {
      const AdamOptions& options = numel % 3 == 0 ? kAdam : kAdamW;
      for (const DType dtype : kDTypes) {
        jobs.push_back(make_adam_job(numel, dtype, options));
        const AdamJob& second_step_job = jobs.emplace_back(make_adam_job(numel, dtype, options));
        run_single_threaded(second_step_job);
        fill_random(get_gradient_view(second_step_job));
        *remove_const(second_step_job.scalars) = compute_adam_scalars(options, 2);
      }
    }
    return jobs;
  }

  // For each length and pair of dtypes, a job with a random choice of the optional fields.
  std::vector<AccumulateJob> make_accumulate_jobs(const std::vector<Elements>& lengths) {
    std::vector<AccumulateJob> jobs;
    for (const Elements numel : lengths) {
      for (const DType input_dtype : kDTypes) {
        for (const DType result_dtype : kDTypes) {
          jobs.push_back(make_accumulate_job(numel, input_dtype, result_dtype));
        }
      }
    }
    return jobs;
  }

 private:
  static constexpr std::byte kGuardByte{0xa5};

  int generate_random_int(int limit) { return static_cast<int>(rng_() % limit); }

  AccumulateJob make_accumulate_job(Elements numel, DType input_dtype, DType result_dtype) {
    const int input_count = 1 + generate_random_int(4);
    AccumulateJob job = {
        .inputs = {.dtype = input_dtype,
                   .local = generate_random_int(4) == 0
                                ? nullptr
                                : fill_random(allocate_tensor(numel, input_dtype)).data,
                   .local_index = generate_random_int(input_count),
                   .input_count = input_count,
                   .received =
                       fill_random(allocate_tensor((numel + 1) * input_count, input_dtype)).data,
                   .stride = get_size_in_bytes(numel + 1, input_dtype)},
        .previous_scale = static_cast<float>(1 + generate_random_int(3)),
        .divisor = static_cast<float>(1 + generate_random_int(3)),
        .result = allocate_tensor(numel, result_dtype)};
    if (generate_random_int(2) == 0) job.accumulator = allocate_array<float>(numel);
    if (generate_random_int(4) > 0) {
      job.block_square_sums = allocate_array<double>(ceil_div(numel, kBlockNumel));
    }

    const int previous_mode = generate_random_int(4);
    if (previous_mode == 1) {
      job.previous = fill_random(allocate_tensor(numel, kDTypes[generate_random_int(3)]));
    }
    if (previous_mode == 2) job.previous = fill_random(job.result);
    if (previous_mode == 3 && job.accumulator != nullptr) {
      job.previous = fill_random(view_of({job.accumulator, job.accumulator + numel}));
    }
    return job;
  }

  std::byte* append_bytes(std::size_t size, std::byte fill) {
    SHARDLINE_CHECK(bytes_.size() + size <= bytes_.capacity());  // Jobs point into it.
    return std::to_address(bytes_.insert(bytes_.end(), size, fill));
  }

  void add_guard(std::size_t size) {
    for (std::size_t i = 0; i < size; ++i) guard_offsets_.push_back(bytes_.size() + i);
    append_bytes(size, kGuardByte);
  }

  MemorySnapshot bytes_;
  std::vector<std::size_t> guard_offsets_;
  std::mt19937 rng_{1};
};

// Covers every tail length of every vector width, the block boundaries, and ranges that are split
// among threads.
inline std::vector<Elements> get_boundary_lengths() {
  std::vector<Elements> lengths = {255, 256, 257, 4099, 0, 40'001};
  for (Elements numel = 1; numel <= 130; ++numel) lengths.push_back(numel);
  return lengths;
}

}  // namespace shardline::ops
