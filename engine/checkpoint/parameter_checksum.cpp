#include "engine/checkpoint/parameter_checksum.h"

#include <algorithm>
#include <array>

#include "base/hash.h"

namespace shardline::checkpoint {
namespace {

constexpr Elements kBlockNumel = 1024;

std::uint64_t compute_multiplier(std::int64_t index) {
  return compute_hash(std::as_bytes(std::span(&index, 1))) | 1;
}

template <class Bits>
std::uint64_t compute_weighted_sum(const Bits* values, Elements offset, Elements numel) {
  static const auto kElementMultipliers = [] {
    std::array<std::uint32_t, kBlockNumel> multipliers{};
    for (Elements i = 0; i < kBlockNumel; ++i) {
      multipliers[i] = static_cast<std::uint32_t>(compute_multiplier(i));
    }
    return multipliers;
  }();
  std::uint64_t sum = 0;
  for (const Elements end = offset + numel; offset < end;) {
    const Elements block_numel = std::min(end, round_up(offset + 1, kBlockNumel)) - offset;
    const std::uint32_t* multipliers = &kElementMultipliers[offset % kBlockNumel];
    std::uint64_t block_sum = 0;
    for (Elements i = 0; i < block_numel; ++i) {
      block_sum += std::uint64_t{values[i]} * multipliers[i];
    }
    sum += block_sum * compute_multiplier(offset / kBlockNumel);
    values += block_numel;
    offset += block_numel;
  }
  return sum;
}

}  // namespace

std::uint64_t compute_partial_checksum(ConstTensorView values, Elements offset) {
  if (values.dtype == DType::kFloat32) {
    return compute_weighted_sum(values.as<std::uint32_t>(), offset, values.numel);
  }
  return compute_weighted_sum(values.as<std::uint16_t>(), offset, values.numel);
}

std::vector<std::uint64_t> all_reduce_checksums(const comm::Communicator& communicator,
                                                std::vector<std::uint64_t> partial_sums) {
  const std::size_t checksum_count = partial_sums.size();
  std::vector<std::uint64_t> gathered(checksum_count * communicator.get_world_size());
  std::ranges::copy(partial_sums,
                    gathered.begin() + std::ssize(partial_sums) * communicator.get_rank());
  communicator.host.group->all_gather(*communicator.host.stream,
                                      "summing the checksums of frozen parameters",
                                      std::as_writable_bytes(std::span(gathered)));
  communicator.host.stream->synchronize();
  std::ranges::fill(partial_sums, 0);
  for (std::size_t i = 0; i < gathered.size(); ++i) partial_sums[i % checksum_count] += gathered[i];
  return partial_sums;
}

std::vector<std::uint64_t> compute_live_checksums(
    const EngineView& engine, const std::function<bool(int parameter)>& is_selected) {
  std::vector<std::uint64_t> partial_sums(engine.plan.parameter_layouts.size());
  try {
    for (int b = 0; b < std::ssize(engine.plan.buckets); ++b) {
      const plan::Bucket& bucket = engine.plan.buckets[b];
      if (std::ranges::none_of(bucket.shard_slices, is_selected, &plan::Slice::parameter)) continue;
      const auto add_partial_sum = [&, dtype = bucket.dtype](
                                       const plan::Slice& slice,
                                       const offload::BufferAddresses& addresses) {
        if (!is_selected(slice.parameter)) return;
        partial_sums[slice.parameter] +=
            compute_partial_checksum({addresses[plan::BufferKind::kWeight], slice.numel, dtype},
                                     get_parameter_range(engine.plan, slice).offset);
      };
      engine.shard_accessor.read_range(b, get_saved_range(bucket), {plan::BufferKind::kWeight},
                                       add_partial_sum);
    }
    engine.tile_store.synchronize();
  } catch (...) {
    engine.tile_store.drain();  // Its tasks refer to `partial_sums`.
    throw;
  }
  return all_reduce_checksums(engine.mesh.get_world(), std::move(partial_sums));
}

}  // namespace shardline::checkpoint
