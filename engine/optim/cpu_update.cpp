#include "engine/optim/cpu_update.h"

#include <algorithm>

#include "engine/optim/adam.h"

namespace shardline::optim {
namespace {

using plan::BufferKindSet;

constexpr BufferKindSet kSlotKinds =
    plan::kOptimizerStateKinds - BufferKindSet{plan::BufferKind::kMaster};

BufferKindSet get_update_kinds(const plan::Bucket& bucket) {
  return add_log_kinds(bucket, kUpdateInputs | plan::kOptimizerStateKinds);
}

}  // namespace

CpuUpdate::CpuUpdate(const plan::Plan& plan, offload::TileStore& tile_store,
                     GradientLog& gradient_log, const ops::cpu::ThreadPool& thread_pool)
    : plan_(plan),
      tile_store_(tile_store),
      gradient_log_(gradient_log),
      thread_pool_(thread_pool),
      is_host_copy_current_(plan.buckets.size()) {}

accelerator::Event CpuUpdate::update_shard(int bucket,
                                           const std::shared_ptr<const UpdateStep>& step) {
  const plan::Bucket& bucket_plan = plan_.buckets[bucket];
  const bool skips_download = is_host_copy_current_[bucket];
  // An inactive parameter keeps its checksum baseline. If it was written and is later restored, no
  // write is detected, and the copy would keep the written values.
  const auto is_active = [&](const plan::Slice& slice) {
    return step->scalars[slice.parameter].is_active;
  };
  if (bucket_plan.get_host_copy_kind() &&
      std::ranges::all_of(bucket_plan.shard_slices, is_active)) {
    is_host_copy_current_[bucket] = true;
  }

  const auto create_task = [=, this, &bucket_plan](Range tile) -> std::optional<offload::TileTask> {
    auto access = step->get_buffer_access(plan::intersect_slices(bucket_plan.shard_slices, tile));
    if (!access) return std::nullopt;
    if (skips_download) access->loads = access->loads - BufferKindSet{plan::BufferKind::kWeight};
    return create_tile_task(bucket, tile, *access, step);
  };
  return tile_store_.run_on_host(bucket, get_update_kinds(bucket_plan), create_task,
                                 /*allows_untiled_host_copy=*/true);
}

void CpuUpdate::flush_log(int bucket) {
  if (!plan_.buckets[bucket].uses_gradient_log()) return;
  const auto create_task = [=, this](Range tile) -> std::optional<offload::TileTask> {
    const GradientLog::Entries entries = gradient_log_.get_entries(bucket, tile);
    if (entries.empty()) return std::nullopt;
    gradient_log_.clear_entries(bucket, tile);
    return offload::TileTask{
        .access = {.loads = kSlotKinds | get_log_kinds(entries.size()), .stores = kSlotKinds},
        .work = [=, this](const offload::BufferAddresses& addresses) {
          replay_log(bucket, tile, addresses, entries);
        }};
  };
  tile_store_.run_on_host(bucket, add_log_kinds(plan_.buckets[bucket], kSlotKinds), create_task);
}

offload::TileTask CpuUpdate::create_tile_task(int bucket, Range tile, offload::BufferAccess access,
                                              const std::shared_ptr<const UpdateStep>& step) {
  const GradientLog::Entries entries = gradient_log_.get_entries(bucket, tile);
  const bool appends_to_log = gradient_log_.try_append(bucket, tile, step);
  access.loads = access.loads | get_log_kinds(entries.size());
  if (appends_to_log) {
    access.stores =
        (access.stores - kSlotKinds) | BufferKindSet{plan::kGradientLogKinds[entries.size()]};
    access.reserves = kSlotKinds;
  }
  return {.access = access, .work = [=, this](const offload::BufferAddresses& addresses) {
            apply_updates(plan_.buckets[bucket], tile, addresses, entries, step.get(),
                          appends_to_log);
          }};
}

void CpuUpdate::prefetch_state(std::span<const int> buckets) {
  if (std::exchange(is_prefetching_, true)) return;
  for (const int bucket : buckets) {
    if (plan_.buckets[bucket].get_state_tier() == Tier::kDevice) continue;
    if (!tile_store_.prefetch_tiles(bucket, get_update_kinds(plan_.buckets[bucket]),
                                    plan::kOptimizerStateKinds))
      return;
  }
}

void CpuUpdate::end_prefetch() {
  tile_store_.end_prefetch();
  is_prefetching_ = false;
}

void CpuUpdate::replay_log(int bucket, Range tile, const offload::BufferAddresses& addresses,
                           const GradientLog::Entries& entries) const {
  apply_updates(plan_.buckets[bucket], tile, addresses, entries, nullptr, /*appends_to_log=*/false);
}

void CpuUpdate::apply_updates(const plan::Bucket& bucket, Range tile,
                              const offload::BufferAddresses& addresses,
                              const GradientLog::Entries& entries, const UpdateStep* step,
                              bool appends_to_log) const {
  static constexpr ops::AdamScalars kInactiveScalars;
  const UpdateStep& latest_step = step != nullptr ? *step : *entries.back();
  std::vector<ops::LoggedAdamJob> jobs;
  for (const plan::Slice& slice : plan::intersect_slices(bucket.shard_slices, tile)) {
    const offload::BufferAddresses slice_addresses =
        offload::get_slice_addresses(bucket, slice, addresses);
    ops::LoggedAdamJob job = {create_adam_job(
        bucket, slice, slice_addresses, latest_step.scalars.data(), &latest_step.grad_norm_result)};
    if (step == nullptr) job.scalars = &kInactiveScalars;
    for (std::size_t i = 0; i < entries.size(); ++i) {
      job.log[i] = {slice_addresses[plan::kGradientLogKinds[i]],
                    &entries[i]->scalars[slice.parameter],
                    entries[i]->grad_norm_result.gradient_scale};
    }
    if (appends_to_log)
      job.log_destination = slice_addresses[plan::kGradientLogKinds[entries.size()]];
    jobs.push_back(job);
  }
  thread_pool_.run(jobs);
}

}  // namespace shardline::optim
