// The contract of every Accelerator. In these tests the host never accesses device memory, copies
// are between device and pinned memory, and streams are synchronized before memory is freed.
#include <algorithm>
#include <array>
#include <numeric>

#include "base/error.h"
#include "tests/cpp/support/devices.h"

namespace shardline::accelerator {
namespace {

// Large enough that a copy is still running when incorrectly unsynchronized work starts.
constexpr int kNumel = 1 << 20;

std::vector<int> make_sequence(int first_value) {
  std::vector<int> values(kNumel);
  std::iota(values.begin(), values.end(), first_value);
  return values;
}

std::vector<int> read_values(const Buffer& pinned_buffer) {
  return {pinned_buffer.as<int>().begin(), pinned_buffer.as<int>().end()};
}

std::uintptr_t get_address(const Buffer& buffer) {
  return reinterpret_cast<std::uintptr_t>(buffer.get_bytes().data());
}

class Contract : public tests::DeviceTest {
 protected:
  Buffer create_pinned_buffer(const std::vector<int>& values) const {
    Buffer buffer = get_accelerator().allocate_pinned(size_of<int>(kNumel), kDiskAlignment);
    std::ranges::copy(values, buffer.as<int>().begin());
    return buffer;
  }
};

SHARDLINE_INSTANTIATE_DEVICE_TESTS(Contract);

TEST_P(Contract, PinnedMemoryHasTheRequestedAlignment) {
  for (const Bytes alignment : {Bytes(1), Bytes(64), kDiskAlignment, kKiB * 64, kMiB * 4}) {
    for (const Bytes size : {Bytes(1), Bytes(4097), kMiB * 2 + Bytes(1)}) {
      const Buffer buffer = get_accelerator().allocate_pinned(size, alignment);
      ASSERT_EQ(buffer.size(), size);
      EXPECT_EQ(get_address(buffer) % alignment.value(), 0U);
      buffer.get_bytes().front() = buffer.get_bytes().back() = std::byte{1};
    }
  }
}

TEST_P(Contract, DeviceMemoryIsAligned) {
  for (const Bytes size : {Bytes(0), Bytes(1), Bytes(257), kMiB * 3}) {
    const Buffer buffer = get_accelerator().allocate(size);
    EXPECT_EQ(buffer.size(), size);
    EXPECT_EQ(get_address(buffer) % 256, 0U);
  }
}

TEST_P(Contract, BuffersOutliveTheirAccelerator) {
  tests::Device other_device = tests::make_device(GetParam());
  const Buffer device_buffer = other_device.accelerator->allocate(kKiB);
  const Buffer pinned_buffer = other_device.accelerator->allocate_pinned(kKiB, kDiskAlignment);
  pinned_buffer.as<int>().back() = 7;
  other_device.kernels.reset();
  other_device.accelerator.reset();
  EXPECT_EQ(pinned_buffer.as<int>().back(), 7);
}

TEST_P(Contract, CopiesRoundTripInStreamOrder) {
  std::vector<int> expected = make_sequence(1);
  const Buffer input = create_pinned_buffer(expected);
  const Buffer output = create_pinned_buffer(make_sequence(-9));
  const Buffer device_buffer = get_accelerator().allocate(input.size());
  const auto stream = get_accelerator().create_stream("a name that exceeds the thread name limit");
  stream->copy(input.get_bytes(), device_buffer.get_bytes());
  stream->fill_zero(device_buffer.get_bytes().subspan(5, 1001));
  stream->copy(device_buffer.get_bytes(), output.get_bytes());
  stream->synchronize();

  std::ranges::fill(std::as_writable_bytes(std::span(expected)).subspan(5, 1001), std::byte{0});
  EXPECT_EQ(read_values(output), expected);
}

TEST_P(Contract, EventsOrderStreams) {
  const auto upload_stream = get_accelerator().create_stream("upload");
  const auto download_stream = get_accelerator().create_stream("download");
  const Buffer device_buffer = get_accelerator().allocate(size_of<int>(kNumel));
  for (Stream* reader_stream : {download_stream.get(), &get_accelerator().get_current_stream()}) {
    const std::array input = {create_pinned_buffer(make_sequence(1)),
                              create_pinned_buffer(make_sequence(2))};
    const std::array output = {create_pinned_buffer(make_sequence(0)),
                               create_pinned_buffer(make_sequence(0))};
    for (int iteration = 0; iteration < 2; ++iteration) {
      for (int delay = 0; delay < 8; ++delay) upload_stream->fill_zero(device_buffer.get_bytes());
      upload_stream->copy(input[iteration].get_bytes(), device_buffer.get_bytes());
      reader_stream->wait_event(upload_stream->record_event());
      reader_stream->copy(device_buffer.get_bytes(), output[iteration].get_bytes());
      upload_stream->wait_event(reader_stream->record_event());
    }
    upload_stream->synchronize();
    EXPECT_EQ(read_values(output[0]), make_sequence(1));
    EXPECT_EQ(read_values(output[1]), make_sequence(2));
  }
}

TEST_P(Contract, DefaultAndSynchronizedEventsAreDone) {
  const auto stream = get_accelerator().create_stream("test");
  EXPECT_TRUE(Event().is_done());
  stream->wait_event(Event());
  const Event event = stream->record_event();
  event.synchronize();
  EXPECT_TRUE(event.is_done());
}

TEST_P(Contract, StreamDestructorWaitsForEnqueuedWork) {
  const Buffer device_buffer = upload(make_sequence(1));
  const Buffer output = create_pinned_buffer(make_sequence(0));
  get_accelerator().create_stream("test")->copy(device_buffer.get_bytes(), output.get_bytes());
  EXPECT_EQ(read_values(output), make_sequence(1));
}

TEST_P(Contract, GraphRunsOnReplayAndNotOnCapture) {
  const Buffer input = create_pinned_buffer(make_sequence(1));
  const Buffer device_buffer = upload(make_sequence(0));
  const auto stream = get_accelerator().create_stream("test");
  const auto graph = get_accelerator().create_graph();
  graph->capture([&](Stream& capturing_stream) {
    capturing_stream.copy(input.get_bytes(), device_buffer.get_bytes());
  });
  stream->synchronize();
  EXPECT_EQ(download<int>(device_buffer), make_sequence(0));

  for (const int first_value : {2, 3}) {
    std::ranges::copy(make_sequence(first_value), input.as<int>().begin());
    graph->replay(*stream);
    stream->synchronize();
    EXPECT_EQ(download<int>(device_buffer), make_sequence(first_value));
  }
}

TEST_P(Contract, CaptureReplacesThePreviousGraph) {
  const Buffer device_buffer = upload<int>({1, 2});
  const auto stream = get_accelerator().create_stream("test");
  const auto graph = get_accelerator().create_graph();
  EXPECT_THROW(graph->replay(*stream), UsageError);
  graph->capture([&](Stream& capturing_stream) {
    capturing_stream.fill_zero(device_buffer.get_bytes().first(sizeof(int)));
  });
  graph->capture([&](Stream& capturing_stream) {
    capturing_stream.fill_zero(device_buffer.get_bytes().last(sizeof(int)));
  });
  graph->replay(*stream);
  stream->synchronize();
  EXPECT_EQ(download<int>(device_buffer), (std::vector{1, 0}));
}

TEST_P(Contract, CaptureRejectsEvents) {
  const Event event = get_accelerator().get_current_stream().record_event();
  const auto graph = get_accelerator().create_graph();
  EXPECT_THROW(
      graph->capture([](Stream& capturing_stream) { (void)capturing_stream.record_event(); }),
      UsageError);
  EXPECT_THROW(
      graph->capture([&](Stream& capturing_stream) { capturing_stream.wait_event(event); }),
      UsageError);
}

TEST_P(Contract, InitialSeedIsTheLastManualSeed) {
  for (const std::uint64_t seed : {std::uint64_t{42}, ~std::uint64_t{0}, std::uint64_t{0}}) {
    get_accelerator().manual_seed(seed);
    EXPECT_EQ(get_accelerator().get_initial_seed(), seed);
  }
}

}  // namespace
}  // namespace shardline::accelerator
