#pragma once

#include "engine/checkpoint/engine_view.h"
#include "engine/checkpoint/format/checkpoint_index.h"

// Unsharded values that differ between ranks: a comm hook's state, and local gradients.
namespace shardline::checkpoint {

struct RankState {
  std::string key;
  int parameter;
  Elements numel;
  bool is_elementwise;      // See CommHook::State.
  std::span<float> values;  // In device memory or pinned host memory.

  // The offset of the values in the checkpoint's tensor of `key`.
  Elements get_offset(const plan::Plan& plan) const {
    return is_elementwise ? plan.parameter_layouts[parameter].full_offset : 0;
  }
};

RankState describe_hook_state(const plan::Plan& plan, const CommHook::State& state,
                              bool is_pending);
// `local_sum` is the local sum of the bucket group that contains `slice`, or empty.
RankState describe_local_gradient(const plan::Plan& plan, const plan::Slice& slice,
                                  std::span<float> local_sum);

// Reads RankStates. If the world size and the expert-parallel size equal those of the save, each
// rank reads the values that it saved. Otherwise an elementwise state is the mean over the saved
// ranks, and any other state is that of the first rank. Values that were not saved are zero.
class RankStateReader {
 public:
  // `saved_rank` is this rank if both sizes equal those of the save, and otherwise empty.
  RankStateReader(const EngineView& engine, CheckpointIndex& checkpoint_index, FileReader& reader,
                  std::optional<int> saved_rank);

  // See FileReader::schedule_read(). Ignores `state.values`.
  void schedule_read(const RankState& state);
  void read(const RankState& state);
  // Reads a local gradient, preserving its mean over the world size, and multiplies it by `scale`.
  void read_gradient(const RankState& state, double scale);

 private:
  using TileVisitor = std::function<void(Range range, const std::vector<TensorChunk>& chunks)>;

  // Writes the sum of the saved values, times `scale`, to `state.values`. If `computes_mean`,
  // divides it by the number of summands.
  void read_sum(const RankState& state, double scale, bool computes_mean);
  void for_each_tile(const RankState& state, const TileVisitor& visitor);

  const EngineView& engine_;
  CheckpointIndex& checkpoint_index_;
  FileReader& reader_;
  std::optional<int> saved_rank_;
  accelerator::Buffer pinned_buffer_;
};

}  // namespace shardline::checkpoint
