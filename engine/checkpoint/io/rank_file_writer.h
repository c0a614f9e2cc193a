#pragma once

#include <atomic>

#include "engine/checkpoint/io/safetensors_writer.h"

namespace shardline::checkpoint {

// Writes one rank's tensors, split into several files to limit the size of each file and header.
class RankFileWriter {
 public:
  RankFileWriter(Path directory, std::uint64_t id, int rank, std::vector<TensorInfo> tensors,
                 const StagingBuffers& staging);

  // Call it once for each of `tensors`, in order.
  void write_tensor(const SafetensorsWriter::FillCallback& fill);

  // May be called concurrently with write_tensor().
  void report_progress(const ProgressCallback& progress) const {
    if (progress) progress(Bytes(bytes_written_), total_bytes_);
  }
  const std::vector<SavedFile>& get_finished_files() const { return finished_files_; }

 private:
  void open_next_file();

  Path directory_;
  std::uint64_t id_;
  int rank_;
  std::vector<TensorInfo> tensors_;
  StagingBuffers staging_;
  std::unique_ptr<swap::IoQueue> io_queue_;
  std::unique_ptr<SafetensorsWriter> writer_;
  std::size_t next_tensor_ = 0;
  Bytes total_bytes_;
  std::atomic<std::int64_t> bytes_written_ = 0;
  std::vector<SavedFile> finished_files_;
};

}  // namespace shardline::checkpoint
