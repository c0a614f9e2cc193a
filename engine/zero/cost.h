#pragma once

#include "engine/plan/cost.h"

// The sizes of the allocations of ParameterCoordinator and WeightChecksums.
namespace shardline::zero {

extern const plan::LayerCost kCost;

// Returns the size that the footprint reserves for every unsharded unit other than the root unit.
Bytes get_reserved_unit_size(const plan::Plan& plan);

// Whether WeightChecksums computes checksums of `parameter`, one per kWeightChunkSize.
bool tracks_writes(const plan::Plan& plan, int parameter);
inline constexpr Bytes kWeightChunkSize = kKiB * 64;
// Returns 0 unless tracks_writes(plan, parameter).
std::int64_t count_weight_chunks(const plan::Plan& plan, int parameter);
std::int64_t count_max_unit_chunks(const plan::Plan& plan);
std::int64_t count_host_checksum_records(const plan::Plan& plan);

// Returns the size of the device buffer that rolls back a step's all-gather at stages 1 and 2, when
// the host detects a replica mismatch only after the all-gather was enqueued.
Bytes get_all_gather_backup_size(const plan::Plan& plan);

}  // namespace shardline::zero
