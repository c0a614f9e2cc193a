// Checks that the simulator detects each kind of violation, since other tests rely on its reports.
#include "tests/cpp/simulator/simulator.h"

#include "accelerator/cuda/accelerator.h"
#include "accelerator/cuda/stream.h"
#include "tests/cpp/support/child_process.h"
#include "tests/cpp/support/errors.h"

namespace shardline::simulator {
namespace {

using accelerator::Buffer;
using testing::Contains;
using testing::HasSubstr;

class Simulator : public testing::Test {
 protected:
  void expect_violation(const char* expected_message, const std::function<void()>& body) {
    EXPECT_THAT(collect_violations([&] {
                  body();
                  first_stream->synchronize();
                  second_stream->synchronize();
                }),
                Contains(HasSubstr(expected_message)));
  }

  std::shared_ptr<accelerator::cuda::Accelerator> gpu = accelerator::cuda::create_accelerator(0);
  Buffer memory = gpu->allocate(kKiB);
  Buffer pinned = gpu->allocate_pinned(kKiB, kDiskAlignment);
  std::unique_ptr<accelerator::Stream> first_stream = gpu->create_stream("first");
  std::unique_ptr<accelerator::Stream> second_stream = gpu->create_stream("second");
};

TEST_F(Simulator, HostCannotReadDeviceMemory) {
  EXPECT_NE(tests::run_in_child([&] { std::ignore = *memory.as<volatile int>().data() + 0; }), 0);
}

TEST_F(Simulator, DetectsUnorderedAccessesRegardlessOfTiming) {
  for (int attempt = 0; attempt < 20; ++attempt) {
    expect_violation("data race between", [&] {
      first_stream->fill_zero(memory.get_bytes().first(10));
      second_stream->copy(memory.get_bytes(), pinned.get_bytes());
    });
  }
}

TEST_F(Simulator, AcceptsAccessesOrderedByEvent) {
  const auto run_ordered_accesses = [&] {
    first_stream->fill_zero(memory.get_bytes());
    second_stream->wait_event(first_stream->record_event());
    second_stream->copy(memory.get_bytes(), pinned.get_bytes());
    second_stream->synchronize();
  };
  EXPECT_THAT(collect_violations(run_ordered_accesses), testing::IsEmpty());
}

TEST_F(Simulator, DetectsCopyFromPageableMemory) {
  const std::vector<std::byte> pageable(1024);
  expect_violation("not pinned", [&] { first_stream->copy(pageable, memory.get_bytes()); });
}

TEST_F(Simulator, DetectsFreeOfMemoryInUse) {
  expect_violation("freed",
                   [&] { first_stream->fill_zero(std::exchange(memory, {}).get_bytes()); });
  expect_violation("freed", [&] {
    first_stream->copy(pinned.get_bytes().first(8), pinned.get_bytes().last(8));
    pinned = {};
  });
}

TEST_F(Simulator, DetectsIllegalCallsDuringGraphCapture) {
  const accelerator::Event earlier_event = first_stream->record_event();
  const auto expect_capture_to_throw = [&](const std::function<void()>& operation) {
    EXPECT_THAT([&] { gpu->create_graph()->capture([&](auto&) { operation(); }); },
                tests::throws_with_message<Error>("CUDA"));
  };
  expect_violation("cudaMalloc", [&] { expect_capture_to_throw([&] { gpu->allocate(kKiB); }); });
  expect_violation("cudaEventSynchronize",
                   [&] { expect_capture_to_throw([&] { earlier_event.synchronize(); }); });
}

TEST_F(Simulator, RetriesAllocationAfterOutOfMemoryCallback) {
  set_memory_limit(0, 1500);
  EXPECT_THAT([&] { gpu->allocate(kKiB); },
              tests::throws_with_message<Error>("GPU 0 is out of memory: cannot allocate 1 KiB"));
  gpu->set_out_of_memory_callback([&] { memory = {}; });
  EXPECT_EQ(gpu->allocate(kKiB).size(), kKiB);
  set_memory_limit(0, INT64_MAX);
}

TEST_F(Simulator, CurrentStreamCanChangeWhileExternalMemoryIsRetained) {
  const auto set_current_stream = [&](accelerator::Stream& stream) {
    gpu->set_current_stream(
        reinterpret_cast<std::uintptr_t>(accelerator::cuda::get_cuda_stream(stream)));
  };
  set_current_stream(*first_stream);
  first_stream->fill_zero(memory.get_bytes());
  auto retained_memory = gpu->retain_external_memory(std::make_shared<int>());
  set_current_stream(*second_stream);
  gpu->get_current_stream().copy(memory.get_bytes(), pinned.get_bytes());
  retained_memory.reset();
  first_stream->fill_zero(memory.get_bytes());  // Emulates reuse by a caching allocator.
  first_stream->synchronize();
  EXPECT_EQ(pinned.get_bytes()[0], std::byte{0});
}

}  // namespace
}  // namespace shardline::simulator
