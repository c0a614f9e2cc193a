#pragma once

#include "ops/checksums.h"

// The logic of checksums.h, shared by all back ends. `Memory` has read(pointer) and
// write(pointer, value) for device memory.
namespace shardline::ops {

template <class Memory>
SHARDLINE_HOST_DEVICE void record_checksum(const RecordChecksumJob& job, std::uint64_t checksum) {
  ChecksumRecord record = Memory::read(job.record);
  if (!record.has_baseline) {
    record.has_baseline = true;
    record.baseline = record.current = checksum;
    // A broadcast that precedes the baseline delivers the initial values, which no shard has yet.
    record.is_dirty = job.event == ChecksumEvent::kBroadcast;
  }
  record.history += (checksum - record.current) * job.history_factor;
  record.is_dirty = record.is_dirty || checksum != record.current;
  record.current = checksum;
  if (job.event == ChecksumEvent::kBroadcast) record.history = 0;
  if (job.event == ChecksumEvent::kWriteBack) {
    record.needs_store = record.is_dirty;
    record.is_dirty = false;
  }
  Memory::write(job.record, record);

  const std::uint64_t compared = job.history_factor != 0 ? record.history : record.current;
  const std::uint64_t written_bit = record.current != record.baseline ? kWrittenBit : 0;
  Memory::write(job.summary, (compared & ~kWrittenBit) | written_bit);
}

SHARDLINE_HOST_DEVICE std::uint64_t* get_summary(const CompareReplicasJob& job, int rank,
                                                 int parameter) {
  return job.summaries + std::int64_t{rank} * job.parameter_count + parameter;
}

// Sets job.written[parameter], and returns whether the replicas of `parameter` differ.
template <class Memory>
SHARDLINE_HOST_DEVICE bool compare_summaries(const CompareReplicasJob& job, int parameter) {
  const ReplicaScope scope = Memory::read(job.scopes + parameter);
  const int stride = scope == ReplicaScope::kWorld ? 1 : job.expert_parallel_size;
  bool differs = false;
  bool was_written = false;
  for (int rank = 0; rank < job.world_size; ++rank) {
    const std::uint64_t summary = Memory::read(get_summary(job, rank, parameter));
    const std::uint64_t reference = Memory::read(get_summary(job, rank % stride, parameter));
    differs = differs || ((summary ^ reference) & ~kWrittenBit) != 0;
    if (scope != ReplicaScope::kLocalExperts || rank % stride == job.rank % stride) {
      was_written = was_written || (summary & kWrittenBit) != 0;
    }
  }
  Memory::write(job.written + parameter, was_written);
  return differs;
}

// `parameter` is the first whose replicas differ, or job.end if there is none.
template <class Memory>
SHARDLINE_HOST_DEVICE void report_mismatch(const CompareReplicasJob& job, int parameter) {
  const bool found = parameter < job.end;
  Memory::write(job.mismatch, ReplicaMismatch{found, parameter});
  if (!found || job.grad_norm_result == nullptr) return;
  Memory::write(&job.grad_norm_result->found_inf, true);
  Memory::write(&job.grad_norm_result->replicas_differ, true);
}

// Must run after report_mismatch().
template <class Memory>
SHARDLINE_HOST_DEVICE void prepare_update(const CompareReplicasJob& job, int parameter) {
  if (job.grad_norm_result == nullptr || Memory::read(&job.grad_norm_result->found_inf)) return;
  AdamScalars* const scalars = job.scalars + parameter;
  if (!Memory::read(&scalars->is_active)) return;
  if (Memory::read(job.written + parameter)) Memory::write(&scalars->ignores_master, true);
  Memory::write(&job.records[parameter].has_baseline, false);
  std::uint64_t* const summary = get_summary(job, job.rank, parameter);
  Memory::write(summary, Memory::read(summary) & ~kWrittenBit);
}

}  // namespace shardline::ops
