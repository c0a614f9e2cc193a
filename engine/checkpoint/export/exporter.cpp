#include "engine/checkpoint/export/exporter.h"

#include <unistd.h>

#include <algorithm>
#include <set>

#include "engine/checkpoint/export/file_names.h"
#include "engine/checkpoint/export/transaction.h"
#include "engine/checkpoint/format/json.h"
#include "engine/checkpoint/io/safetensors_writer.h"

namespace shardline::checkpoint {
namespace {

constexpr const char* kAdapterConfigName = "adapter_config.json";
constexpr Bytes kCopyBufferSize = kKiB * 256;

// Leaves a config without a "dtype" field unchanged. Only those of transformers have one.
void set_config_dtype(const Path& path, DType dtype) {
  const std::optional<std::string> text = read_text(path, kMaxManifestSize);
  if (!text) return;
  const char* name = dtype == DType::kFloat32   ? "float32"
                     : dtype == DType::kFloat16 ? "float16"
                                                : "bfloat16";
  with_parsed_json(*text, [&](Json document) {
    if (!document.contains("dtype")) return;
    document["dtype"] = name;
    for (Json& nested_config : document) {
      if (nested_config.contains("dtype")) nested_config["dtype"] = name;
    }
    write_text(path, document.dump(2) + '\n');
  });
}

void copy_to_file(FileReader& reader, const FileRange& source, const Path& path) {
  const auto file = create_file(path, source.size);
  std::vector<std::byte> buffer(std::min(source.size, kCopyBufferSize).value());
  for (Bytes offset; offset < source.size;) {
    const Bytes size = std::min(source.size - offset, kCopyBufferSize);
    reader.read({source.file, source.offset + offset, size}, buffer.data());
    for (ConstByteSpan remaining(buffer.data(), size.value()); !remaining.empty();) {
      const ssize_t written_bytes =
          pwrite(file->get_descriptor(), remaining.data(), remaining.size(), offset.value());
      if (written_bytes < 0 && errno == EINTR) continue;
      check_syscall(written_bytes > 0, "write", path);
      remaining = remaining.subspan(written_bytes);
      offset += Bytes(written_bytes);
    }
  }
  finish_file(*file, path, source.size);
}

[[noreturn]] void throw_missing_source(const std::string& output_name, const std::string& source) {
  throw CheckpointError(
      "The export requires data for {} from {}, which is missing from the checkpoint.",
      quote_string(output_name), quote_string(source));
}

}  // namespace

Exporter::Exporter(const Path& checkpoint, const Path& directory, const Options& options)
    : checkpoint_index_(checkpoint),
      layout_(checkpoint_index_.get_manifest().layout),
      staging_directory_(ExportTransaction::get_staging_directory(directory)),
      options_(options) {
  if (checkpoint_index_.get_manifest().omits_frozen && layout_.items.empty()) {
    throw CheckpointError(
        "The checkpoint '{}' was saved with exclude_frozen_parameters, so it does not contain the "
        "full model. Load it into the model, and export from that engine.",
        escape_string(checkpoint.native()));
  }
  checkpoint_index_.add_all_ranks();
  for (const SavedParameter& saved : checkpoint_index_.get_manifest().parameters) {
    parameters_[saved.name] = &saved;
  }
  for (const SavedAttachment& saved : checkpoint_index_.get_attachments()) {
    if (saved.rank == 0) attachments_[saved.tensor.name] = &saved;
  }
  list_weight_files();
  validate_paths();
  for (const auto& [path, source] : layout_.attached_files) find_attachment(source, path);

  const Path adapter_config = directory / kAdapterConfigName;
  const bool replaces_adapter = layout_.files.contains(kAdapterConfigName) ||
                                layout_.attached_files.contains(kAdapterConfigName);
  std::error_code ignored;
  if (index_json_ && !replaces_adapter && std::filesystem::exists(adapter_config, ignored)) {
    throw CheckpointError(
        "'{}' would make from_pretrained apply that adapter to the exported weights. Export to "
        "another directory.",
        escape_string(adapter_config.native()));
  }
}

void Exporter::write(int rank, int world_size, const StagingBuffers& read_staging,
                     const StagingBuffers& write_staging, const ProgressCallback& progress) {
  FileReader reader(read_staging);
  const auto io_queue = write_staging.create_io_queue();
  for (std::size_t index = rank; index < weight_files_.size(); index += world_size) {
    for (const Item& item : weight_files_[index].items) {
      if (item.parameter == nullptr) {
        reader.schedule_read(item.attachment);
      } else {
        schedule_reads(reader, checkpoint_index_.locate_values(*item.parameter, item.range));
      }
    }
  }
  if (rank == 0) {
    for (const auto& [path, source] : layout_.attached_files) {
      reader.schedule_read(find_attachment(source, path).file_range);
    }
  }
  for (std::size_t index = rank; index < weight_files_.size(); index += world_size) {
    const auto& [path, items] = weight_files_[index];
    std::vector<TensorInfo> tensors;
    tensors.reserve(items.size());
    for (const Item& item : items) tensors.push_back(item.tensor);
    SafetensorsWriter writer(prepare_path(path), tensors, SafetensorsWriter::Kind::kPlain,
                             write_staging, *io_queue);
    for (const Item& item : items) {
      writer.write_tensor([&](ByteSpan chunk, Bytes offset) {
        copy_item(reader, item, offset, chunk);
        if (progress) progress(reader.get_bytes_read(), reader.get_scheduled_bytes());
      });
    }
    writer.finish();
  }
  if (rank == 0) write_other_files(reader);
}

const SavedAttachment& Exporter::find_attachment(const std::string& name,
                                                 const std::string& output_name) const {
  const auto found = attachments_.find(name);
  if (found == attachments_.end()) throw_missing_source(output_name, name);
  return *found->second;
}

Exporter::Item Exporter::resolve_item(const ExportLayout::Item& item) const {
  if (const auto found = parameters_.find(item.source); found != parameters_.end()) {
    const SavedParameter& parameter = *found->second;
    const TensorInfo tensor = {
        item.key, to_safetensors_name(options_.dtype.value_or(parameter.dtype)), item.shape};
    const Range range = {item.offset, tensor.size() / tensor.get_element_size()};
    if (range.end() > plan::compute_numel(parameter.shape)) {
      throw_missing_source(item.key, item.source);
    }
    return {tensor, &parameter, range};
  }
  const SavedAttachment& saved = find_attachment(item.source, item.key);
  Item result = {.tensor = {item.key, saved.tensor.dtype, item.shape},
                 .attachment = saved.file_range};
  if (result.tensor.size() != saved.file_range.size) throw_missing_source(item.key, item.source);
  if (item.is_computed && options_.dtype) {
    result.range = {0, saved.file_range.size / result.tensor.get_element_size()};
    result.attachment_dtype = parse_safetensors_dtype(saved.tensor.dtype);
    if (result.attachment_dtype) result.tensor.dtype = to_safetensors_name(*options_.dtype);
  }
  return result;
}

void Exporter::list_weight_files() {
  const std::string default_path(layout_.adapter ? "adapter_model.safetensors" : kModelFileName);
  std::map<std::string, std::vector<Item>> items_by_path;
  std::set<std::pair<std::string_view, std::string_view>> keys;
  for (const ExportLayout::Item& item : layout_.items) {
    const std::string& path = item.file.empty() ? default_path : item.file;
    if (item.key == "__metadata__" || !keys.emplace(path, item.key).second) {
      throw CheckpointError("The export has the key {} twice.", quote_string(item.key));
    }
    items_by_path[path].push_back(resolve_item(item));
  }
  for (auto& [path, items] : items_by_path) {
    if (path == kModelFileName) {
      add_model_shards(std::move(items));
    } else {
      weight_files_.push_back({path, std::move(items)});
    }
  }
  // Sorts by descending element size, so that each tensor is aligned.
  for (WeightFile& file : weight_files_) {
    std::ranges::stable_sort(file.items, std::greater(),
                             [](const Item& item) { return item.tensor.get_element_size(); });
  }
}

void Exporter::add_model_shards(std::vector<Item> items) {
  std::vector<std::vector<Item>> shards(1);
  Bytes shard_size, total_size;
  for (Item& item : items) {
    if (shard_size > Bytes() && shard_size + item.tensor.size() > options_.max_file_size) {
      shards.emplace_back();
      shard_size = Bytes();
    }
    shard_size += item.tensor.size();
    total_size += item.tensor.size();
    shards.back().push_back(std::move(item));
  }
  Json weight_map = Json::object();
  for (std::size_t index = 0; index < shards.size(); ++index) {
    const std::string path = shards.size() == 1 ? std::string(kModelFileName)
                                                : fmt::format("model-{:05}-of-{:05}.safetensors",
                                                              index + 1, shards.size());
    for (const Item& item : shards[index]) weight_map[item.tensor.name] = path;
    weight_files_.push_back({path, std::move(shards[index])});
  }
  const Json index = {{"metadata", {{"total_size", total_size.value()}}},
                      {"weight_map", weight_map}};
  index_json_ = index.dump(2) + '\n';
}

void Exporter::validate_paths() const {
  std::set<std::string> paths;
  const auto add_path = [&](const std::string& path) {
    if (!(options_.is_trusted ? is_contained_path(path) : is_data_file(path))) {
      throw CheckpointError("An export may not write the file {}.", quote_string(path));
    }
    if (!paths.insert(path).second) {
      throw CheckpointError("The export has the file {} twice.", quote_string(path));
    }
  };
  for (const WeightFile& file : weight_files_) add_path(file.path);
  for (const auto& [path, text] : layout_.files) add_path(path);
  for (const auto& [path, source] : layout_.attached_files) add_path(path);
  if (index_json_) add_path(std::string(kIndexFileName));
}

void Exporter::copy_item(FileReader& reader, const Item& item, Bytes offset, ByteSpan chunk) {
  const Bytes size(std::ssize(chunk));
  if (item.parameter == nullptr && !item.attachment_dtype) {
    return reader.read({item.attachment.file, item.attachment.offset + offset, size}, chunk.data());
  }
  const Bytes element_size = item.tensor.get_element_size();
  const Range range = {item.range.offset + offset / element_size, size / element_size};
  const TensorChunk attachment = {0, item.range, item.attachment_dtype, item.attachment};
  read_chunks(reader,
              item.parameter == nullptr ? std::vector{attachment.intersect(range)}
                                        : checkpoint_index_.locate_values(*item.parameter, range),
              {chunk.data(), range.numel,
               parse_safetensors_dtype(item.tensor.dtype).value_or(DType::kFloat32)});
}

void Exporter::write_other_files(FileReader& reader) const {
  for (const auto& [path, source] : layout_.attached_files) {
    copy_to_file(reader, find_attachment(source, path).file_range, prepare_path(path));
  }
  for (const auto& [path, text] : layout_.files) write_text(prepare_path(path), text);
  if (index_json_) write_text(staging_directory_ / kIndexFileName, *index_json_);
  if (!options_.dtype) return;
  std::set<Path> directories;
  for (const WeightFile& file : weight_files_) directories.insert(Path(file.path).parent_path());
  for (const Path& directory : directories) {
    set_config_dtype(staging_directory_ / directory / "config.json", *options_.dtype);
  }
}

Path Exporter::prepare_path(const std::string& path) const {
  Path result = staging_directory_ / path;
  make_directory(result.parent_path());
  return result;
}

}  // namespace shardline::checkpoint
