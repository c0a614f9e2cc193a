#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <csignal>
#include <random>

#include "accelerator/cpu/accelerator.h"
#include "accelerator/cpu/memory.h"
#include "engine/config/config.h"
#include "engine/swap/buffer_pool.h"
#include "engine/swap/io_queue.h"
#include "tests/cpp/support/child_process.h"
#include "tests/cpp/support/errors.h"
#include "tests/cpp/support/faulty_backend.h"
#include "tests/cpp/support/temporary_directory.h"

namespace shardline::swap {
namespace {

using enum IoBackendKind;
using enum Direction;
using accelerator::Buffer;
using tests::FaultyBackend;
using tests::IoFault;
using tests::run_in_child;
using tests::TemporaryDirectory;
using tests::throws_with_message;

constexpr Bytes kPageSize = kDiskAlignment;

Buffer create_random_buffer(Bytes size, int seed) {
  Buffer buffer = accelerator::cpu::map_pinned_memory(size, kPageSize);
  std::ranges::generate(buffer.as<std::uint64_t>(), std::mt19937_64(seed));
  return buffer;
}

std::vector<Extent> split_into_extents(const SwapFile& file, const Buffer& buffer,
                                       Bytes extent_size) {
  std::vector<Extent> extents;
  for (Bytes offset; offset < file.size(); offset += extent_size) {
    extents.push_back(
        {&file, offset,
         subspan(buffer.get_bytes(), offset, std::min(extent_size, file.size() - offset))});
  }
  return extents;
}

void expect_round_trip(IoQueue& queue, const SwapFile& file, Bytes write_size, Bytes read_size) {
  const Buffer written_buffer = create_random_buffer(file.size(), 1);
  const Buffer read_buffer = create_random_buffer(file.size(), 2);
  queue.start_transfer(kWrite, split_into_extents(file, written_buffer, write_size)).wait();
  queue.start_transfer(kRead, split_into_extents(file, read_buffer, read_size)).wait();
  EXPECT_TRUE(std::ranges::equal(read_buffer.get_bytes(), written_buffer.get_bytes()));
  EXPECT_EQ(queue.get_bytes_written(), file.size());
  EXPECT_EQ(queue.get_bytes_read(), file.size());
}

class Backend : public testing::TestWithParam<IoBackendKind> {
 protected:
  void SetUp() override {
    try {
      ASSERT_EQ(create_test_backend()->get_kind(), GetParam());
    } catch (const IoError& error) {
      GTEST_SKIP() << error.what();
    }
  }

  static std::unique_ptr<IoBackend> create_test_backend() { return create_backend(GetParam()); }
  static IoQueue create_faulty_queue(IoFault& fault) {
    return IoQueue(std::make_unique<FaultyBackend>(fault, create_test_backend()));
  }
  SwapFile create_file(Bytes size) const { return {directory_.get_path(), size}; }

 private:
  TemporaryDirectory directory_;
};

INSTANTIATE_TEST_SUITE_P(AllKinds, Backend, testing::Values(kIoUring, kLibaio, kThreads),
                         [](const auto& test) {
                           return std::string(config::to_string(test.param));
                         });

TEST_P(Backend, RoundTripsMoreOperationsThanQueueDepth) {
  const SwapFile file = create_file(kPageSize * (IoBackend::kQueueDepth * 7 + 1));
  IoQueue queue(create_test_backend());
  expect_round_trip(queue, file, kPageSize * 3, kPageSize);
}

TEST_P(Backend, RoundTripsLargeExtents) {
  const SwapFile file = create_file(kMiB * 9 + kPageSize);
  IoQueue queue(create_test_backend());
  expect_round_trip(queue, file, file.size(), kMiB * 4 + kPageSize);
}

TEST_P(Backend, TransferDestructorWaitsForCompletion) {
  const SwapFile file = create_file(kMiB);
  const Buffer buffer = create_random_buffer(kMiB, 1);
  IoQueue queue(create_test_backend());
  (void)queue.start_transfer(kWrite, split_into_extents(file, buffer, kPageSize));
  EXPECT_EQ(queue.get_bytes_written(), kMiB);
}

TEST_P(Backend, ReportsErrnoInResult) {
  const Buffer buffer = create_random_buffer(kPageSize, 1);
  IoOperation operation = {kRead, -1, Bytes(), buffer.get_bytes()};
  const std::vector operations = {&operation};
  EXPECT_EQ(create_test_backend()->submit_and_wait(operations), operations);
  EXPECT_EQ(operation.result, -EBADF);
}

TEST_P(Backend, ThrowsOnUnexpectedEndOfFile) {
  const SwapFile file = create_file(kPageSize * 4);
  const Buffer buffer = create_random_buffer(file.size(), 1);
  ASSERT_EQ(ftruncate(file.get_descriptor(), 5000), 0);
  IoQueue queue(create_test_backend());
  EXPECT_THROW(queue.start_transfer(kRead, split_into_extents(file, buffer, file.size())).wait(),
               IoError);
}

TEST_P(Backend, ResubmitsShortAndInterruptedOperations) {
  constexpr int kOperationCount = 4;  // Two writes, then two reads.
  for (const int result : {-EINTR, 4096, 9000}) {
    for (int fault_index = 0; fault_index < kOperationCount; ++fault_index) {
      SCOPED_TRACE(fmt::format("operation {} returns {}", fault_index, result));
      const SwapFile file = create_file(kPageSize * 8);
      IoFault fault = {fault_index, result};
      IoQueue queue = create_faulty_queue(fault);
      expect_round_trip(queue, file, kPageSize * 4, kPageSize * 4);
      EXPECT_EQ(fault.operation_count, kOperationCount + 1);
    }
  }
}

TEST_P(Backend, ReportsCauseOfFailureAndFailsLaterTransfers) {
  const SwapFile file = create_file(kPageSize * 100);
  const Buffer buffer = create_random_buffer(file.size(), 1);
  for (const int error_code : {EIO, ENOSPC, 0}) {
    for (const int fault_index : {0, 33, 99}) {
      for (const Direction direction : {kRead, kWrite}) {
        IoFault fault = {fault_index, -error_code};
        IoQueue queue = create_faulty_queue(fault);
        const auto run_transfer = [&] {
          queue.start_transfer(direction, split_into_extents(file, buffer, kPageSize)).wait();
        };
        const auto throws_io_error = throws_with_message<IoError>(
            file.get_description(), direction == kRead ? "Cannot read" : "Cannot write",
            error_code == 0 ? "only 0 bytes" : fmt::format("errno {}", error_code));
        EXPECT_THAT(run_transfer, throws_io_error);
        const std::int64_t submitted_count = fault.operation_count;
        EXPECT_THAT(run_transfer, throws_io_error);
        EXPECT_EQ(fault.operation_count, submitted_count);
      }
    }
  }
}

// Makes `system_call` fail with EPERM for the rest of this process, as container runtimes do.
void block_system_call(unsigned system_call) {
  sock_filter filter[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, system_call, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const sock_fprog program = {std::size(filter), filter};
  SHARDLINE_CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  SHARDLINE_CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

TEST(BlockedBackend, IsSkippedByAutoAndThrowsIfRequested) {
  if (prctl(PR_GET_SECCOMP) < 0) GTEST_SKIP() << "This kernel has no seccomp.";
  const TemporaryDirectory directory;
  const auto run_checks = [&] {
    block_system_call(SYS_io_uring_setup);
    EXPECT_THAT([] { create_backend(kIoUring); },
                throws_with_message<IoError>("io_uring", "offload.io"));
    IoQueue queue(create_backend(kAuto));
    EXPECT_NE(queue.get_backend_kind(), kIoUring);
    expect_round_trip(queue, SwapFile(directory.get_path(), kPageSize * 2), kPageSize, kPageSize);

    block_system_call(SYS_io_setup);
    EXPECT_THAT([] { create_backend(kLibaio); },
                throws_with_message<IoError>("libaio", "offload.io"));
    EXPECT_EQ(create_backend(kAuto)->get_kind(), kThreads);
  };
  EXPECT_EQ(run_in_child(run_checks), 0);
}

TEST(SwapFile, UsesDirectIoIfFileSystemSupportsIt) {
  const TemporaryDirectory directory;
  const int probe_descriptor =
      open((directory.get_path() / "probe").c_str(), O_CREAT | O_RDWR | O_DIRECT, 0600);
  if (probe_descriptor < 0) GTEST_SKIP() << "This file system has no direct I/O.";
  close(probe_descriptor);
  const SwapFile file(directory.get_path(), kMiB);
  EXPECT_TRUE(file.uses_direct_io());
  EXPECT_NE(fcntl(file.get_descriptor(), F_GETFL) & O_DIRECT, 0);
}

TEST(SwapFile, IsUnlinkedAndClosedOnDestruction) {
  const TemporaryDirectory directory;
  auto file = std::make_unique<SwapFile>(directory.get_path(), kMiB);
  const int descriptor = file->get_descriptor();
  struct stat status = {};
  ASSERT_EQ(fstat(descriptor, &status), 0);
  EXPECT_EQ(status.st_nlink, 0U);
  EXPECT_EQ(status.st_size, kMiB.value());
  EXPECT_EQ(fcntl(descriptor, F_GETFD), FD_CLOEXEC);
  EXPECT_TRUE(std::filesystem::is_empty(directory.get_path()));
  file.reset();
  EXPECT_EQ(fcntl(descriptor, F_GETFD), -1);
}

TEST(SwapFile, IsDeletedWhenProcessIsKilled) {
  const TemporaryDirectory directory;
  const int status = run_in_child([&] {
    const SwapFile file(directory.get_path(), kMiB);
    raise(SIGKILL);
  });
  EXPECT_EQ(WTERMSIG(status), SIGKILL);
  EXPECT_TRUE(std::filesystem::is_empty(directory.get_path()));
}

TEST(SwapFile, ReportsMissingDirectoryWithRequiredSize) {
  const TemporaryDirectory directory;
  const std::string missing_path = directory.get_path() / "missing";
  EXPECT_THAT([&] { return SwapFile(missing_path, kMiB * 3); },
              throws_with_message<IoError>(missing_path, "3 MiB", "errno 2"));
}

// RLIMIT_FSIZE simulates a full drive. Filling the drive would affect its other users.
TEST(SwapFile, ReportsInsufficientSpaceWithRequiredSize) {
  const TemporaryDirectory directory;
  const auto run_checks = [&] {
    const rlimit limit = {4 << 20, 4 << 20};
    signal(SIGXFSZ, SIG_IGN);
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    EXPECT_THAT([&] { return SwapFile(directory.get_path(), kMiB * 8); },
                throws_with_message<IoError>(directory.get_path().string(), "8 MiB", "free space"));
  };
  EXPECT_EQ(run_in_child(run_checks), 0);
  EXPECT_TRUE(std::filesystem::is_empty(directory.get_path()));
}

TEST(BufferPool, LeasesAlignedDisjointBuffersAndReclaimsThem) {
  BufferPool pool(*accelerator::cpu::create_accelerator(), 3, kPageSize * 3);
  std::vector<BufferPool::Lease> leases;
  while (pool.get_free_buffer_count() > 0) {
    const ByteSpan bytes = leases.emplace_back(pool.acquire_buffer()).get_bytes();
    EXPECT_EQ(std::ssize(bytes), (kPageSize * 3).value());
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(bytes.data()) % kPageSize.value(), 0U);
    std::ranges::fill(bytes, std::byte(leases.size() - 1));
  }
  ASSERT_EQ(leases.size(), 3U);
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(std::ranges::count(leases[i].get_bytes(), std::byte(i)), (kPageSize * 3).value());
  }
  leases.clear();
  EXPECT_EQ(pool.get_free_buffer_count(), 3);
}

TEST(BufferPool, AcquireBlocksUntilBufferIsReleased) {
  BufferPool pool(*accelerator::cpu::create_accelerator(), 1, kPageSize);
  auto first_lease = std::make_unique<BufferPool::Lease>(pool.acquire_buffer());
  const std::byte* data = first_lease->get_bytes().data();
  auto pending_lease = std::async(std::launch::async, [&] { return pool.acquire_buffer(); });
  EXPECT_EQ(pending_lease.wait_for(std::chrono::milliseconds(10)), std::future_status::timeout);
  first_lease.reset();
  const BufferPool::Lease second_lease = pending_lease.get();
  EXPECT_EQ(second_lease.get_bytes().data(), data);
}

}  // namespace
}  // namespace shardline::swap
