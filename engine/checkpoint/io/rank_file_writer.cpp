#include "engine/checkpoint/io/rank_file_writer.h"

namespace shardline::checkpoint {

RankFileWriter::RankFileWriter(Path directory, std::uint64_t id, int rank,
                               std::vector<TensorInfo> tensors, const StagingBuffers& staging)
    : directory_(std::move(directory)),
      id_(id),
      rank_(rank),
      tensors_(std::move(tensors)),
      staging_(staging),
      io_queue_(staging.create_io_queue()) {
  for (const TensorInfo& tensor : tensors_) total_bytes_ += tensor.size();
}

void RankFileWriter::write_tensor(const SafetensorsWriter::FillCallback& fill) {
  if (!writer_) open_next_file();
  writer_->write_tensor(fill);
  bytes_written_ += tensors_[next_tensor_++].size().value();
  if (!writer_->is_complete()) return;
  SavedFile& file = finished_files_.emplace_back(writer_->finish());
  file.rank = rank_;
  file.index = static_cast<int>(finished_files_.size()) - 1;
  writer_.reset();
}

void RankFileWriter::open_next_file() {
  constexpr Bytes kMaxFileSize = kGiB * 4;
  constexpr std::size_t kMaxTensorCount = 50'000;
  std::size_t tensor_count = 0;
  for (Bytes size; next_tensor_ + tensor_count < tensors_.size() && size < kMaxFileSize &&
                   tensor_count < kMaxTensorCount;) {
    size += tensors_[next_tensor_ + tensor_count++].size();
  }
  writer_ = std::make_unique<SafetensorsWriter>(
      directory_ / get_shard_file_name(id_, rank_, static_cast<int>(finished_files_.size())),
      std::span(tensors_).subspan(next_tensor_, tensor_count),
      SafetensorsWriter::Kind::kChecksummed, staging_, *io_queue_);
}

}  // namespace shardline::checkpoint
