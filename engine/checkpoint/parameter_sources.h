#pragma once

#include <vector>

#include "engine/checkpoint/format/manifest.h"
#include "engine/plan/plan.h"

namespace shardline::checkpoint {

// Specifies how a load restores one of the engine's parameters.
struct ParameterSource {
  const SavedParameter* saved = nullptr;  // Null if the manifest omits it.
  std::int64_t update_count = 0;          // Zero unless its moments are loaded.
  bool loads_gradient = false;  // Whether the step in progress had it in a parameter group.

  bool keeps_live_weight() const { return saved == nullptr || saved->checksum; }
};

// Matches the parameters of `plan` with those of `manifest` by name. Throws CheckpointError if the
// names or shapes differ. `directory` is used only in error messages.
std::vector<ParameterSource> match_parameters(const plan::Plan& plan, const Manifest& manifest,
                                              bool weights_only, const Path& directory);

}  // namespace shardline::checkpoint
