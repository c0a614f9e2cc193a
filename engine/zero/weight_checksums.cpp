#include "engine/zero/weight_checksums.h"

#include <algorithm>

#include "engine/zero/cost.h"

namespace shardline::zero {
namespace {

using ops::ChecksumEvent;
using ops::ChecksumRecord;
using ops::ReplicaMismatch;

ops::ReplicaScope get_replica_scope(const Parameter& parameter) {
  if (parameter.spread == Spread::kSplit) return ops::ReplicaScope::kSplitExperts;
  if (parameter.spread == Spread::kLocal) return ops::ReplicaScope::kLocalExperts;
  return ops::ReplicaScope::kWorld;
}

bool* get_written_flags(const accelerator::Buffer& result) {
  return reinterpret_cast<bool*>(result.get_bytes().data() + sizeof(ReplicaMismatch));
}

}  // namespace

WeightChecksums::WeightChecksums(const plan::Plan& plan, accelerator::Accelerator& accelerator,
                                 ops::Kernels& kernels, const comm::Communicator& communicator)
    : plan_(plan),
      accelerator_(accelerator),
      kernels_(kernels),
      communicator_(communicator),
      tracked_parameters_(plan.units.size()),
      all_gather_counts_(plan.units.size()),
      needs_baseline_(plan.parameter_layouts.size()) {
  const std::int64_t parameter_count = std::ssize(plan.parameter_layouts);
  for (int p = 0; p < parameter_count; ++p) {
    if (!tracks_writes(plan, p)) continue;
    tracked_parameters_[plan.model.parameters[p].unit].push_back(p);
    is_enabled_ = true;
  }
  const Bytes result_size = size_of<ReplicaMismatch>() + size_of<bool>(parameter_count);
  host_result_ = accelerator.allocate_pinned(result_size, kDiskAlignment);
  host_records_ = accelerator.allocate_pinned(
      size_of<ChecksumRecord>(count_host_checksum_records(plan)), kDiskAlignment);
  if (!is_enabled_) return;

  chunk_checksums_ = accelerator.allocate(size_of<std::uint64_t>(count_max_unit_chunks(plan)));
  records_ = accelerator.allocate(size_of<ChecksumRecord>(parameter_count));
  summaries_ =
      accelerator.allocate(size_of<std::uint64_t>(parameter_count * communicator.get_world_size()));
  scopes_ = accelerator.allocate(size_of<ops::ReplicaScope>(parameter_count));
  result_ = accelerator.allocate(result_size);

  const auto scopes = host_result_.as<ops::ReplicaScope>().first(parameter_count);
  std::ranges::transform(plan.model.parameters, scopes.begin(), get_replica_scope);
  accelerator::Stream& stream = accelerator.get_current_stream();
  stream.copy(std::as_bytes(scopes), scopes_.get_bytes());
  stream.fill_zero(result_.get_bytes());
  reset_all();
  stream.synchronize();
}

void WeightChecksums::record_baselines(int unit, const std::byte* memory) {
  std::vector<int> parameters;
  std::ranges::copy_if(tracked_parameters_[unit], std::back_inserter(parameters), [&](int p) {
    const bool has_host_copy = std::ranges::any_of(plan_.parameter_layouts[p].buckets, [&](int b) {
      return plan_.buckets[b].has_host_weight_copy;
    });
    return needs_baseline_[p] &&
           (plan_.shards_weights || plan_.has_master_buffer(p) || has_host_copy);
  });
  enqueue_checksums(unit, memory, ChecksumEvent::kObservation, parameters);
}

void WeightChecksums::record_unit(int unit, const std::byte* memory, ChecksumEvent event,
                                  std::optional<int> parameter) {
  if (!parameter) return enqueue_checksums(unit, memory, event, tracked_parameters_[unit]);
  if (tracks_writes(plan_, *parameter)) enqueue_checksums(unit, memory, event, {*parameter});
}

// The range may include parameters of other buckets, whose changes only cause a needless store.
std::optional<ops::CopyCondition> WeightChecksums::get_store_condition(int bucket) const {
  const std::vector<plan::Slice>& slices = plan_.buckets[bucket].shard_slices;
  const auto is_tracked = [&](const plan::Slice& slice) {
    return tracks_writes(plan_, slice.parameter);
  };
  if (slices.empty() || !std::ranges::all_of(slices, is_tracked)) return std::nullopt;
  const int first_parameter = slices.front().parameter;
  return ops::CopyCondition{&(records_.as<ChecksumRecord>().data() + first_parameter)->needs_store,
                            slices.back().parameter - first_parameter + 1, sizeof(ChecksumRecord)};
}

std::vector<int> WeightChecksums::select_changed_buckets(int unit, std::vector<int> buckets) {
  if (buckets.empty()) return buckets;
  const std::size_t first_parameter = tracked_parameters_[unit].front();
  const std::size_t record_count = tracked_parameters_[unit].back() - first_parameter + 1;
  const std::span records = host_records_.as<ChecksumRecord>();
  accelerator::Stream& stream = get_stream_after_comparison();
  stream.copy(std::as_bytes(records_.as<ChecksumRecord>().subspan(first_parameter, record_count)),
              std::as_writable_bytes(records.subspan(first_parameter, record_count)));
  stream.synchronize();
  const auto needs_store = [&](const plan::Slice& slice) {
    return records[slice.parameter].needs_store;
  };
  std::erase_if(buckets, [&](int b) {
    return std::ranges::none_of(plan_.buckets[b].shard_slices, needs_store);
  });
  return buckets;
}

// Without a baseline the caller has had no access on this rank, but it may have had on another.
bool WeightChecksums::needs_record(int unit) const {
  return std::ranges::any_of(tracked_parameters_[unit], [&](int p) {
    return communicator_.get_world_size() > 1 || !needs_baseline_[p];
  });
}

void WeightChecksums::expire_baselines() {
  for (std::size_t p = 0; p < needs_baseline_.size(); ++p) {
    if (plan_.model.parameters[p].group) needs_baseline_[p] = true;
  }
}

void WeightChecksums::reset_parameter(int parameter) {
  if (!is_enabled_) return;
  needs_baseline_[parameter] = true;
  accelerator::Stream& stream = get_stream_after_comparison();
  stream.fill_zero(std::as_writable_bytes(records_.as<ChecksumRecord>().subspan(parameter, 1)));
  stream.fill_zero(std::as_writable_bytes(get_local_summaries().subspan(parameter, 1)));
}

void WeightChecksums::reset_all() {
  if (!is_enabled_) return;
  needs_baseline_.assign(needs_baseline_.size(), true);
  accelerator::Stream& stream = get_stream_after_comparison();
  stream.fill_zero(records_.get_bytes());
  stream.fill_zero(summaries_.get_bytes());
  unchecked_comparison_.reset();
  has_known_mismatch_ = false;
}

void WeightChecksums::enqueue_comparison(std::optional<int> parameter) {
  enqueue_comparison(ops::CompareReplicasJob{
      .begin = parameter.value_or(0),
      .end = parameter ? *parameter + 1 : static_cast<int>(plan_.parameter_layouts.size())});
}

void WeightChecksums::enqueue_step_comparison(ops::AdamScalars* scalars,
                                              ops::GradNormResult* grad_norm_result) {
  enqueue_comparison(
      ops::CompareReplicasJob{.end = static_cast<int>(plan_.parameter_layouts.size()),
                              .grad_norm_result = grad_norm_result,
                              .scalars = scalars});
}

void WeightChecksums::throw_on_mismatch(bool is_previous_step) {
  if (!unchecked_comparison_) return;
  // A previous step's comparison is complete once that step's report has been read.
  if (!is_previous_step || !unchecked_comparison_->is_done()) unchecked_comparison_->synchronize();
  unchecked_comparison_.reset();
  const ReplicaMismatch mismatch = host_result_.as<ReplicaMismatch>()[0];
  if (mismatch.found || compared_all_) has_known_mismatch_ = mismatch.found;
  if (!mismatch.found) return;
  throw UsageError(
      "'{}' was written on some ranks only, or with different values{}. Make each write "
      "identically on all ranks, or inside engine.gathered(write=True), which broadcasts rank 0's "
      "values (broadcast_weights() in C++). To continue, set this weight again in that way, or "
      "load a checkpoint.",
      plan_.model.parameters[mismatch.parameter].name,
      is_previous_step ? ", so the previous step was skipped" : "");
}

const bool* WeightChecksums::get_unchecked_mismatch() const {
  return unchecked_comparison_ ? &result_.as<ReplicaMismatch>().data()->found : nullptr;
}

bool WeightChecksums::is_written(int parameter) const {
  return is_enabled_ && get_written_flags(host_result_)[parameter];
}

void WeightChecksums::enqueue_checksums(int unit, const std::byte* memory, ChecksumEvent event,
                                        const std::vector<int>& parameters) {
  if (parameters.empty()) return;
  const std::uint64_t history_factor =
      plan_.shards_weights ? ops::generate_random_bits(all_gather_counts_[unit], 1) | 1 : 0;
  std::vector<ops::ChecksumJob> checksum_jobs;
  std::vector<ops::RecordChecksumJob> record_jobs;
  checksum_jobs.reserve(parameters.size());
  record_jobs.reserve(parameters.size());
  std::uint64_t* checksums = chunk_checksums_.as<std::uint64_t>().data();
  for (const int p : parameters) {
    const plan::ParameterLayout& layout = plan_.parameter_layouts[p];
    const Bytes size = get_size_in_bytes(layout.numel, plan_.model.parameters[p].dtype);
    const std::int64_t chunk_count = count_weight_chunks(plan_, p);
    checksum_jobs.push_back(
        {make_span(memory + layout.offset.value(), size), kWeightChunkSize, checksums});
    record_jobs.push_back({checksums, chunk_count, &records_.as<ChecksumRecord>()[p],
                           &get_local_summaries()[p], history_factor, event});
    checksums += chunk_count;
    needs_baseline_[p] = false;
  }
  accelerator::Stream& stream = get_stream_after_comparison();
  kernels_.compute_checksums(stream, std::move(checksum_jobs));
  kernels_.record_checksums(stream, std::move(record_jobs));
}

void WeightChecksums::enqueue_comparison(ops::CompareReplicasJob job) {
  if (!is_enabled_) return;
  job.summaries = summaries_.as<std::uint64_t>().data();
  job.scopes = scopes_.as<ops::ReplicaScope>().data();
  job.parameter_count = static_cast<int>(plan_.parameter_layouts.size());
  job.rank = communicator_.get_rank();
  job.world_size = communicator_.get_world_size();
  job.expert_parallel_size = plan_.expert_parallel_size;
  job.mismatch = result_.as<ReplicaMismatch>().data();
  job.written = get_written_flags(result_);
  job.records = records_.as<ChecksumRecord>().data();

  accelerator::Stream& stream = *communicator_.device.stream;
  stream.wait_event(accelerator_.get_current_stream().record_event());
  if (communicator_.get_world_size() > 1) {
    communicator_.device.group->all_gather(stream, "comparing weights", summaries_.get_bytes());
  }
  kernels_.compare_replicas(stream, job);
  stream.copy(result_.get_bytes(), host_result_.get_bytes());
  unchecked_comparison_ = records_free_event_ = stream.record_event();
  compared_all_ = job.end - job.begin == job.parameter_count;
}

// Returns the caller's stream, ordered after the last comparison.
accelerator::Stream& WeightChecksums::get_stream_after_comparison() {
  accelerator::Stream& stream = accelerator_.get_current_stream();
  if (records_free_event_.get_state() != nullptr) {
    stream.wait_event(std::exchange(records_free_event_, {}));
  }
  return stream;
}

std::span<std::uint64_t> WeightChecksums::get_local_summaries() const {
  const std::size_t parameter_count = plan_.parameter_layouts.size();
  return summaries_.as<std::uint64_t>().subspan(parameter_count * communicator_.get_rank(),
                                                parameter_count);
}

}  // namespace shardline::zero
