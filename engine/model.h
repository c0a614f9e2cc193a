#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "comm/process_group.h"

namespace shardline {

// How a parameter is distributed over the expert-parallel group. If experts.parallel_size is 1, the
// three values are equivalent.
enum class Spread : std::uint8_t {
  kShared,  // Replicated: all ranks have the same values.
  kSplit,   // Dimension 0 indexes experts. The engine gives each rank an equal, contiguous range.
  kLocal,   // Already split by the caller: `shape` describes only this rank's experts.
};

// The description of one parameter tensor. It contains no values: pass those to
// Engine::initialize().
struct Parameter {
  std::string name;  // Unique in the model. List a tied weight once.
  std::vector<std::int64_t> shape;
  DType dtype = DType::kFloat32;
  int unit = 0;                  // An index into Model::units.
  std::optional<int> group = 0;  // The parameter group index, or std::nullopt if frozen.
  bool keeps_dtype = false;      // If true, the config's `precision` does not override `dtype`.
  Spread spread = Spread::kShared;

  // Returns the process group whose ranks have the same values of this parameter, and therefore
  // shard and reduce it together.
  comm::ProcessGroupKind get_process_group_kind() const {
    return spread == Spread::kShared ? comm::ProcessGroupKind::kWorld
                                     : comm::ProcessGroupKind::kExpertDataParallel;
  }
};

// The engine's description of a model. Engine methods identify parameters and units by their
// indices in these vectors. Any order is correct, and the order of use in the forward pass is
// fastest.
//
// The Engine constructor throws UsageError for a duplicate parameter name, a unit index that is out
// of range, a negative group or an invalid shape.
struct Model {
  std::vector<Parameter> parameters;
  // The names of the units. The parameters of a unit are acquired and released together. The memory
  // plan assumes that unit 0, the root unit, may stay acquired while the others are used.
  std::vector<std::string> units = {"model"};
};

// The reason for an Engine::acquire() call. Prefetching predicts the order of units from kForward
// and kBackward calls; kAccess is for any other read or write of the weights.
enum class Purpose : std::uint8_t { kForward, kBackward, kAccess };

}  // namespace shardline
