// Checks the timeline against closed-form times. The clock is manual, so no result depends on CPU
// load.
#include "tests/cpp/simulator/timed_mode.h"

#include <gmock/gmock.h>

#include "accelerator/cuda/accelerator.h"
#include "accelerator/cuda/stream.h"
#include "ops/cpu/simd.h"
#include "ops/cuda/kernels.h"
#include "tests/cpp/simulator/simulator.h"

namespace shardline::simulator {
namespace {

using accelerator::Buffer;
using accelerator::Event;
using accelerator::Stream;

constexpr double kMebi = 1 << 20;
// 1 MiB takes 1 s on the link, 1/8 s in device memory and 1/4 s in DRAM. All times are exact.
constexpr Rates kRates = {.link_bytes_per_second = kMebi,
                          .device_memory_bytes_per_second = 8 * kMebi,
                          .flops_per_second = 100,
                          .dram_bytes_per_second = 4 * kMebi};

struct ManualClock final : HostClock {
  Seconds get_time() const override { return time; }
  void sleep_until(Seconds end_time) override { time = std::max(time, end_time); }
  void spin_until(Seconds end_time) override { sleep_until(end_time); }

  Seconds time{};
};

class TimedSimulator : public testing::Test {
 protected:
  void upload(Stream& stream, int mebibytes) const {
    stream.copy(pinned.get_bytes().first(mebibytes << 20),
                memory.get_bytes().first(mebibytes << 20));
  }
  void download(Stream& stream, int mebibytes) const {
    stream.copy(memory.get_bytes().last(mebibytes << 20), pinned.get_bytes().last(mebibytes << 20));
  }
  static void enqueue_flops(Stream& stream, double flop_count) {
    ASSERT_EQ(enqueue_compute(accelerator::cuda::get_cuda_stream(stream), flop_count), cudaSuccess);
  }

  // Returns the clock's time after the wait.
  double wait_for_event(const Event& event) const {
    event.synchronize();
    return clock.time.count();
  }

  ManualClock clock;
  TimedMode timed_mode{0, kRates, clock};
  std::shared_ptr<accelerator::cuda::Accelerator> gpu = accelerator::cuda::create_accelerator(0);
  std::unique_ptr<ops::Kernels> kernels = ops::cuda::create_kernels();
  Buffer memory = gpu->allocate(kMiB * 8);
  Buffer pinned = gpu->allocate_pinned(kMiB * 8, kDiskAlignment);
  std::unique_ptr<Stream> first_stream = gpu->create_stream("first");
  std::unique_ptr<Stream> second_stream = gpu->create_stream("second");
  std::unique_ptr<Stream> third_stream = gpu->create_stream("third");
};

TEST_F(TimedSimulator, PipelineTimeEqualsCriticalPath) {
  // Upload:   0-2, 2-4,  4-6
  // Compute:  2-5, 5-8,  8-11
  // Download: 5-6, 8-9, 11-12
  std::vector<Event> download_events;
  for (int unit = 0; unit < 3; ++unit) {
    upload(*first_stream, 2);
    second_stream->wait_event(first_stream->record_event());
    enqueue_flops(*second_stream, 300);
    third_stream->wait_event(second_stream->record_event());
    download(*third_stream, 1);
    download_events.push_back(third_stream->record_event());
  }
  EXPECT_EQ(clock.time.count(), 0);
  EXPECT_EQ(wait_for_event(download_events[0]), 6);
  EXPECT_EQ(wait_for_event(download_events[1]), 9);
  EXPECT_EQ(wait_for_event(download_events[2]), 12);
}

TEST_F(TimedSimulator, StreamsShareLinkOnlyInSameDirection) {
  upload(*first_stream, 2);
  upload(*second_stream, 3);
  download(*third_stream, 1);
  EXPECT_EQ(wait_for_event(third_stream->record_event()), 1);
  EXPECT_EQ(wait_for_event(first_stream->record_event()), 2);
  EXPECT_EQ(wait_for_event(second_stream->record_event()), 5);
}

TEST_F(TimedSimulator, LaterCopyBackfillsIdleLinkTime) {
  enqueue_flops(*first_stream, 300);
  upload(*first_stream, 2);   // 3-5
  upload(*second_stream, 1);  // 0-1
  upload(*third_stream, 4);   // 1-3 and 5-7
  EXPECT_EQ(wait_for_event(second_stream->record_event()), 1);
  EXPECT_EQ(wait_for_event(first_stream->record_event()), 5);
  EXPECT_EQ(wait_for_event(third_stream->record_event()), 7);
}

TEST_F(TimedSimulator, WorkStartsNoEarlierThanItsEnqueue) {
  upload(*first_stream, 1);
  clock.time = Seconds(10);
  upload(*first_stream, 1);
  const Event upload_event = first_stream->record_event();
  clock.time = Seconds(10.5);
  EXPECT_FALSE(upload_event.is_done());
  clock.time = Seconds(11);
  EXPECT_TRUE(upload_event.is_done());
}

TEST_F(TimedSimulator, FreeingDeviceMemoryWaitsForAllStreams) {
  upload(*first_stream, 1);
  enqueue_flops(*second_stream, 700);
  gpu->allocate(kKiB);
  EXPECT_EQ(clock.time.count(), 7);
}

TEST_F(TimedSimulator, KernelTimeEqualsBytesOverDeviceMemoryRate) {
  // No kernel accesses these tensors in timed mode, so they may overlap.
  constexpr Elements kNumel = 1 << 20;
  std::byte* data = memory.get_bytes().data();
  const TensorView tensor = {data, kNumel, DType::kBFloat16};
  float* floats = memory.as<float>().data();
  const auto wait_and_count_mebibytes = [&] {
    const double start_time = clock.time.count();
    return (wait_for_event(first_stream->record_event()) - start_time) * 8;
  };

  kernels->apply_adam(*first_stream, {{tensor, data, data, floats, floats}});
  EXPECT_EQ(wait_and_count_mebibytes(), 2 + 2 * (2 + 2 + 4 + 4));
  kernels->accumulate(*first_stream, {{.inputs = {.dtype = DType::kBFloat16, .local = data},
                                       .previous = {data, kNumel, DType::kFloat32},
                                       .result = tensor,
                                       .accumulator = floats}});
  EXPECT_EQ(wait_and_count_mebibytes(), 2 + 4 + 2 + 4);
  first_stream->copy(memory.get_bytes().first(3 * kNumel), memory.get_bytes().last(3 * kNumel));
  EXPECT_EQ(wait_and_count_mebibytes(), 3 + 3);
  first_stream->fill_zero(memory.get_bytes());
  EXPECT_EQ(wait_and_count_mebibytes(), 8);
}

TEST_F(TimedSimulator, CpuKernelUsesDramBandwidthLeftByCopies) {
  upload(*first_stream, 2);
  download(*second_stream, 1);
  // 2 MiB in the first second, 3 MiB in the next, then 4 MiB a second.
  run_host_kernel(0, kMiB * 11, [] {});
  EXPECT_EQ(clock.time.count(), 3.5);

  // A copy that starts while the kernel runs delays it too: 4 MiB in 1 s, then 3 MiB in 1 s.
  run_host_kernel(0, kMiB * 7, [&] {
    clock.time += Seconds(1);
    upload(*first_stream, 4);
  });
  EXPECT_EQ(clock.time.count(), 5.5);

  // A kernel that is slower than DRAM is not delayed.
  run_host_kernel(0, kMiB, [&] { clock.time += Seconds(2); });
  EXPECT_EQ(clock.time.count(), 7.5);
}

TEST_F(TimedSimulator, CopiesControlDataButNotTensors) {
  pinned.get_bytes()[0] = std::byte{7};
  upload(*first_stream, 1);
  first_stream->copy(pinned.get_bytes().first(1), memory.get_bytes().subspan(1, 1));
  first_stream->copy(memory.get_bytes().first(2), pinned.get_bytes().first(2));
  first_stream->synchronize();
  EXPECT_THAT(pinned.as<std::uint8_t>().first(2), testing::ElementsAre(0, 7));
}

TEST_F(TimedSimulator, ChecksumsEqualCpuChecksumsOfZeros) {
  const std::vector<std::byte> zeros(2 * 1024 + 12);
  std::vector<std::uint64_t> expected(3);
  ops::cpu::compute_checksums(zeros, kKiB, expected.data());

  const std::span checksums = memory.as<std::uint64_t>().last(3);
  kernels->compute_checksums(*first_stream,
                             {{memory.get_bytes().first(zeros.size()), kKiB, checksums.data()}});
  first_stream->copy(std::as_bytes(checksums), pinned.get_bytes().first(checksums.size_bytes()));
  first_stream->synchronize();
  EXPECT_THAT(pinned.as<std::uint64_t>().first(3), testing::ElementsAreArray(expected));
}

TEST_F(TimedSimulator, ReportsViolationForWorkWithoutCost) {
  const auto enqueue_collective = [] { enqueue_work(nullptr, {"a collective", [] {}}); };
  EXPECT_THAT(collect_violations(enqueue_collective),
              testing::ElementsAre(testing::HasSubstr("a collective has no Cost")));
}

}  // namespace
}  // namespace shardline::simulator
