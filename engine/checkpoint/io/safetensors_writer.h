#pragma once

#include <deque>
#include <functional>

#include "engine/checkpoint/format/manifest.h"
#include "engine/checkpoint/format/safetensors.h"
#include "engine/checkpoint/io/staging.h"

namespace shardline::checkpoint {

// Writes one safetensors file sequentially with direct I/O. Writes overlap with the filling of the
// next staging buffer.
class SafetensorsWriter {
 public:
  enum class Kind : std::uint8_t {
    kPlain,
    // Adds block checksums, and padding tensors that align the other tensors and the file size.
    kChecksummed,
  };

  // Fills `chunk` with the bytes of a tensor from `offset`. Chunks are consecutive, and are split
  // at multiples of 4 bytes if the tensor's size is such a multiple.
  using FillCallback = std::function<void(ByteSpan chunk, Bytes offset)>;

  SafetensorsWriter(Path path, std::span<const TensorInfo> tensors, Kind kind,
                    const StagingBuffers& staging, swap::IoQueue& io_queue);

  bool is_complete() const { return next_tensor_ == tensor_ranges_.size(); }
  // Call it once for each of `tensors`, in order.
  void write_tensor(const FillCallback& fill);
  // Makes the file durable. Does not set `rank` and `index` in the result.
  SavedFile finish();

 private:
  void append(Bytes size, const FillCallback& fill);
  void pad_to(Bytes offset);
  void flush();

  Path path_;
  Kind kind_;
  StagingBuffers staging_;
  swap::IoQueue& io_queue_;
  SafetensorsHeader header_;
  // The offset and size of each of the caller's tensors.
  std::vector<std::pair<Bytes, Bytes>> tensor_ranges_;
  Bytes header_size_;
  Bytes data_size_;
  std::shared_ptr<swap::File> file_;

  std::size_t next_tensor_ = 0;
  std::size_t buffer_index_ = 0;
  Bytes file_offset_;  // The offset in the file of the current staging buffer.
  Bytes buffered_bytes_;
  std::string checksums_;
  std::deque<swap::Transfer> transfers_;
};

inline SafetensorsWriter::FillCallback create_copy_callback(const std::byte* bytes) {
  return [bytes](ByteSpan chunk, Bytes offset) {
    std::copy_n(bytes + offset.value(), chunk.size(), chunk.data());
  };
}

}  // namespace shardline::checkpoint
