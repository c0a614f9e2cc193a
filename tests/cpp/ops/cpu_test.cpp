#include <sys/mman.h>

#include <hwy/targets.h>
#include <tbb/global_control.h>

#include "ops/cpu/thread_pool.h"
#include "tests/cpp/ops/arena.h"

namespace shardline::ops {
namespace {

// With lr = 0, no gradient changes the master.
constexpr AdamOptions kZeroLrOptions = {0, 0.9, 0.999, 1e-8, 0, true};

class CpuKernel : public testing::Test {
 protected:
  void TearDown() override {
    hwy::SetSupportedTargetsForTest(0);
    EXPECT_TRUE(arena.are_guards_intact());
  }

  // Runs `body` on each SIMD target, from the same initial memory, and returns a snapshot of each
  // result.
  std::vector<MemorySnapshot> run_on_every_target(const std::function<void()>& body) {
    const MemorySnapshot before = arena.get_snapshot();
    std::vector<MemorySnapshot> results;
    hwy::SetSupportedTargetsForTest(0);
    for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
      SCOPED_TRACE(hwy::TargetName(target));
      hwy::SetSupportedTargetsForTest(target);
      EXPECT_EQ(cpu::get_simd_target(), hwy::TargetName(target));
      arena.restore_snapshot(before);
      body();
      results.push_back(arena.get_snapshot());
    }
    EXPECT_FALSE(results.empty());
    return results;
  }

  // Returns a job at step 2, with zero moments and gradients.
  AdamJob make_no_op_job(Elements numel, DType dtype) {
    const AdamJob job = arena.make_adam_job(numel, dtype, kZeroLrOptions);
    std::ranges::fill(get_gradient_view(job).get_bytes(), std::byte{0});
    run_single_threaded(job);
    *remove_const(job.scalars) = compute_adam_scalars(kZeroLrOptions, 2);
    return job;
  }

  static std::vector<float> read_masters(const AdamJob& job) {
    std::vector<float> values(job.weight.numel);
    cpu::read_master(job.weight, job.master, values);
    return values;
  }

  Arena arena;
};

TEST_F(CpuKernel, AllSimdTargetsAreBitwiseEqual) {
  const auto adam_jobs = arena.make_adam_jobs(get_boundary_lengths());
  const auto accumulate_jobs = arena.make_accumulate_jobs(get_boundary_lengths());
  const std::vector<MemorySnapshot> results = run_on_every_target([&] {
    for (const AdamJob& job : adam_jobs) run_single_threaded(job);
    for (const AccumulateJob& job : accumulate_jobs) run_single_threaded(job);
  });
  for (const MemorySnapshot& result : results) EXPECT_TRUE(is_bitwise_equal(result, results[0]));
}

TEST_F(CpuKernel, CastsMatchScalarConversionsOnAllTargets) {
  // Values around every rounding tie of both formats, excluding fp32's denormals.
  std::vector<float> values = {0.0F, -0.0F, INFINITY, -INFINITY};
  for (std::uint32_t bits = 0x00800000; bits < 0x7f800000; bits += 0x1000) {
    for (const std::uint32_t nearby_bits : {bits, bits + 1, bits + 0xfff}) {
      values.push_back(std::bit_cast<float>(nearby_bits | (bits << 12 & 0x80000000)));
    }
  }
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    std::vector<std::uint16_t> expected(values.size());
    std::ranges::transform(values, expected.begin(),
                           dtype == DType::kFloat16 ? float_to_fp16 : float_to_bf16);
    const AccumulateJob job = {.inputs = {.local = const_view_of(values).data},
                               .result = arena.allocate_tensor(std::ssize(values), dtype)};
    run_on_every_target([&] {
      run_single_threaded(job);
      EXPECT_TRUE(std::equal(expected.begin(), expected.end(), job.result.as<std::uint16_t>()));
    });
  }
}

std::vector<AdamJob> split_job(const AdamJob& full_job, int chunk_count) {
  const auto [data, numel, dtype] = full_job.weight;
  std::vector<AdamJob> jobs(chunk_count, full_job);
  for (int chunk = 0; chunk < chunk_count; ++chunk) {
    const Elements offset = numel * chunk / chunk_count;
    AdamJob& job = jobs[chunk];
    job.weight = full_job.weight.slice(offset, numel * (chunk + 1) / chunk_count - offset);
    job.gradient += get_size_in_bytes(offset, dtype).value();
    job.master += get_master_size(offset, dtype).value();
    job.exp_avg += offset;
    job.exp_avg_sq += offset;
  }
  return jobs;
}

TEST_F(CpuKernel, ResultIsIndependentOfChunkAndThreadCount) {
  constexpr Elements kNumel = 50'001;
  constexpr int kStepCount = 50;
  // Allows 3 threads even on a machine with fewer CPUs.
  const tbb::global_control parallelism_override(tbb::global_control::max_allowed_parallelism, 3);
  for (const DType dtype : kDTypes) {
    AdamJob job = arena.make_adam_job(kNumel, dtype);
    const TensorView gradients =
        arena.fill_random(arena.allocate_tensor(kNumel + kStepCount, dtype));
    const MemorySnapshot before = arena.get_snapshot();
    const auto run_steps = [&](int chunk_count, int thread_count) {
      const cpu::ThreadPool thread_pool(thread_count);
      arena.restore_snapshot(before);
      for (int step = 1; step <= kStepCount; ++step) {
        const AdamScalars scalars = compute_adam_scalars(kAdamW, step);
        job.scalars = &scalars;
        job.gradient = gradients.slice(step, kNumel).data;
        thread_pool.run(split_job(job, chunk_count));
      }
      return arena.get_snapshot();
    };
    const MemorySnapshot expected = run_steps(1, 1);
    EXPECT_FALSE(is_bitwise_equal(expected, before));
    EXPECT_TRUE(is_bitwise_equal(run_steps(7, 1), expected));
    EXPECT_TRUE(is_bitwise_equal(run_steps(1, 3), expected));
    EXPECT_TRUE(is_bitwise_equal(run_steps(7, 3), expected));
  }
}

TEST_F(CpuKernel, Bf16TieMovesMasterOneUlpTowardsEvenWeight) {
  struct Case {
    std::uint32_t exact;
    std::uint16_t weight;
    std::uint32_t master;
  };
  const AdamJob job = make_no_op_job(1, DType::kBFloat16);
  for (const Case& tie :
       {Case{0x3f808000, 0x3f80, 0x3f807fff}, Case{0x3f818000, 0x3f82, 0x3f818001},
        Case{0xbf808000, 0xbf80, 0xbf807fff}, Case{0xbf818000, 0xbf82, 0xbf818001},
        Case{0x3f808001, 0x3f81, 0x3f808001}, Case{0x3f817fff, 0x3f81, 0x3f817fff}}) {
    run_on_every_target([&] {
      set_element(job.weight, 0, 1);
      *reinterpret_cast<std::int16_t*>(job.master) = 0;
      remove_const(job.scalars)->decay_multiplier = std::bit_cast<float>(tie.exact);
      run_single_threaded(job);
      EXPECT_EQ(*job.weight.as<std::uint16_t>(), tie.weight);
      EXPECT_EQ(std::bit_cast<std::uint32_t>(read_masters(job)[0]), tie.master);
    });
  }
}

TEST_F(CpuKernel, PreservesExternallyWrittenBf16Weights) {
  std::vector<std::uint16_t> weights = {0x0000, 0x8000};
  // Up to the smallest normal weight, a master can be denormal and is flushed.
  for (int bits = 0x0081; bits <= 0x7f80; ++bits) {
    weights.push_back(bits);
    weights.push_back(bits | 0x8000);
  }
  const AdamJob job = make_no_op_job(std::ssize(weights), DType::kBFloat16);
  for (const std::int16_t remainder : {-32767, -1, 0, 1, 32767}) {
    std::ranges::copy(weights, job.weight.as<std::uint16_t>());
    std::fill_n(reinterpret_cast<std::int16_t*>(job.master), weights.size(), remainder);
    run_on_every_target([&] {
      const std::vector<float> before = read_masters(job);
      run_single_threaded(job);
      for (std::size_t i = 0; i < weights.size(); ++i) {
        ASSERT_EQ(float_to_bf16(before[i]), weights[i]) << remainder;
        ASSERT_EQ(job.weight.as<std::uint16_t>()[i], weights[i]) << remainder;
      }
      EXPECT_EQ(before[0], 0);
      EXPECT_EQ(read_masters(job), before);
    });
  }
}

TEST_F(CpuKernel, ExternallyWrittenFp16WeightReplacesMaster) {
  const AdamJob job = make_no_op_job(4, DType::kFloat16);
  std::fill_n(reinterpret_cast<float*>(job.master), 4, 1.0001F);
  const std::array<float, 4> weights = {1, 2, 0, INFINITY};
  for (int i = 0; i < 4; ++i) set_element(job.weight, i, weights[i]);
  run_on_every_target([&] {
    run_single_threaded(job);
    EXPECT_EQ(read_masters(job), (std::vector<float>{1.0001F, 2, 0, INFINITY}));
    for (int i = 0; i < 4; ++i) EXPECT_EQ(get_element(job.weight, i), weights[i]);
  });
}

TEST_F(CpuKernel, FlushesDenormalsOnlyInsideKernels) {
  constexpr float kMinNormal = std::numeric_limits<float>::min();
  const AdamJob adam_job = make_no_op_job(1, DType::kFloat32);
  *adam_job.exp_avg_sq = kMinNormal;
  const TensorView input = arena.allocate_tensor(1, DType::kFloat32);
  set_element(input, 0, kMinNormal / 2);
  const AccumulateJob accumulate_job = {.inputs = {.local = input.data},
                                        .divisor = 0.25F,
                                        .result = arena.allocate_tensor(1, DType::kFloat32)};
  run_on_every_target([&] {
    run_single_threaded(adam_job);
    run_single_threaded(accumulate_job);
    EXPECT_EQ(std::bit_cast<std::uint32_t>(*adam_job.exp_avg_sq), 0U);  // A denormal result.
    EXPECT_EQ(get_element(accumulate_job.result, 0), 0);                // A denormal input.
    volatile float value = kMinNormal;
    value = value / 2;
    EXPECT_EQ(value * 2, kMinNormal);
  });
}

TEST_F(CpuKernel, SupportsOffsetsAbove32Bits) {
  constexpr Elements kBegin = (Elements{1} << 32) + kBlockNumel;
  constexpr Elements kNumel = 300;
  constexpr Elements kEnd = kBegin + kNumel;
  constexpr std::size_t kBufferSize = kEnd * sizeof(float);
  constexpr std::size_t kMappingSize = kBufferSize * 6;
  void* mapping = mmap(nullptr, kMappingSize, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) GTEST_SKIP() << "This system does not overcommit address space.";
  const auto get_buffer = [&](int index) {
    return static_cast<std::byte*>(mapping) + index * kBufferSize;
  };

  const AdamJob low_offset_job = arena.make_adam_job(kNumel, DType::kBFloat16);
  AdamJob high_offset_job = low_offset_job;
  high_offset_job.weight = {get_buffer(0), kEnd, DType::kBFloat16};
  high_offset_job.gradient = get_buffer(1);
  high_offset_job.master = get_buffer(2);
  high_offset_job.exp_avg = reinterpret_cast<float*>(get_buffer(3));
  high_offset_job.exp_avg_sq = reinterpret_cast<float*>(get_buffer(4));
  const TensorView weights = high_offset_job.weight.slice(kBegin, kNumel);
  std::ranges::copy(low_offset_job.weight.get_bytes(), weights.data);
  std::ranges::copy(get_gradient_view(low_offset_job).get_bytes(),
                    get_gradient_view(high_offset_job).slice(kBegin, kNumel).data);
  run_single_threaded(low_offset_job);
  cpu::apply_adam(high_offset_job, kBegin, kEnd);
  EXPECT_TRUE(std::ranges::equal(weights.get_bytes(), low_offset_job.weight.get_bytes()));
  EXPECT_TRUE(std::equal(low_offset_job.exp_avg, low_offset_job.exp_avg + kNumel,
                         high_offset_job.exp_avg + kBegin));

  const AccumulateJob negate_job = {
      .inputs = {.dtype = DType::kBFloat16, .local = high_offset_job.weight.data},
      .divisor = -1,
      .result = high_offset_job.weight,
      .accumulator = high_offset_job.exp_avg,
      .block_square_sums = reinterpret_cast<double*>(get_buffer(5))};
  cpu::accumulate(negate_job, kBegin, kEnd);
  EXPECT_EQ(get_element(weights, kNumel - 1), -get_element(low_offset_job.weight, kNumel - 1));
  EXPECT_EQ(negate_job.accumulator[kEnd - 1], -get_element(weights, kNumel - 1));
  EXPECT_GT(negate_job.block_square_sums[kEnd / kBlockNumel], 0);
  munmap(mapping, kMappingSize);
}

}  // namespace
}  // namespace shardline::ops
