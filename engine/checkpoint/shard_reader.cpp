#include "engine/checkpoint/shard_reader.h"

#include <algorithm>
#include <map>

#include "engine/optim/buffer_codec.h"
#include "ops/cpu/simd.h"

namespace shardline::checkpoint {

using plan::BufferKind;

bool is_first_replica(const Manifest& manifest, int rank) {
  return comm::get_group_info(comm::ProcessGroupKind::kExpertDataParallel, rank,
                              manifest.world_size, manifest.expert_parallel_size)
             .rank == 0;
}

ShardReader::ShardReader(const EngineView& engine, std::span<const ParameterSource> sources,
                         CheckpointIndex& checkpoint_index, FileReader& reader, int saved_rank,
                         bool reads_all_ranks)
    : engine_(engine),
      plan_(engine.plan),
      sources_(sources),
      checkpoint_index_(checkpoint_index),
      reader_(reader),
      has_master_(sources.size()),
      tile_buffer_(plan_.tile_numel) {
  for (const plan::Bucket& bucket : plan_.buckets) {
    std::optional<BufferKind>& kind = gradient_kinds_.emplace_back();
    for (const plan::Slice& slice : bucket.slices) {
      const std::optional<BufferKind> saved_kind = get_saved_gradient_kind(slice.parameter);
      if (saved_kind && kind != BufferKind::kGradientAccumulator) {
        kind = bucket.dtype == DType::kFloat32 ? BufferKind::kGradient : *saved_kind;
      }
    }
  }
  read_headers(saved_rank, reads_all_ranks);
  find_masters();
}

void ShardReader::schedule_state_reads() {
  for (int b = 0; b < std::ssize(plan_.buckets); ++b) {
    for (const plan::Slice& slice : list_shard_slices(b)) {
      for (const BufferKind kind : get_state_kinds(slice.parameter)) {
        schedule_reads(reader_, locate_chunks(slice, kind));
      }
    }
  }
}

void ShardReader::schedule_gradient_reads() {
  for (int b = 0; b < std::ssize(plan_.buckets); ++b) {
    if (!gradient_kinds_[b]) continue;
    for (const plan::Slice& slice : list_shard_slices(b)) {
      if (const auto kind = get_saved_gradient_kind(slice.parameter)) {
        schedule_reads(reader_, locate_chunks(slice, *kind));
      }
    }
  }
}

void ShardReader::read_state(const plan::Bucket& bucket, const plan::Slice& slice,
                             const offload::BufferAddresses& addresses) {
  for (const BufferKind kind : get_state_kinds(slice.parameter)) {
    const std::vector<TensorChunk> chunks = locate_chunks(slice, kind);
    const plan::StateSlot* slot = bucket.find_state_slot(kind);
    const auto is_quantized = [](const TensorChunk& chunk) { return !chunk.dtype; };
    if (kind == BufferKind::kWeight) {
      read_chunks(reader_, chunks, {addresses[kind], slice.numel, bucket.dtype});
    } else if (slot != nullptr && !slot->is_quantized) {
      read_chunks(reader_, chunks, {addresses[kind], slice.numel, DType::kFloat32}, slot->encoding);
    } else if (std::ranges::all_of(chunks, is_quantized)) {
      std::byte* output = addresses[kind];
      for (const TensorChunk& chunk : chunks) {
        reader_.read(chunk.file_range,
                     std::exchange(output, output + chunk.file_range.size.value()));
      }
    } else {
      read_and_encode(bucket, slice, kind, addresses);
    }
  }
}

// Processes `slice` in chunks that stay in the CPU cache between reading and encoding.
void ShardReader::read_and_encode(const plan::Bucket& bucket, const plan::Slice& slice,
                                  BufferKind kind, const offload::BufferAddresses& addresses) {
  const plan::StateSlot* slot = bucket.find_state_slot(kind);
  const ops::Moment encoding = slot != nullptr ? slot->encoding : ops::Moment::kFirst;
  constexpr Elements kChunkNumel = 64 * ops::kBlockNumel;
  for (Elements offset = 0; offset < slice.numel; offset += kChunkNumel) {
    const plan::Slice chunk = {slice.parameter, slice.parameter_offset + offset, offset,
                               std::min(kChunkNumel, slice.numel - offset)};
    const std::span values = std::span(tile_buffer_).first(chunk.numel);
    read_chunks(reader_, locate_chunks(chunk, kind), view_of(values), encoding);
    optim::encode_buffer(bucket, kind, values,
                         offload::get_slice_addresses(bucket, chunk, addresses));
  }
}

// A kGradient buffer holds the mean over the ranks, and a kGradientAccumulator buffer the sum.
void ShardReader::read_gradient(int bucket, const plan::Slice& slice,
                                const offload::BufferAddresses& addresses, double scale) {
  const BufferKind kind = gradient_kinds_[bucket].value_or(BufferKind::kGradient);
  const std::span values = std::span(tile_buffer_).first(slice.numel);
  if (const std::optional<BufferKind> saved_kind = get_saved_gradient_kind(slice.parameter)) {
    read_chunks(reader_, locate_chunks(slice, *saved_kind), view_of(values));
    if (kind == BufferKind::kGradientAccumulator) scale *= plan_.machine.world_size;
    if (saved_kind == BufferKind::kGradientAccumulator) {
      scale /= checkpoint_index_.get_manifest().world_size;
    }
    for (float& value : values) value = static_cast<float>(value * scale);
  } else {
    std::ranges::fill(values, 0);
  }
  const DType dtype =
      kind == BufferKind::kGradientAccumulator ? DType::kFloat32 : plan_.buckets[bucket].dtype;
  ops::cpu::convert_tensor(const_view_of(values), {addresses[kind], slice.numel, dtype});
}

// If the layout equals that of the save, the files of `saved_rank` hold all of this rank's shards.
void ShardReader::read_headers(int saved_rank, bool reads_all_ranks) {
  std::map<std::string, std::vector<Range>> required_ranges;
  Elements missing_numel = 0;
  for (const plan::Bucket& bucket : plan_.buckets) {
    for (const plan::Slice& slice : bucket.shard_slices) {
      std::vector<BufferKind> kinds = get_state_kinds(slice.parameter);
      if (kinds.empty()) continue;
      if (const auto kind = get_saved_gradient_kind(slice.parameter)) kinds.push_back(*kind);
      missing_numel += slice.numel * std::ssize(kinds);
      // The values may be stored under either the weight key or the master key.
      kinds.push_back(kinds[0] == BufferKind::kMaster ? BufferKind::kWeight : BufferKind::kMaster);
      for (const BufferKind kind : kinds) {
        required_ranges[get_buffer_key(sources_[slice.parameter].saved->name, kind,
                                       plan_.get_state_slots(slice.parameter))]
            .push_back(get_parameter_range(plan_, slice));
      }
    }
  }
  const auto is_required = [&](const std::string& key, const TensorChunk& chunk) {
    const auto found = required_ranges.find(key);
    if (found == required_ranges.end()) return !key.starts_with("parameter/");
    Elements overlap_numel = 0;
    for (auto range = std::ranges::upper_bound(found->second, chunk.range.offset, {}, &Range::end);
         range != found->second.end() && range->offset < chunk.range.end(); ++range) {
      overlap_numel += chunk.intersect(*range).range.numel;
    }
    missing_numel -= overlap_numel;
    return overlap_numel > 0;
  };
  checkpoint_index_.add_rank(saved_rank, is_required);
  for (int rank = 0; rank < checkpoint_index_.get_manifest().world_size; ++rank) {
    if (is_first_replica(checkpoint_index_.get_manifest(), rank) || missing_numel > 0 ||
        reads_all_ranks) {
      checkpoint_index_.add_rank(rank, is_required);
    }
  }
}

// A parameter without updates has a master if its values were saved in another dtype.
void ShardReader::find_masters() {
  for (int p = 0; p < std::ssize(sources_); ++p) {
    if (sources_[p].keeps_live_weight() || !plan_.has_master_buffer(p)) continue;
    const std::string& name = sources_[p].saved->name;
    const DType dtype = plan_.model.parameters[p].dtype;
    has_master_[p] =
        sources_[p].update_count > 0 ||
        !checkpoint_index_.get_chunks(get_buffer_key(name, BufferKind::kMaster)).empty() ||
        std::ranges::any_of(checkpoint_index_.get_chunks(get_buffer_key(name, BufferKind::kWeight)),
                            [&](const TensorChunk& saved) { return saved.dtype != dtype; });
  }
}

std::vector<plan::Slice> ShardReader::list_shard_slices(int bucket) const {
  return engine_.shard_accessor.list_tile_slices(bucket, {0, plan_.buckets[bucket].shard.numel});
}

std::vector<BufferKind> ShardReader::get_state_kinds(int parameter) const {
  if (sources_[parameter].keeps_live_weight()) return {};
  if (sources_[parameter].update_count > 0) {
    return list_state_kinds(plan_.get_state_slots(parameter));
  }
  return {has_master_[parameter] ? BufferKind::kMaster : BufferKind::kWeight};
}

std::optional<BufferKind> ShardReader::get_saved_gradient_kind(int parameter) const {
  const ParameterSource& source = sources_[parameter];
  return source.loads_gradient ? source.saved->gradient_kind : std::nullopt;
}

std::vector<TensorChunk> ShardReader::locate_chunks(const plan::Slice& slice, BufferKind kind) {
  const SavedParameter& saved = *sources_[slice.parameter].saved;
  const Range range = get_parameter_range(plan_, slice);
  if (kind == BufferKind::kWeight || kind == BufferKind::kMaster) {
    return checkpoint_index_.locate_values(saved, range);
  }
  return checkpoint_index_.locate_chunks(
      get_buffer_key(saved.name, kind, plan_.get_state_slots(slice.parameter)), range);
}

}  // namespace shardline::checkpoint
