#include <algorithm>
#include <functional>
#include <tuple>

#include "engine/plan/planner.h"
#include "ops/jobs.h"

namespace shardline::plan {
namespace {

constexpr Bytes kFirstBucketGroupSize = kMiB;

// Parameters that may share a bucket.
struct ParameterSequence {
  int unit;
  DType dtype;
  bool trainable;
  comm::GroupInfo group_info;
  std::vector<int> parameters;
};

ParameterLayout create_parameter_layout(const Plan& plan, const Parameter& parameter) {
  const comm::GroupInfo expert_group = plan.get_group_info(comm::ProcessGroupKind::kExpertParallel);
  ParameterLayout layout = {.local_shape = parameter.shape, .full_shape = parameter.shape};
  if (parameter.spread == Spread::kSplit) layout.local_shape[0] /= expert_group.world_size;
  if (parameter.spread == Spread::kLocal) {
    if (parameter.shape.empty()) layout.full_shape = {1};
    layout.full_shape[0] *= expert_group.world_size;
  }
  layout.numel = compute_numel(layout.local_shape);
  layout.full_offset = parameter.spread == Spread::kShared ? 0 : layout.numel * expert_group.rank;
  return layout;
}

// A sequence ends at a parameter of another unit. So the head of a model, whose gradient is
// computed first, shares no bucket with its embedding, whose gradient is computed last.
std::vector<ParameterSequence> build_sequences(const Plan& plan) {
  std::vector<ParameterSequence> sequences;
  std::ptrdiff_t unit_begin = 0;  // The first sequence of the current unit.
  for (int index = 0; index < std::ssize(plan.model.parameters); ++index) {
    const Parameter& parameter = plan.model.parameters[index];
    if (plan.parameter_layouts[index].numel == 0) continue;
    if (!sequences.empty() && sequences.back().unit != parameter.unit) {
      unit_begin = std::ssize(sequences);
    }

    const bool trainable = parameter.group.has_value();
    const comm::GroupInfo group_info = plan.get_group_info(parameter.get_process_group_kind());
    auto sequence = std::find_if(
        sequences.begin() + unit_begin, sequences.end(), [&](const ParameterSequence& candidate) {
          return candidate.dtype == parameter.dtype && candidate.trainable == trainable &&
                 candidate.group_info == group_info;
        });
    if (sequence == sequences.end()) {
      sequence =
          sequences.insert(sequence, {parameter.unit, parameter.dtype, trainable, group_info});
    }
    sequence->parameters.push_back(index);
  }
  return sequences;
}

// Returns the largest numel that fits in `size` and has an equal number of blocks for each rank, or
// one block for each rank if none fits.
Elements compute_bucket_capacity(const ParameterSequence& sequence, Bytes size) {
  const Elements numel_multiple = ops::kBlockNumel * sequence.group_info.world_size;
  return numel_multiple *
         std::max<Elements>(size / get_size_in_bytes(numel_multiple, sequence.dtype), 1);
}

// Removes and returns the trailing parameters of `sequence` that fit in `size`, and at least one.
ParameterSequence split_off_tail(const Plan& plan, ParameterSequence& sequence, Bytes size) {
  const auto get_padded_numel = [&](int index) {
    return round_up(plan.parameter_layouts[index].numel, ops::kBlockNumel);
  };
  auto begin = sequence.parameters.end() - 1;
  Elements available_numel = compute_bucket_capacity(sequence, size) - get_padded_numel(*begin);
  while (begin != sequence.parameters.begin() && get_padded_numel(begin[-1]) <= available_numel) {
    available_numel -= get_padded_numel(*--begin);
  }
  ParameterSequence tail = {sequence.unit,
                            sequence.dtype,
                            sequence.trainable,
                            sequence.group_info,
                            {begin, sequence.parameters.end()}};
  sequence.parameters.erase(begin, sequence.parameters.end());
  return tail;
}

// Splits `sequences` between parameters until each fits in `bucket_size` or is one parameter. It
// splits from the end, in backward order, and limits the sequence that is reduced first to
// kFirstBucketGroupSize, so that its reduction starts early.
std::vector<ParameterSequence> split_sequences(const Plan& plan,
                                               std::vector<ParameterSequence> sequences,
                                               Bytes bucket_size) {
  std::vector<ParameterSequence> split_results;
  for (ParameterSequence& sequence : sequences) {
    while (!sequence.parameters.empty()) {
      split_results.push_back(split_off_tail(plan, sequence, bucket_size));
    }
  }

  // A sequence's first parameter is the last to receive its gradient.
  const auto first_reduced =
      std::ranges::max_element(split_results, {}, [&](const ParameterSequence& sequence) {
        return std::tuple(sequence.trainable, plan.reduces_by_unit() ? sequence.unit : 0,
                          sequence.parameters[0]);
      });
  if (first_reduced != split_results.end() && first_reduced->trainable) {
    split_results.push_back(split_off_tail(plan, *first_reduced, kFirstBucketGroupSize));
    std::erase_if(split_results,
                  [](const ParameterSequence& sequence) { return sequence.parameters.empty(); });
  }
  std::ranges::sort(split_results, {},
                    [](const ParameterSequence& sequence) { return sequence.parameters[0]; });
  return split_results;
}

Bucket create_bucket(const Plan& plan, const ParameterSequence& sequence,
                     std::span<const Slice> slices, Range range) {
  Bucket bucket = {.unit = sequence.unit,
                   .offset = plan.units[sequence.unit].size,
                   .dtype = sequence.dtype,
                   .trainable = sequence.trainable,
                   .group_info = sequence.group_info,
                   .partition_numel = round_up(
                       ceil_div(range.numel, sequence.group_info.world_size), ops::kBlockNumel),
                   .slices = intersect_slices(slices, range)};
  bucket.numel = bucket.partition_numel * sequence.group_info.world_size;
  bucket.shard = plan.shards_optimizer_state ? bucket.get_partition(sequence.group_info.rank)
                                             : Range{0, bucket.numel};
  bucket.shard.numel =
      std::clamp<Elements>(range.numel - bucket.shard.offset, 0, bucket.shard.numel);
  bucket.shard_slices = intersect_slices(bucket.slices, bucket.shard);
  return bucket;
}

void add_bucket_group(Plan& plan, const ParameterSequence& sequence, Bytes bucket_size) {
  Unit& unit = plan.units[sequence.unit];
  BucketGroup bucket_group = {
      .unit = sequence.unit, .dtype = sequence.dtype, .group_info = sequence.group_info};
  std::vector<Slice> slices;
  Elements padded_numel = 0;
  for (const int index : sequence.parameters) {
    ParameterLayout& layout = plan.parameter_layouts[index];
    layout.offset = unit.size + get_size_in_bytes(padded_numel, sequence.dtype);
    slices.push_back({index, 0, padded_numel, layout.numel});
    padded_numel += round_up(layout.numel, ops::kBlockNumel);
    bucket_group.slices.push_back({index, 0, bucket_group.numel, layout.numel});
    bucket_group.numel += layout.numel;
  }

  // Only a sequence's last bucket is padded, so a parameter is contiguous across buckets.
  const Elements bucket_capacity = compute_bucket_capacity(sequence, bucket_size);
  for (Elements offset = 0; offset < padded_numel; offset += bucket_capacity) {
    const int bucket_index = static_cast<int>(plan.buckets.size());
    plan.buckets.push_back(create_bucket(
        plan, sequence, slices, {offset, std::min(bucket_capacity, padded_numel - offset)}));
    unit.size += get_size_in_bytes(plan.buckets.back().numel, sequence.dtype);
    unit.buckets.push_back(bucket_index);
    bucket_group.buckets.push_back(bucket_index);
    for (const int index : sequence.parameters) {
      plan.parameter_layouts[index].buckets.push_back(bucket_index);
    }
  }
  if (sequence.trainable) plan.bucket_groups.push_back(std::move(bucket_group));
}

}  // namespace

void compute_layout(Plan& plan, Bytes bucket_size) {
  for (const Parameter& parameter : plan.model.parameters) {
    plan.parameter_layouts.push_back(create_parameter_layout(plan, parameter));
  }
  plan.units.resize(plan.model.units.size());
  for (const ParameterSequence& sequence :
       split_sequences(plan, build_sequences(plan), bucket_size)) {
    add_bucket_group(plan, sequence, bucket_size);
  }

  std::ranges::reverse(plan.bucket_groups);
  if (plan.reduces_by_unit()) {
    std::ranges::stable_sort(plan.bucket_groups, std::greater(), &BucketGroup::unit);
  }
  for (int group_index = 0; group_index < std::ssize(plan.bucket_groups); ++group_index) {
    plan.units[plan.bucket_groups[group_index].unit].bucket_groups.push_back(group_index);
    for (const Slice& slice : plan.bucket_groups[group_index].slices) {
      plan.parameter_layouts[slice.parameter].bucket_group = group_index;
    }
  }
}

}  // namespace shardline::plan
