#include <sys/mman.h>

#include <latch>
#include <vector>

#include "accelerator/cpu/accelerator.h"
#include "base/error.h"
#include "tests/cpp/support/child_process.h"
#include "tests/cpp/support/errors.h"

namespace shardline::accelerator {
namespace {

using tests::throws_with_message;

void throw_io_error() {
  throw IoError("the first failure");
}

bool is_mapped(const Buffer& buffer) {
  return msync(buffer.get_bytes().data(), buffer.get_bytes().size(), MS_ASYNC) == 0;
}

TEST(CpuAccelerator, StreamsRunAsynchronouslyAndWaitForEvents) {
  const auto cpu = cpu::create_accelerator();
  std::latch start_latch(1);
  std::vector<int> execution_order;
  const auto first_stream = cpu->create_stream("first");
  const auto second_stream = cpu->create_stream("second");
  first_stream->launch_host_function([&] {
    start_latch.wait();
    execution_order.push_back(1);
  });
  const Event event = first_stream->record_event();
  second_stream->synchronize();  // Streams are unordered until wait_event() is called.
  second_stream->wait_event(event);
  second_stream->launch_host_function([&] { execution_order.push_back(2); });
  EXPECT_FALSE(event.is_done());

  execution_order.push_back(0);
  start_latch.count_down();
  second_stream->synchronize();
  EXPECT_EQ(execution_order, (std::vector{0, 1, 2}));
}

TEST(CpuAccelerator, ErrorIsStickyAndPropagatesThroughEvents) {
  const auto cpu = cpu::create_accelerator();
  const auto first_stream = cpu->create_stream("first");
  const auto second_stream = cpu->create_stream("second");
  const Event event_before_failure = first_stream->record_event();
  first_stream->launch_host_function(throw_io_error);
  second_stream->wait_event(first_stream->record_event());
  for (Stream* stream : {first_stream.get(), second_stream.get(), first_stream.get()}) {
    stream->launch_host_function([] { ADD_FAILURE() << "Work after a failure must be dropped."; });
    EXPECT_THAT([&] { stream->synchronize(); }, throws_with_message<IoError>("the first failure"));
    stream->synchronize_noexcept();
  }
  EXPECT_NO_THROW(event_before_failure.synchronize());
  EXPECT_THROW(cpu->get_current_stream().wait_event(second_stream->record_event()), IoError);
}

TEST(CpuAccelerator, CurrentStreamRunsAndThrowsSynchronously) {
  const auto cpu = cpu::create_accelerator();
  EXPECT_THROW(cpu->get_current_stream().launch_host_function(throw_io_error), IoError);
  bool has_run = false;
  cpu->get_current_stream().launch_host_function([&] { has_run = true; });
  EXPECT_TRUE(has_run);
}

TEST(CpuAccelerator, OnlyPinnedMemoryIsUnmappedInForkedChild) {
  const auto cpu = cpu::create_accelerator();
  const Buffer device_buffer = cpu->allocate(kMiB);
  const Buffer pinned_buffer = cpu->allocate_pinned(kMiB, kDiskAlignment);
  const auto check_child_mappings = [&] {
    EXPECT_TRUE(is_mapped(device_buffer));
    EXPECT_FALSE(is_mapped(pinned_buffer));
  };
  EXPECT_EQ(tests::run_in_child(check_child_mappings), 0);
  EXPECT_TRUE(is_mapped(pinned_buffer));
}

TEST(CpuAccelerator, RejectsNonPowerOfTwoAlignment) {
  EXPECT_THAT([] { cpu::create_accelerator()->allocate_pinned(kKiB, Bytes(48)); },
              throws_with_message<UsageError>("power of two", "48"));
}

}  // namespace
}  // namespace shardline::accelerator
