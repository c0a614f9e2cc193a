// The contract of the kernels on every device. Jobs are built in an Arena on the host, and run on a
// copy of it in device memory.
#include <cmath>
#include <set>

#include "tests/cpp/ops/arena.h"
#include "tests/cpp/support/devices.h"

namespace shardline::ops {
namespace {

// Translates pointers into an Arena to pointers into its device copy.
struct PointerRelocator {
  const std::byte* host_base;
  std::byte* device_base;

  template <class T>
  T* operator()(T* pointer) const {
    if (pointer == nullptr) return nullptr;
    return reinterpret_cast<T*>(device_base +
                                (reinterpret_cast<const std::byte*>(pointer) - host_base));
  }

  void relocate_pointers(auto*&... pointers) const { ((pointers = (*this)(pointers)), ...); }

  void relocate_job(AdamJob& job) const {
    relocate_pointers(job.weight.data, job.gradient, job.master, job.exp_avg, job.exp_avg_sq,
                      job.scalars, job.grad_norm_result);
  }
  void relocate_job(AccumulateJob& job) const {
    relocate_pointers(job.inputs.local, job.inputs.received, job.previous.data, job.result.data,
                      job.accumulator, job.block_square_sums);
  }
  void relocate_job(CopyJob& job) const {
    job = {(*this)(job.source), {(*this)(job.destination.data()), job.destination.size()}};
  }
};

class Kernel : public tests::DeviceTest {
 protected:
  void run_on_device(
      const std::function<void(Kernels::Stream&, const PointerRelocator&)>& enqueue) {
    const auto memory = upload(arena.get_snapshot());
    const auto stream = get_accelerator().create_stream("kernels");
    enqueue(*stream, {arena.get_snapshot().data(), memory.get_bytes().data()});
    stream->synchronize();
    arena.restore_snapshot(download<std::byte>(memory));
    EXPECT_TRUE(arena.are_guards_intact());
  }

  template <class Job>
  void run_jobs(void (Kernels::*kernel)(Kernels::Stream&, std::vector<Job>),
                std::vector<Job> jobs) {
    run_on_device([&](Kernels::Stream& stream, const PointerRelocator& relocate) {
      for (Job& job : jobs) relocate.relocate_job(job);
      (get_kernels().*kernel)(stream, jobs);
    });
  }

  template <class Job>
  MemorySnapshot compute_cpu_result(const std::vector<Job>& jobs) {
    const MemorySnapshot before = arena.get_snapshot();
    for (const Job& job : jobs) run_single_threaded(job);
    MemorySnapshot after = arena.get_snapshot();
    arena.restore_snapshot(before);
    return after;
  }

  Arena arena;
};

SHARDLINE_INSTANTIATE_DEVICE_TESTS(Kernel);

// An fp64 reference of torch.optim's Adam and AdamW, for one element.
struct ReferenceAdam {
  double weight = 0;
  double exp_avg = 0;
  double exp_avg_sq = 0;

  void apply_update(const AdamOptions& options, int step, double gradient) {
    if (options.decoupled_weight_decay) {
      weight *= 1 - options.lr * options.weight_decay;
    } else {
      gradient += options.weight_decay * weight;
    }
    exp_avg = options.beta1 * exp_avg + (1 - options.beta1) * gradient;
    exp_avg_sq = options.beta2 * exp_avg_sq + (1 - options.beta2) * gradient * gradient;
    weight -= options.lr * exp_avg / (1 - std::pow(options.beta1, step)) /
              (std::sqrt(exp_avg_sq / (1 - std::pow(options.beta2, step))) + options.eps);
  }
};

float get_master(const AdamJob& job, Elements i) {
  if (job.weight.dtype == DType::kFloat32) return get_element(job.weight, i);
  if (job.weight.dtype == DType::kFloat16) return reinterpret_cast<const float*>(job.master)[i];
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(get_element(job.weight, i)) +
                              reinterpret_cast<const std::int16_t*>(job.master)[i]);
}

// The state starts as NaN, which the first step must not read.
TEST_P(Kernel, AdamMatchesFloat64ReferenceInEveryDType) {
  constexpr Elements kNumel = 300;
  for (const AdamOptions& options : {kAdam, kAdamW}) {
    for (const DType dtype : kDTypes) {
      SCOPED_TRACE(
          fmt::format("{}, decoupled: {}", to_string(dtype), options.decoupled_weight_decay));
      const AdamJob job = arena.make_adam_job(kNumel, dtype, options);
      std::vector<ReferenceAdam> references(kNumel);
      for (Elements i = 0; i < kNumel; ++i) references[i].weight = get_element(job.weight, i);

      for (int step = 1; step <= 20; ++step) {
        const TensorView gradient = arena.fill_random(get_gradient_view(job));
        *remove_const(job.scalars) = compute_adam_scalars(options, step);
        run_jobs(&Kernels::apply_adam, {job});
        for (Elements i = 0; i < kNumel; ++i) {
          ReferenceAdam& expected = references[i];
          expected.apply_update(
              options, step,
              double{get_element(gradient, i)} * job.grad_norm_result->gradient_scale);
          ASSERT_NEAR(get_master(job, i), expected.weight, 2e-6);
          ASSERT_NEAR(job.exp_avg[i], expected.exp_avg, 2e-7);
          ASSERT_NEAR(job.exp_avg_sq[i], expected.exp_avg_sq, expected.exp_avg_sq * 1e-5 + 1e-14);
          ASSERT_EQ(get_element(job.weight, i), round_to_dtype(get_master(job, i), dtype));
        }
      }
    }
  }
}

TEST_P(Kernel, InactiveAndSkippedJobsLeaveMemoryUnchanged) {
  const std::vector<AdamJob> jobs = arena.make_adam_jobs({5, 300});
  const MemorySnapshot initial = arena.get_snapshot();
  run_jobs(&Kernels::apply_adam, {});
  EXPECT_TRUE(is_bitwise_equal(arena.get_snapshot(), initial));

  for (const bool skip : {false, true}) {
    for (const AdamJob& job : jobs) {
      remove_const(job.scalars)->is_active = skip;
      remove_const(job.grad_norm_result)->found_inf = skip;
    }
    const MemorySnapshot before = arena.get_snapshot();
    run_jobs(&Kernels::apply_adam, jobs);
    EXPECT_TRUE(is_bitwise_equal(arena.get_snapshot(), before));
  }
}

TEST_P(Kernel, AdamMatchesCpuBitwise) {
  const std::vector<AdamJob> jobs = arena.make_adam_jobs(get_boundary_lengths());
  const MemorySnapshot expected = compute_cpu_result(jobs);
  ASSERT_FALSE(is_bitwise_equal(arena.get_snapshot(), expected));
  run_jobs(&Kernels::apply_adam, jobs);
  EXPECT_TRUE(is_bitwise_equal(arena.get_snapshot(), expected));
}

TEST_P(Kernel, AccumulateMatchesCpuBitwise) {
  const std::vector<AccumulateJob> jobs = arena.make_accumulate_jobs(get_boundary_lengths());
  const MemorySnapshot expected = compute_cpu_result(jobs);
  ASSERT_FALSE(is_bitwise_equal(arena.get_snapshot(), expected));
  run_jobs(&Kernels::accumulate, jobs);
  EXPECT_TRUE(is_bitwise_equal(arena.get_snapshot(), expected));
}

std::vector<float> compute_expected_totals(const AccumulateJob& job) {
  std::vector<float> totals(job.result.numel);
  for (Elements i = 0; i < job.result.numel; ++i) {
    for (int input_index = 0; input_index < job.inputs.input_count; ++input_index) {
      if (job.inputs[input_index] == nullptr) continue;
      totals[i] += get_element({job.inputs[input_index], job.result.numel, job.inputs.dtype}, i);
    }
    if (!job.previous.empty()) totals[i] += get_element(job.previous, i) * job.previous_scale;
  }
  return totals;
}

TEST_P(Kernel, AccumulateSumsInOrderAndRoundsOnce) {
  const auto jobs = arena.make_accumulate_jobs({1, 2, 7, 33, 100, 255, 256, 257, 513, 1000});
  std::vector<std::vector<float>> totals(jobs.size());
  std::ranges::transform(jobs, totals.begin(), compute_expected_totals);
  run_jobs(&Kernels::accumulate, jobs);

  for (std::size_t j = 0; j < jobs.size(); ++j) {
    SCOPED_TRACE(j);
    const AccumulateJob& job = jobs[j];
    std::vector<double> squares(ceil_div(job.result.numel, kBlockNumel));
    for (Elements i = 0; i < job.result.numel; ++i) {
      const double result = round_to_dtype(totals[j][i] / job.divisor, job.result.dtype);
      squares[i / kBlockNumel] += result * result;
      ASSERT_EQ(get_element(job.result, i), result);
      ASSERT_TRUE(job.accumulator == nullptr || job.accumulator[i] == totals[j][i]);
    }
    for (std::size_t b = 0; job.block_square_sums != nullptr && b < squares.size(); ++b) {
      ASSERT_NEAR(job.block_square_sums[b], squares[b], squares[b] * 1e-13);
    }
  }
}

TEST_P(Kernel, BlockSquareSumIsFiniteIffResultIsFinite) {
  for (const DType dtype : kDTypes) {
    for (const float value : {NAN, -INFINITY, 65520.0F, 3e38F}) {
      const TensorView input =
          arena.fill_random(arena.allocate_tensor(kBlockNumel + 3, DType::kFloat32));
      set_element(input, kBlockNumel + 2, value);
      const AccumulateJob job = {.inputs = {.local = input.data},
                                 .result = arena.allocate_tensor(input.numel, dtype),
                                 .block_square_sums = arena.allocate_array<double>(2)};
      run_jobs(&Kernels::accumulate, {job});
      EXPECT_TRUE(std::isfinite(job.block_square_sums[0]));
      EXPECT_EQ(std::isfinite(job.block_square_sums[1]),
                std::isfinite(round_to_dtype(value, dtype)))
          << value;
    }
  }
}

TEST_P(Kernel, CopiesOrZeroFillsUnalignedRanges) {
  const std::byte* source = arena.fill_random(arena.allocate_tensor(20'000, DType::kFloat32)).data;
  std::vector<CopyJob> jobs;
  for (const Elements size : get_boundary_lengths()) {
    jobs.push_back(
        {source + size % 19, make_span(arena.allocate_array<std::byte>(size), Bytes(size))});
    jobs.push_back({nullptr, make_span(arena.allocate_array<std::byte>(size), Bytes(size))});
  }
  run_jobs(&Kernels::copy, jobs);
  for (const auto& [job_source, job_destination] : jobs) {
    const MemorySnapshot expected =
        job_source != nullptr ? MemorySnapshot(job_source, job_source + job_destination.size())
                              : MemorySnapshot(job_destination.size());
    ASSERT_TRUE(std::ranges::equal(job_destination, expected)) << job_destination.size();
  }
}

TEST_P(Kernel, SumReducesPartialSumsPairwise) {
  std::mt19937 rng(1);
  for (const std::size_t value_count : {0, 1, 255, 256, 257, 10'001}) {
    double* values = arena.allocate_array<double>(static_cast<Elements>(value_count));
    double* total = arena.allocate_array<double>(1);
    std::array<double, kPartialSumCount> partials{};
    for (std::size_t i = 0; i < value_count; ++i) {
      values[i] = std::uniform_real_distribution<double>()(rng);
      partials[i % partials.size()] += values[i];
    }
    for (std::size_t half = partials.size() / 2; half > 0; half /= 2) {
      for (std::size_t i = 0; i < half; ++i) partials[i] += partials[i + half];
    }
    run_on_device([&](Kernels::Stream& stream, const PointerRelocator& relocate) {
      get_kernels().sum(stream, {relocate(values), value_count}, relocate(total));
    });
    EXPECT_EQ(*total, partials[0]) << value_count;
  }
}

TEST_P(Kernel, ChecksumsMatchCpuAndDetectChangedByte) {
  constexpr Bytes kChunkSize(8192);
  const ByteSpan buffer =
      arena.fill_random(arena.allocate_tensor(6000, DType::kFloat32)).get_bytes();
  const ByteSpan aligned = buffer.subspan(-(buffer.data() - arena.get_snapshot().data()) & 15);
  auto* sums = arena.allocate_array<std::uint64_t>(3);
  for (const std::size_t size : {1, 8, 9, 16, 30, 8192, 8194, 20'002}) {
    const ByteSpan bytes = aligned.first(size);
    std::vector<std::uint64_t> expected(ceil_div(std::ssize(bytes), kChunkSize.value()));
    cpu::compute_checksums(bytes, kChunkSize, expected.data());
    const auto compute_device_checksums = [&] {
      run_on_device([&](Kernels::Stream& stream, const PointerRelocator& relocate) {
        get_kernels().compute_checksums(
            stream, {{{relocate(bytes.data()), size}, kChunkSize, relocate(sums)}});
      });
      return std::vector(sums, sums + expected.size());
    };
    EXPECT_EQ(compute_device_checksums(), expected) << size;
    bytes.back() ^= std::byte{0x80};
    EXPECT_NE(compute_device_checksums().back(), expected.back()) << size;
  }
}

// In a nearly linear hash, two such changes would cancel with probability 1/2.
TEST(Checksum, DistinguishesAllPairsOfSignFlipsAndUnitChanges) {
  for (const std::uint64_t bit :
       {std::uint64_t{1} << 63, std::uint64_t{1} << 31, std::uint64_t{1}}) {
    std::vector<std::uint64_t> words(64, 0x3f803f803f803f80);
    std::set<std::uint64_t> sums;
    for (std::size_t i = 0; i < words.size(); ++i) {
      for (std::size_t j = 0; j < i; ++j) {
        std::vector<std::uint64_t> changed = words;
        changed[i] ^= bit;
        changed[j] ^= bit;
        std::uint64_t sum = 0;
        cpu::compute_checksums(std::as_bytes(std::span(changed)), kKiB, &sum);
        sums.insert(sum);
      }
    }
    EXPECT_EQ(sums.size(), 64 * 63 / 2) << bit;
  }
}

TEST_P(Kernel, ClipCoefficientUnscalesClipsAndDetectsNonFiniteNorm) {
  const auto compute_norm_result = [&](double sum_of_squares, const GradScaleOptions& options) {
    const double* sum = arena.create_value(sum_of_squares);
    const GradScaleOptions* arena_options = arena.create_value(options);
    GradNormResult* result = arena.create_value(GradNormResult());
    run_on_device([&](Kernels::Stream& stream, const PointerRelocator& relocate) {
      get_kernels().compute_clip_coefficient(stream, relocate(sum), relocate(arena_options),
                                             relocate(result));
    });
    return *result;
  };
  for (const double norm : {0.0, 0.125, 10.0, 1e30}) {
    const GradNormResult clipped = compute_norm_result(std::pow(norm * 1024, 2), {1024, 1});
    EXPECT_DOUBLE_EQ(clipped.norm, norm);
    EXPECT_NEAR(clipped.gradient_scale * 1024 * norm, std::min(norm, 1.0), 1e-6);
    EXPECT_FALSE(clipped.found_inf);
    EXPECT_EQ(compute_norm_result(norm * norm, {.loss_scale = 4}).gradient_scale, 0.25F);
  }
  EXPECT_TRUE(compute_norm_result(INFINITY, {}).found_inf);
  EXPECT_TRUE(compute_norm_result(NAN, {.max_norm = 1}).found_inf);
}

}  // namespace
}  // namespace shardline::ops
