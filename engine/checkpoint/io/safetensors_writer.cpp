#include "engine/checkpoint/io/safetensors_writer.h"

#include <algorithm>

#include "base/hash.h"

namespace shardline::checkpoint {

using plan::kFileBlockSize;

SafetensorsWriter::SafetensorsWriter(Path path, std::span<const TensorInfo> tensors, Kind kind,
                                     const StagingBuffers& staging, swap::IoQueue& io_queue)
    : path_(std::move(path)), kind_(kind), staging_(staging), io_queue_(io_queue) {
  const auto add_padding = [&](Bytes alignment) {
    const Bytes padding_size = round_up(data_size_, alignment) - data_size_;
    if (padding_size == Bytes() || kind == Kind::kPlain) return;
    header_.tensors.push_back(
        {fmt::format("padding/{}", data_size_.value()), "U8", {padding_size.value()}, data_size_});
    data_size_ += padding_size;
  };
  for (const TensorInfo& tensor : tensors) {
    add_padding(std::max(tensor.get_element_size(), size_of<float>()));
    header_.tensors.emplace_back(tensor).offset = data_size_;
    tensor_ranges_.emplace_back(data_size_, tensor.size());
    data_size_ += tensor.size();
  }
  add_padding(kDiskAlignment);

  header_.metadata = {{"format", "pt"}};
  if (kind == Kind::kChecksummed) {
    const std::int64_t block_count = round_up(data_size_, kFileBlockSize) / kFileBlockSize;
    header_.metadata["checksums"] = std::string(block_count * to_hex(0).size(), '0');
  }
  file_offset_ = header_size_ = Bytes(std::ssize(header_.serialize()));
  file_ = create_file(path_, header_size_ + round_up(data_size_, kDiskAlignment));
  file_->try_enable_direct_io();
}

void SafetensorsWriter::write_tensor(const FillCallback& fill) {
  const auto [offset, size] = tensor_ranges_.at(next_tensor_++);
  pad_to(header_size_ + offset);
  append(size, fill);
}

// The header is written last, since it contains the checksums.
SavedFile SafetensorsWriter::finish() {
  SHARDLINE_CHECK(is_complete());
  pad_to(file_->size());
  flush();
  if (kind_ == Kind::kChecksummed) header_.metadata["checksums"] = checksums_;
  const std::string header = header_.serialize();
  SHARDLINE_CHECK(Bytes(std::ssize(header)) == header_size_);
  file_offset_ = Bytes();
  append(header_size_, create_copy_callback(reinterpret_cast<const std::byte*>(header.data())));
  flush();
  for (swap::Transfer& transfer : transfers_) wait_for_transfer(transfer);
  finish_file(*file_, path_, header_size_ + data_size_);
  return {.size = header_size_ + data_size_,
          .header_size = header_size_,
          .header_checksum = compute_hash(header)};
}

void SafetensorsWriter::append(Bytes size, const FillCallback& fill) {
  for (Bytes offset; offset < size;) {
    const Bytes chunk_size = std::min(size - offset, staging_.get_buffer_size() - buffered_bytes_);
    fill(subspan(staging_.get_buffer(buffer_index_), buffered_bytes_, chunk_size), offset);
    offset += chunk_size;
    buffered_bytes_ += chunk_size;
    if (buffered_bytes_ == staging_.get_buffer_size()) flush();
  }
}

void SafetensorsWriter::pad_to(Bytes offset) {
  append(offset - file_offset_ - buffered_bytes_,
         [](ByteSpan chunk, Bytes /*offset*/) { std::ranges::fill(chunk, std::byte{0}); });
}

void SafetensorsWriter::flush() {
  if (buffered_bytes_ == Bytes()) return;
  const ByteSpan bytes = subspan(staging_.get_buffer(buffer_index_++), Bytes(), buffered_bytes_);
  for (Bytes offset; kind_ == Kind::kChecksummed && offset < buffered_bytes_;
       offset += kFileBlockSize) {
    checksums_ += to_hex(
        compute_hash(subspan(bytes, offset, std::min(kFileBlockSize, buffered_bytes_ - offset))));
  }
  transfers_.push_back(
      io_queue_.start_transfer(swap::Direction::kWrite, {{file_.get(), file_offset_, bytes}}));
  file_offset_ += std::exchange(buffered_bytes_, Bytes());
  if (std::ssize(transfers_) < staging_.buffer_count) return;
  wait_for_transfer(transfers_.front());
  transfers_.pop_front();
}

}  // namespace shardline::checkpoint
