#include "engine/checkpoint/format/checkpoint_index.h"

#include <algorithm>
#include <charconv>

#include "base/hash.h"
#include "base/strings.h"
#include "ops/cpu/simd.h"

namespace shardline::checkpoint {
namespace {

using ops::kBlockNumel;
using ops::MomentBlock;
using plan::BufferKind;

std::vector<std::uint64_t> parse_block_checksums(const SafetensorsHeader& header, Bytes data_size) {
  const auto found = header.metadata.find("checksums");
  std::string_view text = found == header.metadata.end() ? std::string_view() : found->second;
  std::vector<std::uint64_t> checksums;
  for (; const std::optional checksum = from_hex(text.substr(0, 16)); text.remove_prefix(16)) {
    checksums.push_back(*checksum);
  }
  if (std::ssize(checksums) != ceil_div(data_size.value(), plan::kFileBlockSize.value())) {
    throw CheckpointError("its metadata has {} block checksums, expected {}", checksums.size(),
                          ceil_div(data_size.value(), plan::kFileBlockSize.value()));
  }
  return checksums;
}

}  // namespace

std::string get_buffer_key(std::string_view parameter, BufferKind kind,
                           std::span<const plan::StateSlot> slots) {
  const auto format_key = [&](std::string_view name) {
    return fmt::format("parameter/{}/{}", parameter, name);
  };
  if (kind == BufferKind::kWeight) return format_key("weight");
  if (kind == BufferKind::kMaster) return format_key("master");
  if (kind == BufferKind::kGradient) return format_key("gradient");
  if (kind == BufferKind::kGradientAccumulator) return format_key("gradient_sum");
  const auto slot_index =
      std::ranges::find(plan::kStateSlotKinds, kind) - plan::kStateSlotKinds.begin();
  SHARDLINE_CHECK(slot_index < std::ssize(slots));
  return format_key(slots[slot_index].name);
}

std::vector<BufferKind> list_state_kinds(std::span<const plan::StateSlot> slots) {
  std::vector kinds = {BufferKind::kMaster};
  std::ranges::copy(std::span(plan::kStateSlotKinds).first(slots.size()),
                    std::back_inserter(kinds));
  return kinds;
}

std::string get_hook_key(std::string_view parameter, std::string_view state) {
  return fmt::format("hook/{}/{}", parameter, state);
}

std::string get_pending_key(std::string_view parameter, std::string_view name) {
  return fmt::format("pending/{}/{}", parameter, name);
}

std::string get_attachment_key(std::string_view name, bool shared) {
  return fmt::format("{}/{}", shared ? "shared" : "own", name);
}

TensorChunk TensorChunk::intersect(Range requested_range) const {
  const Elements begin = std::max(range.offset, requested_range.offset);
  const Elements end = std::max(begin, std::min(range.end(), requested_range.end()));
  const auto get_stored_size = [&](Elements first, Elements last) {
    return dtype ? get_size_in_bytes(last - first, *dtype)
                 : size_of<MomentBlock>(last / kBlockNumel - first / kBlockNumel);
  };
  return {rank,
          {begin, end - begin},
          dtype,
          {file_range.file, file_range.offset + get_stored_size(range.offset, begin),
           get_stored_size(begin, dtype ? end : round_up(end, kBlockNumel))}};
}

CheckpointIndex::CheckpointIndex(const Path& directory)
    : directory_(directory),
      manifest_(Manifest::read(directory)),
      is_rank_added_(manifest_.world_size) {}

void CheckpointIndex::check_file_size(const SavedFile& file) const {
  const auto file_handle =
      open_file(directory_ / get_shard_file_name(manifest_.id, file.rank, file.index));
  if (file_handle->size() == file.size) return;
  throw CheckpointError(
      "{} has {} bytes, but it was saved with {}. Copy it again, or use another checkpoint.",
      file_handle->get_description(), file_handle->size().value(), file.size.value());
}

void CheckpointIndex::add_rank(int rank, const ChunkFilter& filter) {
  if (is_rank_added_.at(rank)) return;
  is_rank_added_[rank] = true;
  for (auto file = std::ranges::lower_bound(manifest_.files, rank, {}, &SavedFile::rank);
       file != manifest_.files.end() && file->rank == rank; ++file) {
    add_file(*file, filter);
  }
}

void CheckpointIndex::add_all_ranks() {
  for (const SavedFile& file : manifest_.files) add_rank(file.rank);
}

void CheckpointIndex::add_file(const SavedFile& file, const ChunkFilter& filter) {
  check_file_size(file);
  const Path path = directory_ / get_shard_file_name(manifest_.id, file.rank, file.index);
  const auto file_handle = open_file(path);
  const std::string bytes = read_prefix(*file_handle, path, file.header_size);
  try {
    if (compute_hash(bytes) != file.header_checksum) {
      throw CheckpointError("its header fails its checksum");
    }
    const Bytes data_size = file.size - file.header_size;
    SafetensorsHeader header = SafetensorsHeader::parse(bytes, data_size);
    files_.push_back({path, file.header_size, data_size, parse_block_checksums(header, data_size)});
    for (TensorInfo& tensor : header.tensors) add_tensor(std::move(tensor), file.rank, filter);
  } catch (const CheckpointError& error) {
    throw CheckpointError(
        "{} is corrupt: {}. Restore the file from a copy, or use another checkpoint.",
        file_handle->get_description(), error.what());
  }
}

void CheckpointIndex::add_tensor(TensorInfo tensor, int rank, const ChunkFilter& filter) {
  const FileRange file_range = {&files_.back(), tensor.offset, tensor.size()};
  for (const bool shared : {false, true}) {
    if (!tensor.name.starts_with(get_attachment_key("", shared))) continue;
    tensor.name.erase(0, get_attachment_key("", shared).size());
    return attachments_.push_back({rank, shared, std::move(tensor), file_range});
  }
  if (tensor.name.starts_with("padding/")) return;

  const std::size_t slash = tensor.name.rfind('/');
  const char* const end = tensor.name.data() + tensor.name.size();
  TensorChunk chunk = {rank, {-1}, parse_safetensors_dtype(tensor.dtype), file_range};
  const bool has_offset =
      std::from_chars(&tensor.name[slash + 1], end, chunk.range.offset).ptr == end;
  const std::string key = tensor.name.substr(0, slash);
  const bool is_quantized = tensor.dtype == "U8" && chunk.range.offset % kBlockNumel == 0 &&
                            file_range.size.value() % sizeof(MomentBlock) == 0 &&
                            (key.ends_with("/exp_avg") || key.ends_with("/exp_avg_sq"));
  if (!has_offset || chunk.range.offset < 0 || chunk.range.offset > Elements{1} << 60 ||
      !(chunk.dtype || is_quantized)) {
    throw CheckpointError("tensor {} has an invalid name, dtype or size for a checkpoint",
                          quote_string(tensor.name));
  }
  chunk.range.numel = is_quantized ? file_range.size / size_of<MomentBlock>() * kBlockNumel
                                   : file_range.size / tensor.get_element_size();
  if (chunk.range.numel == 0 || (filter && !filter(key, chunk))) return;
  Entry& entry = entries_[key];
  entry.chunks.push_back(chunk);
  entry.is_sorted = false;
}

std::span<const TensorChunk> CheckpointIndex::get_chunks(const std::string& key) {
  Entry& entry = entries_[key];
  if (!std::exchange(entry.is_sorted, true)) {
    std::ranges::sort(entry.chunks, {}, [](const TensorChunk& chunk) {
      return std::pair(chunk.range.offset, chunk.rank);
    });
  }
  return entry.chunks;
}

std::vector<TensorChunk> CheckpointIndex::locate_chunks(const std::string& key, Range range) {
  const std::span chunks = get_chunks(key);
  std::vector<TensorChunk> located_chunks;
  for (Elements offset = range.offset; offset < range.end();
       offset = located_chunks.back().range.end()) {
    const auto next = std::ranges::upper_bound(
        chunks, offset, {}, [](const TensorChunk& chunk) { return chunk.range.offset; });
    if (next == chunks.begin() || next[-1].range.end() <= offset) {
      throw CheckpointError("The checkpoint '{}' is incomplete: element {} of {} is missing.",
                            escape_string(directory_.native()), offset, escape_string(key));
    }
    located_chunks.push_back(next[-1].intersect({offset, range.end() - offset}));
  }
  return located_chunks;
}

std::vector<TensorChunk> CheckpointIndex::locate_values(const SavedParameter& parameter,
                                                        Range range) {
  if (parameter.checksum) {
    throw CheckpointError(
        "The checkpoint '{}' was saved with exclude_frozen_parameters, so it has only a checksum "
        "of '{}'. Load it into the model, and export from that engine.",
        escape_string(directory_.native()), escape_string(parameter.name));
  }
  const Elements partition_numel =
      plan::compute_numel(parameter.shape) / std::ssize(parameter.update_counts);
  std::vector<TensorChunk> located_chunks;
  for (Elements offset = range.offset; offset < range.end();) {
    const Elements end = std::min(range.end(), round_up(offset + 1, partition_numel));
    const BufferKind kind = parameter.update_counts[offset / partition_numel] > 0
                                ? BufferKind::kMaster
                                : BufferKind::kWeight;
    std::ranges::copy(locate_chunks(get_buffer_key(parameter.name, kind), {offset, end - offset}),
                      std::back_inserter(located_chunks));
    offset = end;
  }
  return located_chunks;
}

void schedule_reads(FileReader& reader, std::span<const TensorChunk> chunks) {
  for (const TensorChunk& chunk : chunks) reader.schedule_read(chunk.file_range);
}

void read_chunks(FileReader& reader, std::span<const TensorChunk> chunks, TensorView output,
                 ops::Moment encoding) {
  Elements output_offset = 0;
  for (const auto& [rank, range, dtype, file_range] : chunks) {
    const TensorView destination =
        output.slice(std::exchange(output_offset, output_offset + range.numel), range.numel);
    if (dtype == output.dtype) {
      reader.read(file_range, destination.data);
      continue;
    }
    std::vector<std::byte> stored_bytes(file_range.size.value());
    reader.read(file_range, stored_bytes.data());
    if (dtype) {
      ops::cpu::convert_tensor({stored_bytes.data(), range.numel, *dtype}, destination);
      continue;
    }
    std::vector<float> values(range.offset % kBlockNumel + range.numel);
    ops::cpu::dequantize_moments(encoding,
                                 reinterpret_cast<const MomentBlock*>(stored_bytes.data()), values);
    ops::cpu::convert_tensor(const_view_of(std::span(values).last(range.numel)), destination);
  }
}

}  // namespace shardline::checkpoint
