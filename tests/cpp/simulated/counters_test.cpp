#include <thread>

#include <gtest/gtest.h>

#include "accelerator/cuda/accelerator.h"
#include "ops/cuda/kernels.h"
#include "tests/cpp/simulator/simulator.h"

namespace shardline::simulator {
namespace {

class SimulatorCounters : public testing::Test {
 protected:
  std::int64_t get_increase(std::int64_t Counters::*counter) const {
    return get_counters(0).*counter - initial_counters.*counter;
  }

  std::shared_ptr<accelerator::cuda::Accelerator> gpu = accelerator::cuda::create_accelerator(0);
  accelerator::Buffer memory = gpu->allocate(kKiB);
  accelerator::Buffer pinned = gpu->allocate_pinned(kKiB, kDiskAlignment);
  std::unique_ptr<accelerator::Stream> stream = gpu->create_stream("counted");
  Counters initial_counters = get_counters(0);
};

TEST_F(SimulatorCounters, CountsCopiedBytesByDirection) {
  stream->copy(pinned.get_bytes().first(100), memory.get_bytes().first(100));
  stream->copy(memory.get_bytes().first(20), pinned.get_bytes().first(20));
  stream->copy(memory.get_bytes().first(3), memory.get_bytes().last(3));
  stream->fill_zero(memory.get_bytes());
  EXPECT_EQ(get_increase(&Counters::host_to_device_bytes), 100);
  EXPECT_EQ(get_increase(&Counters::device_to_host_bytes), 20);
  EXPECT_EQ(get_increase(&Counters::device_to_device_bytes), 3);
}

TEST_F(SimulatorCounters, CountsCopyKernelBytesExceptZeroFills) {
  ops::cuda::create_kernels()->copy(*stream,
                                    {{memory.get_bytes().data(), memory.get_bytes().last(64)},
                                     {nullptr, memory.get_bytes().subspan(512, 32)}});
  EXPECT_EQ(get_increase(&Counters::device_to_device_bytes), 64);
}

TEST_F(SimulatorCounters, CountsGraphCopiesAtEachReplay) {
  const auto graph = gpu->create_graph();
  graph->capture(
      [&](accelerator::Stream& target) { target.copy(pinned.get_bytes(), memory.get_bytes()); });
  EXPECT_EQ(get_increase(&Counters::host_to_device_bytes), 0);
  graph->replay(*stream);
  graph->replay(*stream);
  EXPECT_EQ(get_increase(&Counters::host_to_device_bytes), 2048);
}

TEST_F(SimulatorCounters, CountsOnlyBlockingWaitsOfCallingThread) {
  stream->fill_zero(memory.get_bytes());
  const accelerator::Event event = stream->record_event();
  gpu->get_current_stream().wait_event(event);
  std::thread([&] { event.synchronize(); }).join();
  EXPECT_TRUE(event.is_done());
  EXPECT_EQ(get_increase(&Counters::blocking_wait_count), 0);

  event.synchronize();
  EXPECT_EQ(get_increase(&Counters::blocking_wait_count), 1);
  memory = {};  // Calls cudaDeviceSynchronize.
  EXPECT_EQ(get_increase(&Counters::blocking_wait_count), 2);
}

TEST_F(SimulatorCounters, CountsDeviceAllocationsButNotPinnedMemory) {
  for (int index = 0; index < 3; ++index) gpu->allocate(kKiB);
  gpu->allocate_pinned(kKiB, kDiskAlignment);
  EXPECT_EQ(get_increase(&Counters::device_allocation_count), 3);
}

}  // namespace
}  // namespace shardline::simulator
