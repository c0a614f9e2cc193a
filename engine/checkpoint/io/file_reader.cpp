#include "engine/checkpoint/io/file_reader.h"

#include <algorithm>

#include "base/hash.h"
#include "base/strings.h"

namespace shardline::checkpoint {
namespace {

using plan::kFileBlockSize;

Bytes get_end_offset(const FileRange& range) {
  return range.offset + range.size;
}

}  // namespace

void FileReader::schedule_read(const FileRange& range) {
  scheduled_bytes_ += range.size;
  for (Bytes offset = range.offset; offset < get_end_offset(range);) {
    const auto can_extend = [&](const FileRange& window) {
      return window.file == range.file && window.offset <= offset &&
             offset < std::min(get_end_offset(window) + kFileBlockSize,
                               window.offset + staging_.get_buffer_size());
    };
    if (windows_.empty() || !can_extend(windows_.back())) {
      windows_.push_back({range.file, kFileBlockSize * (offset / kFileBlockSize)});
    }
    FileRange& window = windows_.back();
    offset = std::min(get_end_offset(range), window.offset + staging_.get_buffer_size());
    const Bytes end = std::min(round_up(offset, kFileBlockSize), range.file->data_size);
    window.size = std::max(window.size, end - window.offset);
  }
}

void FileReader::read(const FileRange& range, std::byte* output) {
  for (Bytes offset = range.offset; offset < get_end_offset(range);) {
    const auto contains_offset = [&](const FileRange& window) {
      return window.file == range.file && window.offset <= offset &&
             offset < get_end_offset(window);
    };
    if (completed_count_ == 0 || !contains_offset(windows_[completed_count_ - 1])) advance_window();
    const FileRange& window = windows_[completed_count_ - 1];
    SHARDLINE_CHECK(contains_offset(window));
    // Copies one block at a time, while it is still in the CPU cache after its checksum was
    // verified.
    const Bytes size =
        std::min(get_end_offset(range), kFileBlockSize * (offset / kFileBlockSize + 1)) - offset;
    verify_block((offset - window.offset) / kFileBlockSize);
    const ByteSpan bytes =
        subspan(staging_.get_buffer(completed_count_ - 1), offset - window.offset, size);
    if (output != nullptr) output = std::ranges::copy(bytes, output).out;
    offset += size;
    bytes_read_ += size.value();
  }
}

void FileReader::advance_window() {
  for (; started_count_ < std::min(windows_.size(), completed_count_ + staging_.buffer_count);
       ++started_count_) {
    const auto& [file, offset, size] = windows_[started_count_];
    if (started_count_ == 0 || file != windows_[started_count_ - 1].file) {
      current_file_ = open_file(file->path);
      current_file_->try_enable_direct_io();
      if (current_file_->size() != file->header_size + file->data_size) {
        throw CheckpointError("{} changed while it was being read.",
                              current_file_->get_description());
      }
    }
    const swap::Extent extent = {current_file_.get(), file->header_size + offset,
                                 subspan(staging_.get_buffer(started_count_), Bytes(), size)};
    pending_reads_.push_back(
        {current_file_, io_queue_->start_transfer(swap::Direction::kRead, {extent})});
  }

  SHARDLINE_CHECK(!pending_reads_.empty());
  wait_for_transfer(pending_reads_.front().transfer);
  pending_reads_.pop_front();
  ++completed_count_;
  verified_block_ = -1;
}

// `index` is relative to the current window.
void FileReader::verify_block(std::int64_t index) {
  if (index == verified_block_) return;
  const auto& [file, offset, size] = windows_[completed_count_ - 1];
  const Bytes block_offset = kFileBlockSize * index;
  const ByteSpan block = subspan(staging_.get_buffer(completed_count_ - 1), block_offset,
                                 std::min(kFileBlockSize, size - block_offset));
  if (compute_hash(block) != file->checksums[(offset + block_offset) / kFileBlockSize]) {
    throw CheckpointError(
        "'{}' is corrupt: the {} bytes at offset {} fail their checksum. Restore the file from a "
        "copy, or use another checkpoint.",
        escape_string(file->path.native()), block.size(),
        (file->header_size + offset + block_offset).value());
  }
  verified_block_ = index;
}

}  // namespace shardline::checkpoint
