#pragma once

#include <cstdint>

#include "ops/jobs.h"

// The kernels that detect writes to weights. A version counter cannot, because a write through a
// raw pointer bypasses it.
namespace shardline::ops {

inline constexpr std::uint64_t kChecksumKey = 0x9e3779b97f4a7c15;

// A checksum is the wrapping sum of hash_word() over a chunk's 64-bit words, the last padded with
// zeros. Each round multiplies data by data, so that equal changes to two words do not cancel in
// the sum.
constexpr std::uint64_t hash_word(std::uint64_t word, std::uint64_t index) {
  std::uint64_t mixed = word ^ ((index + 1) * kChecksumKey);
  for (int round = 0; round < 2; ++round) {
    mixed = (mixed & 0xffffffff) * (mixed >> 32) + ((mixed << 32) | (mixed >> 32));
  }
  return mixed;
}

// Writes to `sums` one checksum for each chunk of `bytes`. `chunk_size` is a multiple of 16.
struct ChecksumJob {
  ConstByteSpan bytes;
  Bytes chunk_size;
  std::uint64_t* sums = nullptr;
};

// One rank's checksum state for one parameter's unsharded weight. The initial state is all zeros.
struct ChecksumRecord {
  std::uint64_t baseline;  // The first checksum after an update or a load.
  std::uint64_t current;   // The latest checksum.
  // The sum of each change of `current` times its job's `history_factor`.
  std::uint64_t history;
  bool has_baseline;
  bool is_dirty;     // Changed since the last ChecksumEvent::kWriteBack.
  bool needs_store;  // The value of `is_dirty` at that event.
};

// Ranks exchange one summary per parameter: ChecksumRecord::history at stage 3 and `current` at
// lower stages, with this bit replaced by whether `current` differs from `baseline`.
inline constexpr std::uint64_t kWrittenBit = 1;

enum class ChecksumEvent : std::uint8_t {
  kObservation,
  kWriteBack,  // The weight is about to be copied to its shard.
  kBroadcast,  // All replicas have just been made equal, which clears the history.
};

// Combines the checksums of a weight's chunks, and updates its record and its summary.
struct RecordChecksumJob {
  const std::uint64_t* sums = nullptr;
  std::int64_t sum_count = 0;
  ChecksumRecord* record = nullptr;
  std::uint64_t* summary = nullptr;
  std::uint64_t history_factor = 0;  // Odd, or zero to summarize `current` instead of `history`.
  ChecksumEvent event = ChecksumEvent::kObservation;
};

// Which ranks' summaries of a parameter are compared.
enum class ReplicaScope : std::uint8_t {
  kWorld,         // All ranks hold the same values.
  kSplitExperts,  // Ranks equal modulo `expert_parallel_size` hold the same slice of one parameter.
  kLocalExperts,  // As kSplitExperts, but each of those groups has a separate parameter.
};

struct ReplicaMismatch {
  bool found;
  std::int32_t parameter;  // The first whose replicas differ.
};

// Compares all ranks' summaries of the parameters [begin, end). `mismatch` is equal on all ranks.
struct CompareReplicasJob {
  std::uint64_t* summaries = nullptr;  // By rank, then by parameter.
  const ReplicaScope* scopes = nullptr;
  int parameter_count = 0;
  int begin = 0;
  int end = 0;
  int rank = 0;
  int world_size = 1;
  int expert_parallel_size = 1;

  ReplicaMismatch* mismatch = nullptr;
  bool* written = nullptr;  // By parameter: whether any rank that holds part of it saw a write.

  // In a step, `grad_norm_result` is set. A mismatch then skips the update, a written parameter
  // ignores its master, and the baseline of a parameter that will be updated is cleared.
  GradNormResult* grad_norm_result = nullptr;
  AdamScalars* scalars = nullptr;
  ChecksumRecord* records = nullptr;
};

}  // namespace shardline::ops
