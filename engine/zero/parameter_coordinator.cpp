#include "engine/zero/parameter_coordinator.h"

#include <algorithm>

#include "base/error.h"
#include "engine/zero/cost.h"
#include "engine/zero/weight_checksums.h"
#include "ops/conversions.h"

namespace shardline::zero {

using accelerator::Event;
using ops::ChecksumEvent;
using plan::BufferKind;

ParameterCoordinator::ParameterCoordinator(const plan::Plan& plan,
                                           accelerator::Accelerator& accelerator,
                                           ops::Kernels& kernels, offload::TileStore& tile_store,
                                           WeightChecksums& weight_checksums,
                                           const comm::DeviceMesh& mesh, Profiler& profiler)
    : plan_(plan),
      accelerator_(accelerator),
      kernels_(kernels),
      tile_store_(tile_store),
      weight_checksums_(weight_checksums),
      mesh_(mesh),
      communicator_(mesh.get_world()),
      profiler_(profiler),
      reserved_unit_size_(get_reserved_unit_size(plan)),
      buffer_pool_(accelerator, plan.prefetch_depth + 2),  // Plus the root and current units.
      prefetch_predictor_(static_cast<int>(plan.units.size())),
      units_(plan.units.size()),
      all_gather_backup_(accelerator.allocate(get_all_gather_backup_size(plan))) {}

void ParameterCoordinator::acquire_uninitialized(int unit) {
  ensure_memory(unit);
  order_caller_after_pending_events(unit);
  units_[unit].state = State::kAcquired;
  units_[unit].is_stored = false;
  units_[unit].maybe_dirty = plan_.shards_weights;
}

void ParameterCoordinator::acquire(int unit, Purpose purpose) {
  UnitState& state = units_[unit];
  const bool is_new_access =
      purpose != Purpose::kAccess && !(is_acquired(unit) && state.purpose == purpose);
  record_writes_since_prefetch(unit);
  if (plan_.shards_weights && state.state == State::kReleased) start_shard_copy(unit);
  if (state.state == State::kCopyingShard) start_all_gather(unit);
  state.state = State::kAcquired;
  if (is_new_access) state.purpose = purpose;
  if (plan_.shards_weights && is_new_access) {
    prefetch_predictor_.record_access(unit, purpose);
    prefetch_units();
  }
  if (purpose == Purpose::kAccess) order_after_host_reads(unit);
  wait_for_unshard(unit);
}

Purpose ParameterCoordinator::release(int unit) {
  if (!is_acquired(unit)) return Purpose::kAccess;
  reshard_unit(unit);
  return std::exchange(units_[unit].purpose, Purpose::kAccess);
}

SharedTensor ParameterCoordinator::get_weight(int parameter) const {
  const Parameter& model_parameter = plan_.model.parameters[parameter];
  const plan::ParameterLayout& layout = plan_.parameter_layouts[parameter];
  const auto& buffer = units_[model_parameter.unit].memory.buffer;
  return {{buffer->get_bytes().data() + layout.offset.value(), layout.numel, model_parameter.dtype},
          buffer};
}

void ParameterCoordinator::broadcast_unit(int unit) {
  const std::string label =
      fmt::format("broadcasting the weights of unit '{}'", plan_.model.units[unit]);
  communicator_.verify_collective_order(label);
  order_after_host_reads(unit);
  order_caller_after_pending_events(unit);
  accelerator::Stream& stream = *communicator_.device.stream;
  stream.wait_event(accelerator_.get_current_stream().record_event());
  for (const int b : plan_.units[unit].buckets) {
    const plan::Bucket& bucket = plan_.buckets[b];
    mesh_[bucket.group_info.kind].device.group->broadcast(stream, label, get_bucket_bytes(bucket));
  }
  units_[unit].pending_events.push_back({Stall::kNetwork, stream.record_event()});
  order_caller_after_pending_events(unit);
  if (plan_.shards_weights) {
    weight_checksums_.record_unit(unit, get_memory(unit), ChecksumEvent::kBroadcast);
  }
}

void ParameterCoordinator::initialize_parameter(int parameter, ConstTensorView values) {
  const int unit = plan_.model.parameters[parameter].unit;
  weight_checksums_.reset_parameter(parameter);
  if (!is_unsharded(unit)) return;
  move_reuse_events(unit);
  order_caller_after_pending_events(unit);
  ops::ConversionBatch conversions;
  conversions.add(values, get_weight(parameter).values);
  conversions.enqueue(kernels_, accelerator_.get_current_stream());
  UnitState& state = units_[unit];
  if (state.maybe_dirty || is_acquired(unit) || state.memory.is_aliased()) {
    weight_checksums_.record_baselines(unit, get_memory(unit));
  }
  order_after_caller(unit);
}

void ParameterCoordinator::record_checksums(std::optional<int> parameter) {
  for (int unit = 0; unit < std::ssize(units_); ++unit) {
    if (parameter && plan_.model.parameters[*parameter].unit != unit) continue;
    if (!(plan_.shards_weights ? units_[unit].maybe_dirty : is_unsharded(unit))) continue;
    if (!weight_checksums_.needs_record(unit)) continue;
    order_caller_after_pending_events(unit);
    weight_checksums_.record_unit(unit, get_memory(unit), ChecksumEvent::kObservation, parameter);
  }
}

void ParameterCoordinator::end_pass() {
  prefetch_predictor_.end_pass();
  for (const int unit : std::set(allocated_units_)) {
    is_acquired(unit) ? write_back_shard_if_modified(unit) : reshard_unit(unit);
  }
}

std::vector<std::uint8_t> ParameterCoordinator::get_unsharded_flags() const {
  std::vector<std::uint8_t> flags(units_.size());
  for (int unit = 0; unit < std::ssize(units_); ++unit) flags[unit] = is_unsharded(unit) ? 1 : 0;
  return flags;
}

void ParameterCoordinator::refresh_unsharded_units(
    std::span<const std::uint8_t> unsharded_on_any_rank, ShardChange change) {
  change == ShardChange::kCheckpointLoad ? weight_checksums_.reset_all()
                                         : weight_checksums_.expire_baselines();
  std::vector<int> accessible_units;
  for (int unit = 0; unit < std::ssize(units_); ++unit) {
    if (unsharded_on_any_rank[unit] == 0) continue;
    UnitState& state = units_[unit];
    const State previous_state = state.state;
    const bool is_accessible = is_acquired(unit) || state.memory.is_aliased();
    // A write-back now would undo the update. If an alias was dropped after end_pass(), then
    // end_pass() has already written back its changes.
    state.maybe_dirty = false;
    start_shard_copy(unit, change);
    start_all_gather(unit, change);
    state.state = previous_state;
    is_accessible ? accessible_units.push_back(unit) : reshard_unit(unit);
  }
  for (const int unit : accessible_units) wait_for_unshard(unit);
}

ByteSpan ParameterCoordinator::get_bucket_bytes(const plan::Bucket& bucket) const {
  return subspan(units_[bucket.unit].memory.buffer->get_bytes(), bucket.offset,
                 get_size_in_bytes(bucket.numel, bucket.dtype));
}

std::byte* ParameterCoordinator::get_shard_data(int bucket) const {
  const plan::Bucket& layout = plan_.buckets[bucket];
  return get_bucket_bytes(layout).data() +
         get_size_in_bytes(layout.shard.offset, layout.dtype).value();
}

// Only the next unit is all-gathered, because a collective that waits for a disk read would block
// the communication stream.
void ParameterCoordinator::prefetch_units() {
  const std::vector<int> predicted_units =
      prefetch_predictor_.predict_next_units(plan_.prefetch_depth);
  for (const int unit : std::set(allocated_units_)) {
    const bool is_evictable =
        units_[unit].state != State::kReleased || !units_[unit].memory.is_aliased();
    if (!is_acquired(unit) && is_evictable && std::ranges::count(predicted_units, unit) == 0) {
      reshard_unit(unit);
    }
  }
  for (const int unit : predicted_units) {
    if (unit == predicted_units[0]) record_writes_since_prefetch(unit);
    // Blocking for a later unit's update would delay the current unit. Only a collective requires
    // it, because all ranks must enqueue that at the same point.
    const bool needs_all_gather = unit == predicted_units[0] && communicator_.get_world_size() > 1;
    if (units_[unit].state == State::kReleased &&
        (needs_all_gather || !would_shard_copy_block(unit))) {
      start_shard_copy(unit);
    }
    if (units_[unit].state == State::kCopyingShard && unit == predicted_units[0])
      start_all_gather(unit);
    // The caller may write through an alias at any time.
    if (units_[unit].memory.is_aliased()) wait_for_unshard(unit);
  }
}

// Postcondition: UnitState::pending_events covers all incomplete work on the unit's memory.
void ParameterCoordinator::ensure_memory(int unit) {
  UnitState& state = units_[unit];
  if (!is_unsharded(unit)) {
    // A small unit reuses the buffer of a large one, if the footprint has already reserved that.
    const Bytes size = plan_.units[unit].size;
    state.memory = buffer_pool_.acquire_buffer(size, std::max(size * 2, reserved_unit_size_));
    if (plan_.shards_weights) {
      allocated_units_.insert(unit);
    } else {
      for (const int b : plan_.units[unit].buckets) {
        tile_store_.attach_buffer(b, BufferKind::kWeight, get_shard_data(b));
      }
    }
  }
  move_reuse_events(unit);
}

void ParameterCoordinator::move_reuse_events(int unit) {
  UnitState& state = units_[unit];
  for (const Event& event : std::exchange(state.memory.reuse_events, {})) {
    state.pending_events.push_back({Stall::kNetwork, event});
  }
}

void ParameterCoordinator::start_shard_copy(int unit, ShardChange change) {
  UnitState& state = units_[unit];
  write_back_shard_if_modified(unit);
  ensure_memory(unit);
  if (state.maybe_dirty) order_after_caller(unit);
  state.state = State::kCopyingShard;

  // Below stage 3 the update is already ordered after these events.
  if (!plan_.shards_weights) state.pending_events.clear();
  order_after_host_reads(unit);
  std::vector<Event> dependencies;
  for (const PendingEvent& pending : state.pending_events) dependencies.push_back(pending.event);
  const Event memory_free_event =
      plan_.shards_weights ? tile_store_.join_events(dependencies) : Event();

  for (const int b : plan_.units[unit].buckets) {
    const plan::Bucket& bucket = plan_.buckets[b];
    if (change == ShardChange::kStep && !bucket.trainable) continue;
    state.pending_events.push_back(
        {Stall::kUpdate, tile_store_.get_last_use(b, BufferKind::kWeight)});
    if (!plan_.shards_weights) continue;
    // On a GPU, load_range() blocks until a CPU update of the shard has completed.
    const auto stall = profiler_.start_stall(Stall::kUpdate, plan_.model.units[unit]);
    state.pending_events.push_back(
        {bucket.get_stall_cause(BufferKind::kWeight),
         tile_store_.load_range(b, BufferKind::kWeight, {0, bucket.shard.numel}, get_shard_data(b),
                                memory_free_event)});
  }
}

void ParameterCoordinator::start_all_gather(int unit, ShardChange change) {
  UnitState& state = units_[unit];
  state.state = State::kGathering;
  weight_checksums_.increment_all_gather_count(unit);
  // Without an all-gather, avoid the stream waits below: a GPU stream can wait for a host update
  // only by blocking this thread.
  if (!plan_.shards_optimizer_state || communicator_.get_world_size() == 1) return;

  const std::string label = fmt::format("gathering unit '{}'", plan_.model.units[unit]);
  // The collective order has already been verified for a step or a load.
  if (change == ShardChange::kNone) {
    const auto stall = profiler_.start_stall(Stall::kNetwork, plan_.model.units[unit]);
    communicator_.verify_collective_order(label);
  }
  accelerator::Stream& stream = *communicator_.device.stream;
  for (const PendingEvent& pending : state.pending_events) stream.wait_event(pending.event);
  for (const int b : plan_.units[unit].buckets) {
    const plan::Bucket& bucket = plan_.buckets[b];
    if (change == ShardChange::kStep && !bucket.trainable) continue;
    all_gather_bucket(bucket, label);
  }
  state.pending_events.push_back({Stall::kNetwork, stream.record_event()});
}

// At stages 1 and 2, if the device has skipped a step because of a replica mismatch, the all-gather
// must not mix the replicas. A collective cannot be conditional on a value in device memory, so in
// that case the bucket is restored from a backup.
void ParameterCoordinator::all_gather_bucket(const plan::Bucket& bucket, const std::string& label) {
  accelerator::Stream& stream = *communicator_.device.stream;
  const ByteSpan bytes = get_bucket_bytes(bucket);
  const bool* mismatch = weight_checksums_.get_unchecked_mismatch();
  const bool needs_backup =
      mismatch != nullptr && !plan_.shards_weights && bucket.group_info.world_size > 1;
  const ByteSpan backup = all_gather_backup_.get_bytes();
  if (needs_backup) {
    SHARDLINE_CHECK(backup.size() >= bytes.size());
    kernels_.copy_if(stream, {mismatch}, {bytes.data(), backup.first(bytes.size())});
  }
  mesh_[bucket.group_info.kind].device.group->all_gather(stream, label, bytes);
  if (needs_backup) kernels_.copy_if(stream, {mismatch}, {backup.data(), bytes});
}

// The caller may have written through an alias since a prefetch loaded the shard. The all-gather
// would overwrite that write, so its checksums are recorded first.
void ParameterCoordinator::record_writes_since_prefetch(int unit) {
  if (units_[unit].state != State::kCopyingShard || !units_[unit].maybe_dirty) return;
  order_caller_after_pending_events(unit);
  weight_checksums_.record_unit(unit, get_memory(unit), ChecksumEvent::kObservation);
  order_after_caller(unit);
}

// The next load or all-gather of the unit waits for the work that is now on the caller's stream.
void ParameterCoordinator::order_after_caller(int unit) {
  units_[unit].pending_events.push_back(
      {Stall::kNetwork, accelerator_.get_current_stream().record_event()});
}

// Below stage 3 a shard is part of the unit, so the caller's writes must follow a save's reads.
void ParameterCoordinator::order_after_host_reads(int unit) {
  if (plan_.shards_weights) return;
  for (const int b : plan_.units[unit].buckets) {
    const Event& read_event = tile_store_.get_last_read(b, BufferKind::kWeight);
    if (!read_event.is_done()) units_[unit].pending_events.push_back({Stall::kDisk, read_event});
  }
}

void ParameterCoordinator::order_after_device_reads() {
  if (plan_.shards_weights) return;
  for (int unit = 0; unit < std::ssize(units_); ++unit) {
    for (const int b : plan_.units[unit].buckets) {
      units_[unit].pending_events.push_back(
          {Stall::kUpdate, tile_store_.get_last_use(b, BufferKind::kWeight)});
    }
    if (is_acquired(unit) || units_[unit].memory.is_aliased())
      order_caller_after_pending_events(unit);
  }
}

void ParameterCoordinator::order_caller_after_pending_events(int unit) {
  for (const auto& [cause, event] : std::exchange(units_[unit].pending_events, {})) {
    const auto stall = profiler_.start_stall(cause, plan_.model.units[unit]);
    accelerator_.get_current_stream().wait_event(event);
  }
}

// After this call the caller may read and write `unit`.
void ParameterCoordinator::wait_for_unshard(int unit) {
  order_caller_after_pending_events(unit);
  units_[unit].maybe_dirty = plan_.shards_weights;
  weight_checksums_.record_baselines(unit, get_memory(unit));
}

void ParameterCoordinator::write_back_shard_if_modified(int unit) {
  UnitState& state = units_[unit];
  if (!state.maybe_dirty) return;
  state.maybe_dirty = is_acquired(unit) || state.memory.is_aliased();

  order_caller_after_pending_events(unit);
  weight_checksums_.record_unit(unit, get_memory(unit), ChecksumEvent::kWriteBack);
  store_changed_shards(unit);
  // The caller could otherwise write while the shard is being copied.
  if (state.maybe_dirty) {
    move_reuse_events(unit);
    order_caller_after_pending_events(unit);
  }
}

// Where possible the device decides whether a shard has changed, so that the host does not wait for
// the checksums.
void ParameterCoordinator::store_changed_shards(int unit) {
  UnitState& state = units_[unit];
  accelerator::Stream& stream = accelerator_.get_current_stream();
  const bool is_stored = std::exchange(state.is_stored, true);
  std::vector<int> changed_buckets;
  std::vector<int> undecided_buckets;
  for (const int b : plan_.units[unit].buckets) {
    const std::optional<ops::CopyCondition> condition = weight_checksums_.get_store_condition(b);
    if (!condition || !is_stored) {
      changed_buckets.push_back(b);
    } else if (tile_store_.can_store_conditionally(b, BufferKind::kWeight)) {
      tile_store_.store_shard_if(stream, *condition, b, BufferKind::kWeight, get_shard_data(b));
    } else {
      undecided_buckets.push_back(b);
    }
  }
  std::ranges::copy(weight_checksums_.select_changed_buckets(unit, std::move(undecided_buckets)),
                    std::back_inserter(changed_buckets));

  const Event written_event = stream.record_event();
  state.memory.reuse_events.push_back(written_event);
  for (const int b : changed_buckets) {
    state.memory.reuse_events.push_back(
        tile_store_.store_shard(b, BufferKind::kWeight, get_shard_data(b), written_event));
  }
}

bool ParameterCoordinator::would_shard_copy_block(int unit) const {
  return std::ranges::any_of(plan_.units[unit].buckets, [&](int b) {
    return tile_store_.would_load_block(b, BufferKind::kWeight);
  });
}

void ParameterCoordinator::reshard_unit(int unit) {
  UnitState& state = units_[unit];
  state.state = State::kReleased;
  if (!plan_.shards_weights) return;
  write_back_shard_if_modified(unit);
  if (state.maybe_dirty) return;
  for (const PendingEvent& pending : std::exchange(state.pending_events, {})) {
    state.memory.reuse_events.push_back(pending.event);
  }
  buffer_pool_.release_buffer(std::exchange(state.memory, {}));
  allocated_units_.erase(unit);
}

}  // namespace shardline::zero
