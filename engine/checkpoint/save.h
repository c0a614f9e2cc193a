#pragma once

#include "engine/checkpoint/engine_view.h"

namespace shardline::checkpoint {

// The state that a save includes. Only kFullState can be loaded; the others are inputs of an
// export.
enum class SaveScope : std::uint8_t { kFullState, kMasters, kWeights };

// Enqueues reads of the shards, so later writes through the tile store are ordered after them.
// Unless `options.blocking`, a background thread finishes the save. It uses the objects that
// `engine` refers to, including the staging memory, until the returned handle is done.
SaveHandle save_checkpoint(const EngineView& engine, const Path& directory,
                           const SaveOptions& options, SaveScope scope);

}  // namespace shardline::checkpoint
