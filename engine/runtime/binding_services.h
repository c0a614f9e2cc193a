#pragma once

#include "engine/engine.h"

namespace shardline::runtime {

// Calls that the Python layer needs and that are not part of the public API. They follow the rules
// of Engine's methods. A `label` completes the sentence "Rank 1 is ..." in a collective mismatch
// error.

comm::GroupInfo get_group_info(const Engine& engine, comm::ProcessGroupKind kind);

// Collectives on host memory. broadcast_bytes() copies rank 0's `bytes`, and uses `name` in its
// label.
void broadcast_bytes(Engine& engine, const std::string& name, ByteSpan bytes);
std::vector<std::uint8_t> all_reduce_max(Engine& engine, const std::string& label,
                                         const std::vector<std::uint8_t>& values);

// A collective for the caller's part of a save or load. Throws CheckpointError on all ranks if any
// passes a `local_error`; the engine remains usable. `label` completes "Rank 1 failed while ...".
void propagate_error(Engine& engine, const std::string& label,
                     const std::optional<std::string>& local_error);

// A collective. Returns, by parameter, the checksum that SaveOptions::exclude_frozen_parameters
// would store, or zero for a trainable parameter.
std::vector<std::uint64_t> compute_frozen_checksums(Engine& engine);

// Returns a function that aborts this rank's collectives with the error message `cause`. Any thread
// may call it, at any time.
std::function<void(std::string_view cause)> create_abort_callback(const Engine& engine);

}  // namespace shardline::runtime
