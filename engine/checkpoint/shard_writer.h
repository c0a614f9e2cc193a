#pragma once

#include <memory>

#include "comm/collective_error_scope.h"
#include "engine/checkpoint/io/rank_file_writer.h"
#include "engine/checkpoint/rank_state.h"
#include "engine/checkpoint/save.h"
#include "engine/checkpoint/weight_verifier.h"

namespace shardline::checkpoint {

// Selects the tensors that this rank saves, and writes them to its files. Tasks in the tile store
// share ownership of the writer.
class ShardWriter : public std::enable_shared_from_this<ShardWriter> {
 public:
  // Write failures are recorded in `error_scope`.
  ShardWriter(EngineView engine, const SaveOptions& options, SaveScope scope,
              std::shared_ptr<comm::CollectiveErrorScope> error_scope);

  bool saves_moments(int parameter) const;
  bool saves_checksum(int parameter) const { return contents_[parameter] == Contents::kChecksum; }
  bool saves_gradients() const;
  std::optional<plan::BufferKind> get_gradient_kind(int parameter) const;

  // Throws CheckpointError if an attachment is malformed.
  void list_tensors(std::span<const Attachment> attachments);
  // Synchronously writes the data that the caller may modify after the call: `attachments` and the
  // rank states. Then enqueues the shards, and returns the events of their buckets in order.
  std::vector<accelerator::Event> start(const Path& directory, std::uint64_t id,
                                        std::span<const Attachment> attachments);

  void report_progress(const ProgressCallback& progress) const;
  // Both are valid after the last event from start() has completed.
  std::vector<SavedFile> get_files() const;
  const std::vector<std::uint64_t>& get_partial_checksums() const { return partial_checksums_; }

 private:
  enum class Contents : std::uint8_t { kNone, kChecksum, kValues };
  // Gradients follow the other buffers in the files, since a load may skip them.
  enum class Pass : std::uint8_t { kState, kGradients };

  std::vector<plan::BufferKind> get_buffer_kinds(Pass pass, int parameter) const;
  TensorInfo describe_tensor(const plan::Bucket& bucket, const plan::Slice& slice,
                             plan::BufferKind kind) const;
  void list_rank_states();
  accelerator::Event enqueue_bucket(Pass pass, int bucket);
  void write_slice(Pass pass, int bucket, const plan::Slice& slice,
                   const offload::BufferAddresses& addresses);
  void read_weights(int bucket, const plan::Slice& slice, const offload::BufferAddresses& addresses,
                    Range range, const WeightVerifier::Consumer& consumer);

  const EngineView engine_;
  const plan::Plan& plan_;
  const SaveScope scope_;
  const bool verifies_weights_;
  const std::shared_ptr<comm::CollectiveErrorScope> error_scope_;
  std::vector<Contents> contents_;                // By parameter.
  std::vector<std::uint64_t> partial_checksums_;  // By parameter.
  std::vector<RankState> rank_states_;
  std::vector<TensorInfo> tensors_;
  std::unique_ptr<WeightVerifier> verifier_;
  std::unique_ptr<RankFileWriter> file_writer_;
};

}  // namespace shardline::checkpoint
