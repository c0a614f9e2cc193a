#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "base/tensor_view.h"
#include "engine/checkpoint/engine_view.h"

// The checksum of a parameter that a checkpoint omits. It is a wrapping sum over the elements, so
// it does not depend on how ranks, buckets and tiles partition them. docs/checkpoints.md defines
// it.
namespace shardline::checkpoint {

// Returns the contribution of `values`, which start at element `offset` of the parameter, to its
// checksum.
std::uint64_t compute_partial_checksum(ConstTensorView values, Elements offset);

// Returns the elementwise sum of `partial_sums` over all ranks. A collective.
std::vector<std::uint64_t> all_reduce_checksums(const comm::Communicator& communicator,
                                                std::vector<std::uint64_t> partial_sums);

// Returns, by parameter, the checksum of the engine's weight if `is_selected(parameter)`, and
// otherwise zero. A collective, which reads the selected weights once.
std::vector<std::uint64_t> compute_live_checksums(
    const EngineView& engine, const std::function<bool(int parameter)>& is_selected);

}  // namespace shardline::checkpoint
