#include "engine/config/deepspeed/accelerate.h"

#include <algorithm>
#include <array>

#include "base/strings.h"
#include "engine/config/deepspeed/document.h"
#include "engine/config/deepspeed/import.h"

namespace shardline::config::deepspeed {
namespace {

using Kind = Value::Kind;

struct KeyAlias {
  std::string_view name;  // The key under deepspeed_config.
  std::string_view path;  // The equivalent path in a DeepSpeed config.
};

constexpr auto kKeyAliases = std::to_array<KeyAlias>({
    {"zero_stage", "zero_optimization.stage"},
    {"offload_optimizer_device", "zero_optimization.offload_optimizer.device"},
    {"offload_optimizer_nvme_path", "zero_optimization.offload_optimizer.nvme_path"},
    {"offload_param_device", "zero_optimization.offload_param.device"},
    {"offload_param_nvme_path", "zero_optimization.offload_param.nvme_path"},
    {"zero3_save_16bit_model", "zero_optimization.stage3_gather_16bit_weights_on_model_save"},
    {"gradient_accumulation_steps", "gradient_accumulation_steps"},
    {"gradient_clipping", "gradient_clipping"},
});

constexpr std::string_view kConfigFileKey = "deepspeed_config.deepspeed_config_file";

std::string get_deepspeed_config_path(std::string_view name) {
  return fmt::format("deepspeed_config.{}", name);
}

void set_nested_value(Value& map, std::string_view path, Value value) {
  const std::size_t dot = path.find('.');
  const std::string key(path.substr(0, dot));
  auto entry = std::find_if(map.items.begin(), map.items.end(),
                            [&](const Value& item) { return item.key == key; });
  if (entry == map.items.end()) entry = map.items.insert(entry, {.kind = Kind::kMap, .key = key});
  if (dot != std::string_view::npos) {
    return set_nested_value(*entry, path.substr(dot + 1), std::move(value));
  }
  *entry = std::move(value);
  entry->key = key;
}

// Returns the DeepSpeed config that accelerate would generate. accelerate writes "none" for a key
// that is not set.
Value convert_to_deepspeed(Document& document) {
  Value root{.kind = Kind::kMap};
  set_nested_value(root, "zero_optimization.stage", {.kind = Kind::kScalar, .text = "2"});
  set_nested_value(root, "train_micro_batch_size_per_gpu", {.kind = Kind::kScalar, .text = "auto"});
  set_nested_value(root, "gradient_clipping", {.kind = Kind::kScalar, .text = "auto"});
  for (const auto& [name, path] : kKeyAliases) {
    const Value* value = document.consume_value(get_deepspeed_config_path(name));
    if (value != nullptr && to_lowercase(value->text) != "none") {
      set_nested_value(root, path, *value);
    }
  }
  return root;
}

DType parse_precision(const Value& value) {
  const std::string name = to_lowercase(value.text);
  if (name == "bf16") return DType::kBFloat16;
  if (name == "fp16") return DType::kFloat16;
  if (name == "no" || name == "false") return DType::kFloat32;
  if (name == "fp8") throw InvalidValueError("Shardline does not support fp8. Use bf16.");
  throw InvalidValueError("must be no, bf16 or fp16.");
}

void reject_unsupported_parallelism(Document& document) {
  const auto type = document.get_value("distributed_type", parse_name);
  if (type && to_lowercase(*type) != "deepspeed") {
    document.throw_config_error("distributed_type",
                                "only accelerate configs with the type DEEPSPEED are supported.");
  }
  for (const std::string_view kind : {"tensor", "context", "sequence"}) {
    const std::string path = fmt::format("parallelism_config.parallelism_config_{}p_size", kind[0]);
    if (document.get_value(path, parse_count).value_or(1) <= 1) continue;
    document.throw_config_error(
        path, fmt::format("Shardline does not support {} parallelism. Remove the key.", kind));
  }
  const std::string moe_path = get_deepspeed_config_path("deepspeed_moe_layer_cls_names");
  if (document.consume_value(moe_path) != nullptr) {
    document.throw_config_error(
        moe_path,
        "it is not needed: a repeated block is all-gathered as one unit. Remove the key.");
  }
}

// The unconsumed keys of deepspeed_config must be launcher options, which start with "deepspeed_".
void reject_unknown_keys(const Document& document) {
  const Value* block = document.find_value("deepspeed_config");
  if (block == nullptr) return;
  for (const Value& entry : block->items) {
    if (document.is_consumed(get_deepspeed_config_path(entry.key)) ||
        entry.key.starts_with("deepspeed_")) {
      continue;
    }
    const std::vector<std::string_view> names = document.get_consumed_children("deepspeed_config.");
    document.throw_config_error(get_deepspeed_config_path(entry.key),
                                fmt::format("there is no such key. The keys here are {}.",
                                            join_with_conjunction(names, "and")));
  }
}

// A relative `file` is resolved against the working directory, as in accelerate.
ParsedConfig import_referenced_file(Document& document, const std::filesystem::path& file,
                                    const std::optional<TrainerValues>& trainer,
                                    const LauncherValues& launcher) {
  for (const KeyAlias& alias : kKeyAliases) {
    if (document.consume_value(get_deepspeed_config_path(alias.name)) == nullptr) continue;
    document.throw_config_error(
        get_deepspeed_config_path(alias.name),
        fmt::format("deepspeed_config_file is set too. Set {} there.", alias.path));
  }
  std::string text;
  try {
    text = read_file(file);
  } catch (const ConfigError& error) {
    document.throw_config_error(kConfigFileKey, fmt::format("it is unreadable. {}", error.what()));
  }
  const Origin origin{.name = file.string()};
  const Value root = parse_document(text, origin);
  if (!is_deepspeed_config(root)) {
    document.throw_config_error(kConfigFileKey, "that is not a DeepSpeed config.");
  }
  return import_config(root, origin, trainer, launcher);
}

}  // namespace

bool is_accelerate_config(const Value& root) {
  return root.find("compute_environment") != nullptr || root.find("distributed_type") != nullptr ||
         (root.find("deepspeed_config") != nullptr && !is_deepspeed_config(root));
}

ParsedConfig import_accelerate_config(const Value& root, const Origin& origin,
                                      const std::optional<TrainerValues>& trainer) {
  const TrainerValues no_trainer_values;
  Document document(root, origin, no_trainer_values);
  reject_unsupported_parallelism(document);

  const LauncherValues launcher{document.get_value("mixed_precision", parse_precision)};
  const auto file = document.get_value(kConfigFileKey, parse_path);
  ParsedConfig config =
      file ? import_referenced_file(document, *file, trainer, launcher)
           : import_config(convert_to_deepspeed(document), origin, trainer, launcher);
  if (document.get_value("use_cpu", parse_bool).value_or(false)) config.device = Device::kCpu;
  std::vector<std::string>& notes = config.deepspeed->notes;
  if (document.get_value(get_deepspeed_config_path("zero3_init_flag"), parse_bool)
          .value_or(false)) {
    notes.emplace_back(
        "zero3_init_flag: to load a model without materializing all of its weights, use "
        "shardline.from_pretrained.");
  }
  reject_unknown_keys(document);
  notes.emplace_back("Process launch options are ignored; the launcher applies them.");
  return config;
}

}  // namespace shardline::config::deepspeed
