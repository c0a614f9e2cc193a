#pragma once

#include "benchmarks/simulated/cases.h"

// Both functions return the time of one iteration divided by the model's number of parameters.
namespace shardline::benchmarks {

// Forward and backward of all micro-batches.
simulator::Seconds get_compute_time(const Case& test_case, int token_count, const Profile& profile);

// The largest of: the compute time; each link's and each memory's bytes over its rate; and the
// update plus the computation that cannot overlap it. The bytes are those that the case requires,
// not those that the engine moves, and the update is split between the CPU and the GPU in the
// proportion that gives the smallest result.
simulator::Seconds get_lower_bound(const Case& test_case, int token_count, const Profile& profile,
                                   double disk_bytes_per_second);

}  // namespace shardline::benchmarks
