#include "engine/checkpoint/rank_state.h"

#include <algorithm>

namespace shardline::checkpoint {

RankState describe_hook_state(const plan::Plan& plan, const CommHook::State& state,
                              bool is_pending) {
  const std::string& name = plan.model.parameters[state.parameter].name;
  return {is_pending ? get_pending_key(name, "hook/" + state.name) : get_hook_key(name, state.name),
          state.parameter, std::ssize(state.values), state.elementwise, state.values};
}

RankState describe_local_gradient(const plan::Plan& plan, const plan::Slice& slice,
                                  std::span<float> local_sum) {
  return {get_pending_key(plan.model.parameters[slice.parameter].name, "gradient"), slice.parameter,
          slice.numel, true,
          local_sum.empty() ? local_sum : local_sum.subspan(slice.offset, slice.numel)};
}

RankStateReader::RankStateReader(const EngineView& engine, CheckpointIndex& checkpoint_index,
                                 FileReader& reader, std::optional<int> saved_rank)
    : engine_(engine),
      checkpoint_index_(checkpoint_index),
      reader_(reader),
      saved_rank_(saved_rank) {}

void RankStateReader::schedule_read(const RankState& state) {
  for_each_tile(state, [&](Range /*range*/, const std::vector<TensorChunk>& chunks) {
    schedule_reads(reader_, chunks);
  });
}

void RankStateReader::read(const RankState& state) {
  read_sum(state, 1, /*computes_mean=*/true);
}

// An expert's local gradients are summed over its replicas, but divided by the world size. The
// parameter may have been Spread::kShared in either the saved or the current run.
void RankStateReader::read_gradient(const RankState& state, double scale) {
  const plan::Plan& plan = engine_.plan;
  if (!saved_rank_) {
    const int replica_count =
        plan.get_group_info(plan.model.parameters[state.parameter].get_process_group_kind())
            .world_size;
    scale = scale * plan.machine.world_size / replica_count /
            checkpoint_index_.get_manifest().world_size;
  }
  read_sum(state, scale, /*computes_mean=*/false);
}

void RankStateReader::read_sum(const RankState& state, double scale, bool computes_mean) {
  if (pinned_buffer_.size() == Bytes()) {
    pinned_buffer_ = engine_.accelerator.allocate_pinned(size_of<float>(engine_.plan.tile_numel),
                                                         kDiskAlignment);
  }
  const std::span<float> values = pinned_buffer_.as<float>();
  for_each_tile(state, [&](Range range, const std::vector<TensorChunk>& chunks) {
    std::vector<double> sums(range.numel);
    std::vector<int> summand_counts(range.numel);
    for (const TensorChunk& chunk : chunks) {
      checkpoint::read_chunks(reader_, {&chunk, 1}, view_of(values));
      for (Elements i = 0, index = chunk.range.offset - range.offset; i < chunk.range.numel;
           ++i, ++index) {
        sums[index] = summand_counts[index]++ == 0 ? values[i] : sums[index] + values[i];
      }
    }
    for (Elements i = 0; i < range.numel; ++i) {
      values[i] = static_cast<float>(sums[i] * scale /
                                     (computes_mean ? std::max(summand_counts[i], 1) : 1));
    }
    accelerator::Stream& stream = engine_.accelerator.get_current_stream();
    stream.copy(std::as_bytes(values.first(range.numel)),
                std::as_writable_bytes(state.values.subspan(
                    range.offset - state.get_offset(engine_.plan), range.numel)));
    stream.synchronize();
  });
}

void RankStateReader::for_each_tile(const RankState& state, const TileVisitor& visitor) {
  const plan::Plan& plan = engine_.plan;
  const Range full_range = {state.get_offset(plan), state.numel};
  const bool is_expert = plan.model.parameters[state.parameter].spread != Spread::kShared;
  const int first_rank =
      is_expert ? plan.get_group_info(comm::ProcessGroupKind::kExpertParallel).rank : 0;
  const auto is_source = [&](const TensorChunk& saved) {
    if (!state.is_elementwise && saved.range.numel != full_range.numel) return false;
    if (saved_rank_) return saved.rank == *saved_rank_;
    return state.is_elementwise || saved.rank == first_rank;
  };
  const std::span chunks = checkpoint_index_.get_chunks(state.key);
  for (Elements offset = full_range.offset; offset < full_range.end(); offset += plan.tile_numel) {
    const Range range = {offset, std::min(plan.tile_numel, full_range.end() - offset)};
    std::vector<TensorChunk> source_chunks;
    for (const TensorChunk& saved : chunks) {
      const TensorChunk overlap = saved.intersect(range);
      if (is_source(saved) && overlap.range.numel > 0) source_chunks.push_back(overlap);
    }
    visitor(range, source_chunks);
  }
}

}  // namespace shardline::checkpoint
