#include <cmath>
#include <numeric>

#include <gmock/gmock.h>
#include <hwy/targets.h>

#include "ops/compression.h"
#include "tests/cpp/ops/arena.h"
#include "tests/cpp/support/devices.h"

namespace shardline::ops {
namespace {

using testing::ElementsAre;
using Values = std::vector<float>;

// Runs compression kernels on a device copy of `arena`, whose arrays have only element alignment
// and are separated by guard bytes.
class KernelHarness {
 public:
  KernelHarness(const std::string& device, int thread_count)
      : thread_pool_(thread_count),
        accelerator_(tests::make_device(device).accelerator),
        compression_(create_compression(*accelerator_, thread_pool_)),
        device_buffer_(accelerator_->allocate(kMiB * 4)),
        host_buffer_(accelerator_->allocate_pinned(device_buffer_.size(), kDiskAlignment)) {}

  Arena arena;

  // Returns the device address that corresponds to `host_pointer`, which points into `arena`.
  template <class T>
  T* to_device_pointer(T* host_pointer) const {
    const auto offset =
        reinterpret_cast<const std::byte*>(host_pointer) - arena.get_snapshot().data();
    return reinterpret_cast<T*>(device_buffer_.get_bytes().data() + offset);
  }
  float* create_random_array(Elements numel) {
    return arena.fill_random(arena.allocate_tensor(numel, DType::kFloat32)).as<float>();
  }
  std::span<float> create_array(const Values& values) {
    float* array = arena.allocate_array<float>(std::ssize(values));
    return {array, std::ranges::copy(values, array).out};
  }

  // Runs each list of jobs on the arena.
  template <class... Jobs>
  void run_jobs(const std::vector<Jobs>&... jobs) {
    run_on_device([&] { (compression_->run(get_stream(), jobs), ...); });
  }
  void orthonormalize(const std::vector<LowRankMatrix>& matrices) {
    run_on_device([&] { compression_->orthonormalize(get_stream(), matrices); });
  }

 private:
  accelerator::Stream& get_stream() const { return accelerator_->get_current_stream(); }

  void run_on_device(const std::function<void()>& body) {
    const std::size_t size = arena.get_snapshot().size();
    ASSERT_LE(size, host_buffer_.get_bytes().size());
    const ByteSpan host = host_buffer_.get_bytes().first(size);
    std::ranges::copy(arena.get_snapshot(), host.begin());
    get_stream().copy(host, device_buffer_.get_bytes().first(size));
    body();
    get_stream().copy(device_buffer_.get_bytes().first(size), host);
    get_stream().synchronize();
    arena.restore_snapshot({host.begin(), host.end()});
    EXPECT_TRUE(arena.are_guards_intact());
  }

  cpu::ThreadPool thread_pool_;
  std::shared_ptr<accelerator::Accelerator> accelerator_;
  std::unique_ptr<CompressionKernels> compression_;
  accelerator::Buffer device_buffer_;
  accelerator::Buffer host_buffer_;
};

// The shapes cover all SIMD tail widths, multiple strips, partial strips, partial vector groups and
// multiple thread pool tasks.
void run_low_rank_kernels(KernelHarness& harness) {
  constexpr std::array<std::array<int, 3>, 6> kShapes = {
      {{2, 1, 1}, {7, 15, 3}, {70, 33, 1}, {9, 1100, 6}, {300, 257, 2}, {21, 48, 9}}};
  std::vector<LowRankMatrix> matrices;
  std::vector<NormalizeJob> normalize_jobs;
  std::vector<MultiplyRowsJob> multiply_rows_jobs;
  std::vector<MultiplyColumnsJob> multiply_columns_jobs;
  std::vector<ReconstructJob> reconstruct_jobs;
  const float* used_flag = harness.to_device_pointer(harness.arena.create_value(0.5F));
  for (const auto [row_count, column_count, rank] : kShapes) {
    const Elements right_numel = ceil_div(row_count, get_strip_height(rank)) * rank * column_count;
    const LowRankMatrix matrix = {
        harness.to_device_pointer(harness.create_random_array(row_count * column_count)),
        row_count,
        column_count,
        rank,
        harness.to_device_pointer(harness.arena.allocate_array<float>(rank * row_count)),
        harness.to_device_pointer(harness.create_random_array(right_numel))};
    matrices.push_back(matrix);
    normalize_jobs.push_back(
        {rank % 2 == 0 ? matrix.right : nullptr, matrix.right, column_count, rank, 0, 7});
    multiply_rows_jobs.push_back({matrix});
    multiply_columns_jobs.push_back({matrix});
    const Elements split_index = row_count * column_count / 3 + 1;
    reconstruct_jobs.push_back({matrix, 0, split_index, 1, used_flag});
    reconstruct_jobs.push_back({matrix, split_index, row_count * column_count, 3, used_flag,
                                harness.to_device_pointer(harness.arena.allocate_array<float>(
                                    row_count * column_count - split_index))});
  }
  harness.run_jobs(normalize_jobs, multiply_rows_jobs);
  harness.orthonormalize(matrices);
  harness.run_jobs(multiply_columns_jobs, reconstruct_jobs);
}

void run_quantization_kernels(KernelHarness& harness) {
  constexpr std::array<std::pair<Elements, ChannelLayout>, 5> kCases = {
      {{1, {1}}, {45, {1}}, {100, {7, 3}}, {4099, {5000, 900}}, {70'001, {333, 332}}}};
  std::vector<AbsmaxJob> absmax_jobs;
  std::vector<QuantizeJob> quantize_jobs;
  std::vector<DequantizeJob> dequantize_jobs;
  for (const auto& [numel, channels] : kCases) {
    const Elements stride = channels.count_channels(numel) + ceil_div(numel, 4);  // In floats.
    const int input_count = numel > 5000 ? 2 : 3;
    float* messages =
        harness.to_device_pointer(harness.arena.allocate_array<float>(stride * input_count));
    auto* codes = reinterpret_cast<std::int8_t*>(messages + channels.count_channels(numel));
    for (int input_index = 0; input_index < input_count; ++input_index) {
      TensorView values =
          harness.arena.fill_random(harness.arena.allocate_tensor(numel, kDTypes.at(input_index)));
      values.data = harness.to_device_pointer(values.data);
      absmax_jobs.push_back({values, channels, messages + stride * input_index});
      quantize_jobs.push_back(
          {values, channels, absmax_jobs.back().absmax, codes + 4 * stride * input_index});
    }
    for (const int used_input_count : {1, input_count}) {
      dequantize_jobs.push_back(
          {codes, messages, channels, used_input_count, size_of<float>(stride),
           harness.to_device_pointer(harness.arena.allocate_array<float>(numel)), numel});
    }
  }
  harness.run_jobs(absmax_jobs, quantize_jobs, dequantize_jobs);
}

MemorySnapshot run_all_kernels(const std::string& device, int thread_count) {
  KernelHarness harness(device, thread_count);
  run_low_rank_kernels(harness);
  run_quantization_kernels(harness);
  return harness.arena.get_snapshot();
}

TEST(CpuCompressionKernels, AllSimdTargetsAreBitwiseEqual) {
  const MemorySnapshot expected = run_all_kernels("cpu", 1);
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_TRUE(is_bitwise_equal(run_all_kernels("cpu", 1), expected)) << hwy::TargetName(target);
  }
  hwy::SetSupportedTargetsForTest(0);
}

using CompressionKernelTest = tests::DeviceTest;

TEST_P(CompressionKernelTest, IsBitwiseEqualToSingleThreadedCpu) {
  EXPECT_TRUE(is_bitwise_equal(run_all_kernels(GetParam(), 3), run_all_kernels("cpu", 1)));
}

TEST_P(CompressionKernelTest, OrthonormalizeZeroesOnlyLinearlyDependentVectors) {
  constexpr Elements kLength = 300;
  KernelHarness harness(GetParam(), 1);
  float* factor = harness.create_random_array(6 * kLength);
  const auto get_vector = [&](int k) { return factor + k * kLength; };
  for (Elements i = 0; i < kLength; ++i) {
    get_vector(1)[i] = 0;
    get_vector(2)[i] = 3 * get_vector(0)[i];
    get_vector(3)[i] = get_vector(0)[i] + 2e-4F * get_vector(3)[i];
    get_vector(4)[i] *= 1e30F;
    get_vector(5)[i] *= 1e-30F;
  }
  harness.orthonormalize(
      {{.row_count = kLength, .rank = 6, .left = harness.to_device_pointer(factor)}});
  for (int j = 0; j < 6; ++j) {
    for (int k = 0; k <= j; ++k) {
      EXPECT_NEAR(std::inner_product(get_vector(j), get_vector(j + 1), get_vector(k), 0.0),
                  j == k && j != 1 && j != 2, 1e-6)
          << j << " with " << k;
    }
  }
}

TEST_P(CompressionKernelTest, QuantizationRoundsToEvenAndPropagatesNonFiniteValues) {
  KernelHarness harness(GetParam(), 1);
  const std::span values = harness.create_array({-254, 1, 3, 0, 0, 0, 1e-40F, 1e-37F, 0,  //
                                                 1, NAN, 2, 0, -INFINITY, 2});
  const ConstTensorView view = view_of({harness.to_device_pointer(values.data()), values.size()});
  float* absmax = harness.to_device_pointer(harness.arena.allocate_array<float>(5));
  std::int8_t* codes = harness.to_device_pointer(harness.arena.allocate_array<std::int8_t>(15));
  harness.run_jobs(std::vector{AbsmaxJob{view, {3}, absmax}},
                   std::vector{QuantizeJob{view, {3}, absmax, codes}},
                   std::vector{DequantizeJob{
                       codes, absmax, {3}, 1, {}, harness.to_device_pointer(values.data()), 15}});
  EXPECT_THAT(Values(&values[0], &values[9]), ElementsAre(-254, 0, 4, 0, 0, 0, 0, 0, 0));
  for (const float value : values.subspan(9)) EXPECT_FALSE(std::isfinite(value));
}

SHARDLINE_INSTANTIATE_DEVICE_TESTS(CompressionKernelTest);

}  // namespace
}  // namespace shardline::ops
