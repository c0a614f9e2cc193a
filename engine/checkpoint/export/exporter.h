#pragma once

#include "engine/checkpoint/format/checkpoint_index.h"

namespace shardline::checkpoint {

// Writes the files of a checkpoint's ExportLayout into the staging directory of an
// ExportTransaction. All methods throw CheckpointError.
class Exporter {
 public:
  struct Options {
    std::optional<DType> dtype;
    // model.safetensors is split into shards of at most this size, unless one tensor exceeds it.
    Bytes max_file_size = Bytes(5'000'000'000);
    // Whether this process created the layout. Otherwise it may name only data files.
    bool is_trusted = false;
  };

  // Validates the layout, and writes nothing.
  Exporter(const Path& checkpoint, const Path& directory, const Options& options);

  // Writes the files that are assigned to `rank`. Each of `world_size` ranks calls it while the
  // transaction is open.
  void write(int rank, int world_size, const StagingBuffers& read_staging,
             const StagingBuffers& write_staging, const ProgressCallback& progress);

 private:
  struct Item {
    TensorInfo tensor;
    const SavedParameter* parameter = nullptr;
    Range range;
    FileRange attachment;
    std::optional<DType> attachment_dtype;  // Set if the attachment is converted.
  };

  struct WeightFile {
    std::string path;
    std::vector<Item> items;
  };

  const SavedAttachment& find_attachment(const std::string& name,
                                         const std::string& output_name) const;
  Item resolve_item(const ExportLayout::Item& item) const;
  void list_weight_files();
  void add_model_shards(std::vector<Item> items);
  void validate_paths() const;
  void copy_item(FileReader& reader, const Item& item, Bytes offset, ByteSpan chunk);
  void write_other_files(FileReader& reader) const;
  Path prepare_path(const std::string& path) const;

  CheckpointIndex checkpoint_index_;
  const ExportLayout& layout_;
  Path staging_directory_;
  Options options_;
  std::map<std::string_view, const SavedParameter*> parameters_;
  std::map<std::string_view, const SavedAttachment*> attachments_;  // Of rank 0.
  std::vector<WeightFile> weight_files_;
  std::optional<std::string> index_json_;  // Of the shards of model.safetensors.
};

}  // namespace shardline::checkpoint
