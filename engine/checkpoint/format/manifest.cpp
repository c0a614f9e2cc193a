#include "engine/checkpoint/format/manifest.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>

#include "base/hash.h"
#include "engine/checkpoint/export/layout_format.h"
#include "engine/checkpoint/format/json.h"
#include "engine/checkpoint/format/safetensors.h"
#include "engine/checkpoint/import/detection.h"

namespace shardline::checkpoint {
namespace {

constexpr std::int64_t kMaxWorldSize = 1 << 20;

void check_manifest(bool condition, std::string_view message) {
  if (!condition) throw CheckpointError("{}", message);
}

std::uint64_t parse_checksum(const Json& text) {
  const std::optional value = from_hex(text.get<std::string>());
  if (!value) throw CheckpointError("{} is not 16 hexadecimal digits", quote_string(text.dump()));
  return *value;
}

int parse_rank(const Json& value) {
  if (parse_count(value) > kMaxWorldSize) {
    throw CheckpointError("its world size, rank or file index {} exceeds the maximum of {}",
                          value.dump(), kMaxWorldSize);
  }
  return value.get<int>();
}

TrainingCounters parse_counters(const Json& document) {
  TrainingCounters counters = {.step_count = parse_count(document.at("steps")),
                               .update_count = parse_count(document.at("updates")),
                               .seed = parse_checksum(document.at("seed"))};
  if (const Json& scale = document.at("loss_scale"); !scale.is_null()) {
    const auto value = scale.at("scale").get<double>();
    check_manifest(std::isnormal(value) && value > 0,
                   fmt::format("its loss scale ({}) is not a positive normal number", value));
    counters.loss_scale = {value, parse_count(scale.at("clean_steps")),
                           parse_count(scale.at("overflows"))};
  }
  return counters;
}

SavedParameter parse_parameter(const Json& entry) {
  const TensorInfo tensor = {entry.at("name"), entry.at("dtype"), parse_counts(entry.at("shape"))};
  const Elements numel = tensor.size() / tensor.get_element_size();
  const std::optional<DType> dtype = parse_safetensors_dtype(tensor.dtype);
  const std::vector update_counts = parse_counts(entry.at("updates"));
  if (!dtype || update_counts.empty() || numel % std::ssize(update_counts) != 0) {
    throw CheckpointError("its entry for {} is malformed", quote_string(tensor.name));
  }
  SavedParameter parameter = {tensor.name, tensor.shape, *dtype, update_counts};
  if (entry.contains("checksum")) parameter.checksum = parse_checksum(entry.at("checksum"));
  if (entry.contains("gradient")) {
    const Json& gradient = entry.at("gradient");
    parameter.has_gradient = parse_counts(gradient.at("used"));
    parameter.has_local_gradient = gradient.at("local");
    const std::string reduced = gradient.at("reduced");
    if (reduced == "mean") parameter.gradient_kind = plan::BufferKind::kGradient;
    if (reduced == "sum") parameter.gradient_kind = plan::BufferKind::kGradientAccumulator;
    if (parameter.has_gradient.size() != update_counts.size() ||
        (!parameter.gradient_kind && reduced != "none")) {
      throw CheckpointError("its gradient entry for {} is malformed", quote_string(tensor.name));
    }
  }
  return parameter;
}

Json serialize_parameter(const SavedParameter& parameter) {
  Json entry = {{"name", parameter.name},
                {"shape", parameter.shape},
                {"dtype", to_safetensors_name(parameter.dtype)},
                {"updates", parameter.update_counts}};
  if (parameter.checksum) entry["checksum"] = to_hex(*parameter.checksum);
  if (parameter.has_gradient.empty()) return entry;
  const char* reduced = !parameter.gradient_kind ? "none"
                        : parameter.gradient_kind == plan::BufferKind::kGradientAccumulator
                            ? "sum"
                            : "mean";
  entry["gradient"] = {{"used", parameter.has_gradient},
                       {"reduced", reduced},
                       {"local", parameter.has_local_gradient}};
  return entry;
}

SavedFile parse_saved_file(const Json& entry, const Manifest& manifest) {
  const SavedFile file = {parse_rank(entry.at("rank")), parse_rank(entry.at("index")),
                          Bytes(parse_count(entry.at("size"))),
                          Bytes(parse_count(entry.at("header_size"))),
                          parse_checksum(entry.at("header_checksum"))};
  const std::string name = entry.at("name");
  const bool is_sorted =
      manifest.files.empty() || std::pair(manifest.files.back().rank, manifest.files.back().index) <
                                    std::pair(file.rank, file.index);
  if (name != get_shard_file_name(manifest.id, file.rank, file.index) ||
      file.rank >= manifest.world_size || !is_sorted ||
      file.header_size > std::min(file.size, kMaxHeaderSize) ||
      (file.size.value() | file.header_size.value()) % kDiskAlignment.value() != 0) {
    throw CheckpointError("its entry for the file {} is malformed", quote_string(name));
  }
  return file;
}

Manifest parse_manifest(Json document) {
  check_manifest(document.is_object() && document["format"] == "shardline",
                 "its 'format' field is not 'shardline'");
  const std::int64_t version = parse_count(document.at("version"));
  if (version < 1 || version > kFormatVersion) {
    throw CheckpointError(
        "it has format version {}, and this release reads 1 to {}. Upgrade Shardline", version,
        kFormatVersion);
  }
  Manifest manifest = {.id = parse_checksum(document.at("id")),
                       .world_size = parse_rank(document.at("ranks")),
                       .expert_parallel_size = parse_rank(document.at("expert_size")),
                       .counters = parse_counters(document),
                       .layout = parse_layout(document.at("export")),
                       .version = static_cast<int>(version)};
  if (version >= 2) {
    manifest.backward_count = parse_count(document.at("backward_count"));
    manifest.omits_frozen = document.at("omits_frozen");
  }
  check_manifest(manifest.world_size > 0 && manifest.expert_parallel_size > 0 &&
                     manifest.expert_parallel_size <= manifest.world_size,
                 fmt::format("its 'ranks' ({}) or 'expert_size' ({}) is invalid",
                             manifest.world_size, manifest.expert_parallel_size));
  std::set<std::string> names;
  for (const Json& entry : document.at("parameters").get_ref<const Json::array_t&>()) {
    manifest.parameters.push_back(parse_parameter(entry));
    const std::string& name = manifest.parameters.back().name;
    if (!names.insert(name).second) {
      throw CheckpointError("it lists the parameter {} twice", quote_string(name));
    }
  }
  for (const Json& entry : document.at("files").get_ref<const Json::array_t&>()) {
    manifest.files.push_back(parse_saved_file(entry, manifest));
  }

  const std::uint64_t checksum = parse_checksum(document.at("checksum"));
  document.erase("checksum");
  check_manifest(compute_hash(document.dump()) == checksum,
                 "its contents do not match its checksum");
  return manifest;
}

}  // namespace

std::pair<std::int64_t, std::int64_t> SavedParameter::find_partitions(Elements offset,
                                                                      Elements numel) const {
  if (numel == 0) return {0, 1};
  const Elements partition_numel =
      TensorInfo{name, "U8", shape}.size().value() / std::ssize(update_counts);
  return {offset / partition_numel, ceil_div(offset + numel, partition_numel)};
}

std::int64_t SavedParameter::get_update_count(Elements offset, Elements numel) const {
  const auto [first_partition, end_partition] = find_partitions(offset, numel);
  const auto begin = update_counts.begin() + first_partition;
  const auto end = update_counts.begin() + end_partition;
  if (std::count(begin, end, *begin) != end - begin) {
    throw CheckpointError(
        "The experts in '{}' have had different numbers of updates, so they cannot be merged into "
        "one parameter. Set experts.parallel_size to {}.",
        escape_string(name), update_counts.size());
  }
  return *begin;
}

std::string Manifest::serialize() const {
  Json document = {{"format", "shardline"},
                   {"version", version},
                   {"id", to_hex(id)},
                   {"ranks", world_size},
                   {"expert_size", expert_parallel_size},
                   {"steps", counters.step_count},
                   {"updates", counters.update_count},
                   {"backward_count", backward_count},
                   {"omits_frozen", omits_frozen},
                   {"loss_scale", nullptr},
                   {"seed", to_hex(counters.seed)},
                   {"parameters", Json::array()},
                   {"files", Json::array()},
                   {"export", serialize_layout(layout)}};
  if (const auto& scale = counters.loss_scale) {
    document["loss_scale"] = {{"scale", scale->scale},
                              {"clean_steps", scale->steps_since_overflow},
                              {"overflows", scale->overflow_count}};
  }
  for (const SavedParameter& parameter : parameters) {
    document["parameters"].push_back(serialize_parameter(parameter));
  }
  for (const auto& [rank, index, size, header_size, header_checksum] : files) {
    document["files"].push_back({{"name", get_shard_file_name(id, rank, index)},
                                 {"rank", rank},
                                 {"index", index},
                                 {"size", size.value()},
                                 {"header_size", header_size.value()},
                                 {"header_checksum", to_hex(header_checksum)}});
  }
  document["checksum"] = to_hex(compute_hash(document.dump()));
  std::string text = document.dump(1) + '\n';
  if (Bytes(std::ssize(text)) > kMaxManifestSize) {
    throw CheckpointError("The manifest for {} parameters exceeds the size limit of {}.",
                          parameters.size(), to_string(kMaxManifestSize));
  }
  return text;
}

Manifest Manifest::parse(std::string_view text) {
  return with_parsed_json(text, parse_manifest);
}

Manifest Manifest::read(const Path& directory) {
  const std::optional<std::string> text = read_text(directory / kManifestName, kMaxManifestSize);
  const std::string escaped_path = escape_string((directory / kManifestName).native());
  if (!text) {
    if (const std::optional message = describe_foreign_format(directory)) {
      throw CheckpointError("{}", *message);
    }
    throw CheckpointError(
        "'{}' does not exist, so no save to that directory has finished. Pass the directory that "
        "was saved to, not its parent or an export. All ranks must share that directory.",
        escaped_path);
  }
  try {
    return parse(*text);
  } catch (const CheckpointError& error) {
    throw CheckpointError("Cannot use '{}': {}.", escaped_path, error.what());
  }
}

std::string get_shard_file_name(std::uint64_t id, int rank, int index) {
  return fmt::format("state-{}-{}-{}.safetensors", to_hex(id), rank, index);
}

std::string to_hex(std::uint64_t value) {
  return fmt::format("{:016x}", value);
}

std::optional<std::uint64_t> from_hex(std::string_view text) {
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, 16);
  return text.size() == 16 && end == text.data() + 16 ? std::optional(value) : std::nullopt;
}

}  // namespace shardline::checkpoint
