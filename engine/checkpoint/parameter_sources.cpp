#include "engine/checkpoint/parameter_sources.h"

#include <map>

#include <fmt/ranges.h>

#include "base/error.h"
#include "base/strings.h"

namespace shardline::checkpoint {

std::vector<ParameterSource> match_parameters(const plan::Plan& plan, const Manifest& manifest,
                                              bool weights_only, const Path& directory) {
  std::map<std::string_view, const SavedParameter*> unmatched;
  for (const SavedParameter& saved : manifest.parameters) unmatched[saved.name] = &saved;
  const auto throw_mismatch = [&](std::string_view name, const std::string& reason) {
    throw CheckpointError(
        "The checkpoint '{}' does not match the model: parameter '{}' {}. Build the model as it "
        "was saved, or export the checkpoint and load the exported weights.",
        escape_string(directory.native()), escape_string(name), reason);
  };

  std::vector<ParameterSource> sources(plan.parameter_layouts.size());
  for (std::size_t p = 0; p < sources.size(); ++p) {
    const Parameter& parameter = plan.model.parameters[p];
    const plan::ParameterLayout& layout = plan.parameter_layouts[p];
    const auto node = unmatched.extract(parameter.name);
    if (!node && manifest.omits_frozen && !parameter.group) continue;
    if (!node) throw_mismatch(parameter.name, "is missing from the checkpoint");
    const SavedParameter& saved = *node.mapped();
    if (saved.shape != layout.full_shape) {
      throw_mismatch(parameter.name,
                     fmt::format("has shape {} in the checkpoint but {} in the model", saved.shape,
                                 layout.full_shape));
    }
    sources[p].saved = &saved;
    if (weights_only || !parameter.group || saved.checksum) continue;
    sources[p].update_count = saved.get_update_count(layout.full_offset, layout.numel);
    sources[p].loads_gradient = manifest.backward_count > 0 && !saved.has_gradient.empty();
  }
  if (!unmatched.empty()) {
    throw_mismatch(unmatched.begin()->first, "is in the checkpoint but not in the model");
  }
  return sources;
}

}  // namespace shardline::checkpoint
