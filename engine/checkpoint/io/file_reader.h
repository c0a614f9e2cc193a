#pragma once

#include <atomic>
#include <deque>

#include "engine/checkpoint/io/files.h"
#include "engine/checkpoint/io/staging.h"

namespace shardline::checkpoint {

// A checkpoint file whose header has been read.
struct ChecksummedFile {
  Path path;
  Bytes header_size;
  Bytes data_size;
  std::vector<std::uint64_t> checksums;  // Of each block of the data.
};

struct FileRange {
  const ChecksummedFile* file;
  Bytes offset;  // Relative to the start of the file's data.
  Bytes size;
};

// Reads a scheduled sequence of ranges with prefetching and direct I/O. It verifies the checksum of
// each block before it returns any of its bytes.
class FileReader {
 public:
  explicit FileReader(const StagingBuffers& staging)
      : staging_(staging), io_queue_(staging.create_io_queue()) {}

  // Schedule all ranges first, and then call read() for the same ranges in the same order.
  void schedule_read(const FileRange& range);
  // If `output` is null, only verifies the checksums of `range`.
  void read(const FileRange& range, std::byte* output);

  // Both are thread-safe.
  Bytes get_scheduled_bytes() const { return scheduled_bytes_; }
  Bytes get_bytes_read() const { return Bytes(bytes_read_); }

 private:
  // The read of one window into one staging buffer.
  struct PendingRead {
    std::shared_ptr<swap::File> file;
    swap::Transfer transfer;
  };

  void advance_window();
  void verify_block(std::int64_t index);

  StagingBuffers staging_;
  std::unique_ptr<swap::IoQueue> io_queue_;
  std::vector<FileRange> windows_;
  std::size_t started_count_ = 0;
  std::size_t completed_count_ = 0;        // The last completed window is the current one.
  std::deque<PendingRead> pending_reads_;  // Started, and not yet waited for.
  std::int64_t verified_block_ = -1;
  std::shared_ptr<swap::File> current_file_;
  Bytes scheduled_bytes_;
  std::atomic<std::int64_t> bytes_read_ = 0;
};

}  // namespace shardline::checkpoint
