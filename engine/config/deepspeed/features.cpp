#include "engine/config/deepspeed/features.h"

#include <algorithm>
#include <array>

#include "base/strings.h"

namespace shardline::config::deepspeed {
namespace {

using Kind = Value::Kind;

// These predicates return whether `value` enables its feature.
bool is_present(const Value& value) {
  return value.kind == Kind::kScalar || !value.items.empty();
}
bool is_map(const Value& value) {
  return value.kind == Kind::kMap;
}
bool is_false(const Value& value) {
  return !parse_bool(value);
}
bool is_greater_than_zero(const Value& value) {
  return parse_double(value) > 0;
}
bool is_greater_than_one(const Value& value) {
  return parse_double(value) > 1;
}
bool is_less_than_one(const Value& value) {
  return parse_double(value) < 1;
}
bool is_not_mean(const Value& value) {
  return to_lowercase(value.text) != "mean";
}
bool is_enabled(const Value& value) {
  if (value.kind == Kind::kScalar) return parse_bool(value);
  const Value* flag = value.find("enabled");
  return flag != nullptr && flag->kind != Kind::kNull && !is_auto(*flag) && parse_bool(*flag);
}
bool is_any_enabled(const Value& value) {
  return is_map(value) &&
         (is_enabled(value) || std::any_of(value.items.begin(), value.items.end(), is_any_enabled));
}

struct UnsupportedFeature {
  std::string_view path;
  Document::Parser<bool> is_requested;
  std::string_view name;
  std::string_view alternative;
};

constexpr std::string_view kQuantizedMomentsHint =
    "To reduce optimizer memory, add \"shardline\": {\"optimizer\": {\"moments\": \"int8\"}}.";
constexpr std::string_view kCommHookHint = "reducer.hook under \"shardline\" compresses gradients.";

constexpr auto kUnsupportedFeatures = std::to_array<UnsupportedFeature>({
    {"amp", is_enabled, "Apex AMP", "Enable bf16 or fp16 instead."},
    {"autotuning", is_enabled, "autotuning"},
    {"bf16.bf16_master_weights_and_grads", parse_bool, "bf16 master weights",
     kQuantizedMomentsHint},
    {"bf16.bf16_optimizer_states", parse_bool, "bf16 optimizer state", kQuantizedMomentsHint},
    {"bfloat16.bf16_master_weights_and_grads", parse_bool, "bf16 master weights",
     kQuantizedMomentsHint},
    {"bfloat16.bf16_optimizer_states", parse_bool, "bf16 optimizer state", kQuantizedMomentsHint},
    {"compile.deepcompile", parse_bool, "DeepCompile"},
    {"compression_training", is_any_enabled, "compression training"},
    {"curriculum_learning", is_enabled, "curriculum learning"},
    {"data_efficiency", is_enabled, "data efficiency"},
    {"data_types.buffer_dtype", is_present, "casting buffers", "Cast them in the model."},
    {"eigenvalue", is_enabled, "eigenvalue tracking"},
    {"elasticity", is_enabled, "elastic batch sizes"},
    {"expert_parallel", is_enabled, "AutoEP", "experts under \"shardline\" splits experts."},
    {"fp16.fp16_master_weights_and_grads", parse_bool, "fp16 master weights",
     kQuantizedMomentsHint},
    {"gradient_allreduce_op", is_not_mean, "reductions other than the mean"},
    {"hybrid_engine", is_enabled, "the hybrid engine"},
    {"managed_gradient_accumulation", is_false, "unmanaged accumulation in initialize()",
     "shardline.Engine steps whenever you call it."},
    {"pipeline", is_present, "pipeline parallelism"},
    {"progressive_layer_drop", is_enabled, "progressive layer drop"},
    {"quantize_training", is_enabled, "quantized training"},
    {"sequence_parallel_size", is_greater_than_one, "sequence parallelism"},
    {"sparse_attention", is_present, "sparse attention"},
    {"sparse_gradients", parse_bool, "sparse gradient reduction"},
    {"tensor_parallel.autotp_size", is_greater_than_one, "tensor parallelism"},
    {"tensor_parallel.tp_size", is_greater_than_one, "tensor parallelism"},
    {"tensor_parallel.tp.tp_size", is_greater_than_one, "tensor parallelism"},
    {"torch_autocast", is_enabled, "autocast inside the engine",
     "Wrap the forward in torch.autocast yourself."},
    {"weight_quantization", is_present, "weight quantization"},
    {"zero_optimization.mics_shard_size", is_greater_than_zero, "MiCS"},
    {"zero_optimization.offload_optimizer.ratio", is_less_than_one, "partial optimizer offload"},
    {"zero_optimization.offload_optimizer.super_offload", parse_bool, "SuperOffload"},
    {"zero_optimization.reflow", is_map, "Reflow"},
    {"zero_optimization.zenflow", is_map, "ZenFlow"},
    {"zero_optimization.zero_quantized_gradients", parse_bool, "ZeRO++ quantization",
     kCommHookHint},
    {"zero_optimization.zero_quantized_nontrainable_weights", parse_bool, "ZeRO++ quantization"},
    {"zero_optimization.zero_quantized_weights", parse_bool, "ZeRO++ quantization"},
});

// Keys that do not affect results. `names` is delimited by spaces, also at both ends. Keys of
// zero_optimization may have the prefix "stage3_".
struct SectionKeys {
  std::string_view prefix;
  std::string_view names;
};

constexpr std::string_view kOffloadTuningKeys =
    " buffer_count buffer_size cpuadam_cores_perc fast_init max_in_cpu pipeline pipeline_read "
    "pipeline_write ";

constexpr auto kTuningKeys = std::to_array<SectionKeys>({
    {"",
     " aio checkpoint communication_data_type compile data_types disable_allgather "
     "disable_python_gc gradient_predivide_factor graph_harvesting prescale_gradients "
     "seq_parallel_communication_data_type tensor_parallel use_data_before_expert_parallel_ "
     "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer "},
    {"bf16.", " check_grad_overflow immediate_grad_update "},
    {"bfloat16.", " check_grad_overflow immediate_grad_update "},
    {"optimizer.", " legacy_fusion "},
    {"optimizer.params.", " foreach fp32_optimizer_states fused set_grad_none "},
    {"zero_optimization.",
     " allgather_bucket_size allgather_partitions allgather_sequential compute_grad_norm "
     "contiguous_gradients cpu_offload_use_pin_memory elastic_checkpoint enable_sanity_checks "
     "ignore_unused_parameters leaf_module legacy_stage1 load_from_fp32_weights "
     "log_trace_cache_warnings max_live_parameters max_reuse_distance memory_efficient_linear "
     "mics_hierarchical_params_gather model_persistence_threshold module_granularity_threshold "
     "overlap_comm override_module_apply param_persistence_threshold parameter_alignment "
     "prefetch_bucket_size reduce_bucket_size reduce_scatter "
     "retain_gpu_grad_partition_until_step round_robin_gradients sub_group_size "
     "use_all_reduce_for_fetch_params use_multi_rank_bucket_allreduce zero_hpz_partition_size "},
    {"zero_optimization.offload_optimizer.", kOffloadTuningKeys},
    {"zero_optimization.offload_param.", kOffloadTuningKeys},
});

constexpr auto kLoggingKeys = std::to_array<SectionKeys>({
    {"",
     " comet comms_config comms_logger csv_monitor dump_state flops_profiler log_level "
     "memory_breakdown monitor_config steps_per_print tensorboard timers wall_clock_breakdown "
     "wandb "},
});

bool contains_key(std::span<const SectionKeys> table, std::string_view prefix,
                  std::string_view name) {
  constexpr std::string_view kStage3Prefix = "stage3_";
  if (name.starts_with(kStage3Prefix)) name.remove_prefix(kStage3Prefix.size());
  return std::any_of(table.begin(), table.end(), [&](const SectionKeys& row) {
    return row.prefix == prefix && row.names.find(fmt::format(" {} ", name)) != std::string::npos;
  });
}

struct UnusedKeys {
  std::vector<std::string> tuning;
  std::vector<std::string> logging;
  std::vector<std::string> unknown;
};

// DeepSpeed ignores unknown top-level keys, and users store other settings there. Inside a block, a
// likely misspelling of a consumed key is an error, as is any unknown optimizer or scheduler key.
std::string describe_unknown_key(const Document& document, const std::string& prefix,
                                 const std::string& name) {
  const std::string path = prefix + name;
  const std::vector<std::string_view> siblings = document.get_consumed_children(prefix);
  const auto suggestion = find_closest_match(name, siblings);
  if (prefix.empty()) {
    return escape_string(path) +
           (suggestion ? fmt::format(" (did you mean {}?)", *suggestion) : "");
  }
  if (suggestion) {
    document.throw_config_error(path,
                                fmt::format("there is no such key. Did you mean {}?", *suggestion));
  }
  if (prefix.starts_with("optimizer.") || prefix.starts_with("scheduler.")) {
    document.throw_config_error(path, fmt::format("there is no such key. The keys here are {}.",
                                                  join_with_conjunction(siblings, "and")));
  }
  return escape_string(path);
}

void classify_unused_keys(const Document& document, const Value& section, const std::string& prefix,
                          UnusedKeys& unused_keys) {
  for (const Value& entry : section.items) {
    const std::string path = prefix + entry.key;
    const bool contains_dot = entry.key.find('.') != std::string::npos;
    if (entry.kind == Kind::kNull || entry.key.starts_with('_')) continue;  // As in "_comment".
    if (contains_dot) {
      unused_keys.unknown.push_back(escape_string(path) + " (nest it, without dots)");
    } else if (document.is_consumed(path)) {
      continue;
    } else if (contains_key(kTuningKeys, prefix, entry.key)) {
      unused_keys.tuning.push_back(escape_string(entry.key));
    } else if (contains_key(kLoggingKeys, prefix, entry.key)) {
      unused_keys.logging.push_back(escape_string(entry.key));
    } else if (!document.get_consumed_children(path + '.').empty()) {
      classify_unused_keys(document, entry, path + '.', unused_keys);
    } else {
      unused_keys.unknown.push_back(describe_unknown_key(document, prefix, entry.key));
    }
  }
}

void add_key_list_note(Document& document, std::string_view title, std::vector<std::string> names) {
  if (names.empty()) return;
  std::sort(names.begin(), names.end());
  names.erase(std::unique(names.begin(), names.end()), names.end());
  document.add_note(fmt::format("{}: {}.", title, fmt::join(names, ", ")));
}

// Adds notes for the superseded keys whose replacement behaves differently.
void add_substitution_notes(Document& document) {
  if (document.get_value("aio.use_gds", parse_bool).value_or(false)) {
    document.add_note("aio.use_gds: swap files are read and written through RAM, not GPUDirect.");
  }
  if (document.consume_value("activation_checkpointing") != nullptr) {
    document.add_note(
        "activation_checkpointing has no effect. Use torch.utils.checkpoint, or the model's "
        "gradient_checkpointing_enable().");
  }
  if (document.find_value("communication_data_type") != nullptr ||
      document.find_value("data_types.grad_accum_dtype") != nullptr) {
    document.add_note("Gradients are summed in fp32, and rounded once to the parameters' dtype.");
  }
}

}  // namespace

void reject_unsupported_features(Document& document) {
  for (const auto& [path, is_requested, name, alternative] : kUnsupportedFeatures) {
    if (!document.get_value(path, is_requested).value_or(false)) continue;
    document.throw_config_error(
        path, fmt::format("Shardline does not support {}. Remove the key.{}{}", name,
                          alternative.empty() ? "" : " ", alternative));
  }
}

void report_unused_keys(Document& document) {
  add_substitution_notes(document);
  UnusedKeys unused_keys;
  classify_unused_keys(document, document.get_root(), "", unused_keys);
  add_key_list_note(document, "Superseded by the engine's plan", unused_keys.tuning);
  add_key_list_note(document, "Not logged; see engine.stats() and the key trace",
                    unused_keys.logging);
  add_key_list_note(document, "Unknown, and ignored", unused_keys.unknown);
}

}  // namespace shardline::config::deepspeed
