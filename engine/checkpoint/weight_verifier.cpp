#include "engine/checkpoint/weight_verifier.h"

#include <algorithm>
#include <numeric>

#include "base/strings.h"
#include "ops/cpu/simd.h"

namespace shardline::checkpoint {
namespace {

// Each chunk of this size has one checksum. It divides the size of a tile.
Bytes get_checksum_chunk_size(const plan::Plan& plan, const plan::Bucket& bucket) {
  constexpr Bytes kMaxChunkSize = kKiB * 32;
  return Bytes(
      std::gcd(kMaxChunkSize.value(), get_size_in_bytes(plan.tile_numel, bucket.dtype).value()));
}

using plan::BufferKind;

Elements get_chunk_numel(const plan::Plan& plan, const plan::Bucket& bucket) {
  return get_checksum_chunk_size(plan, bucket) / get_size_in_bytes(1, bucket.dtype);
}

// Returns the indices of the chunks that overlap the saved range. No chunk spans two tiles.
Range get_saved_chunks(const plan::Plan& plan, const plan::Bucket& bucket) {
  const Range range = get_saved_range(bucket);
  const Elements chunk_numel = get_chunk_numel(plan, bucket);
  if (range.numel == 0) return {};
  return {range.offset / chunk_numel,
          ceil_div(range.end(), chunk_numel) - range.offset / chunk_numel};
}

}  // namespace

WeightVerifier::WeightVerifier(const EngineView& engine) : plan_(engine.plan) {
  std::int64_t chunk_count = 0;
  for (const plan::Bucket& bucket : plan_.buckets) {
    const Range chunks = get_saved_chunks(plan_, bucket);
    index_offsets_.push_back(chunk_count - chunks.offset);
    chunk_count += chunks.numel;
  }
  auto& [device_checksums, host_checksums] = engine.checksum_buffers;
  if (host_checksums.size() == Bytes()) {
    device_checksums = engine.accelerator.allocate(size_of<std::uint64_t>(chunk_count));
    host_checksums = engine.accelerator.allocate_pinned(device_checksums.size(), kDiskAlignment);
  }
  checksums_ = host_checksums.as<std::uint64_t>();

  const accelerator::Event write_event = engine.accelerator.get_current_stream().record_event();
  for (int b = 0; b < std::ssize(plan_.buckets); ++b) {
    const plan::Bucket& bucket = plan_.buckets[b];
    const Range chunks = get_saved_chunks(plan_, bucket);
    if (chunks.numel == 0) continue;
    const auto enqueue_checksums = [&](accelerator::Stream& stream,
                                       std::span<const offload::BufferAddresses> addresses) {
      const Elements chunk_numel = get_chunk_numel(plan_, bucket);
      const Elements begin = chunks.offset * chunk_numel;
      const Elements end = std::min(chunks.end() * chunk_numel, bucket.shard.numel);
      const ConstTensorView shard = {addresses[0][BufferKind::kWeight], bucket.shard.numel,
                                     bucket.dtype};
      const std::int64_t first_index = index_offsets_[b] + chunks.offset;
      const std::span checksums =
          engine.checksum_buffers.device.as<std::uint64_t>().subspan(first_index, chunks.numel);
      engine.kernels.compute_checksums(
          stream, {{shard.slice(begin, end - begin).get_bytes(),
                    get_checksum_chunk_size(plan_, bucket), checksums.data()}});
      stream.copy(std::as_bytes(checksums),
                  std::as_writable_bytes(checksums_.subspan(first_index, chunks.numel)));
    };
    engine.tile_store.run_on_device({&b, 1}, {.loads = {BufferKind::kWeight}}, write_event,
                                    enqueue_checksums);
  }
}

void WeightVerifier::read_verified(int bucket, const plan::Slice& slice, const std::byte* weights,
                                   Range range, const Consumer& consumer) {
  const plan::Bucket& bucket_plan = plan_.buckets[bucket];
  const Elements chunk_numel = get_chunk_numel(plan_, bucket_plan);
  const std::int64_t element_size = get_size_in_bytes(1, bucket_plan.dtype).value();
  for (Elements offset = range.offset; offset < range.end();) {
    // `begin` and `end` are relative to `slice`, so `begin` may be negative.
    const std::int64_t index = (slice.offset + offset) / chunk_numel;
    const Elements begin = index * chunk_numel - slice.offset;
    const Elements end = std::min(begin + chunk_numel, bucket_plan.shard.numel - slice.offset);
    chunk_.assign(weights + begin * element_size, weights + end * element_size);

    std::uint64_t checksum = 0;
    ops::cpu::compute_checksums(chunk_, get_checksum_chunk_size(plan_, bucket_plan), &checksum);
    if (checksum != checksums_[index_offsets_[bucket] + index]) {
      throw CheckpointError(
          "Parameter '{}', or an adjacent one, was written before an asynchronous save had read "
          "it, so that save was cancelled. Until the next step, write weights only inside "
          "engine.gathered(), or after the handle's wait() or the Trainer's wait_for_checkpoint().",
          escape_string(plan_.model.parameters[slice.parameter].name));
    }
    const Elements numel = std::min(end, range.end()) - offset;
    consumer({chunk_.data() + (offset - begin) * element_size, numel, bucket_plan.dtype}, offset);
    offset += numel;
  }
}

}  // namespace shardline::checkpoint
