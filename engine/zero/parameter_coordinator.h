#pragma once

#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "base/tensor_view.h"
#include "comm/device_mesh.h"
#include "engine/offload/tile_store.h"
#include "engine/zero/prefetch_predictor.h"
#include "engine/zero/unit_buffer_pool.h"

namespace shardline::zero {

class WeightChecksums;

// The operation that has modified the shards. kStep does not modify frozen shards.
enum class ShardChange : std::uint8_t { kNone, kStep, kCheckpointLoad };

// Unshards and reshards units, and keeps the unsharded weights consistent with their shards.
//
// Below stage 3 every unit is resident, and a shard is a range of it. At stage 3 the shard is in
// the tile store, and a unit has device memory only while it is acquired, prefetched, or aliased by
// a SharedTensor from get_weight(). This rank's partition of that memory is written back to the
// shard before the shard is next used.
//
// Each unit has its own completion events, so a forward pass can begin while later units are still
// being updated. The sequence of collectives depends only on the calls, never on a rank's aliases.
class ParameterCoordinator {
 public:
  ParameterCoordinator(const plan::Plan& plan, accelerator::Accelerator& accelerator,
                       ops::Kernels& kernels, offload::TileStore& tile_store,
                       WeightChecksums& weight_checksums, const comm::DeviceMesh& mesh,
                       Profiler& profiler);

  // Acquires `unit` with unspecified contents. Not a collective.
  void acquire_uninitialized(int unit);
  // Unshards and acquires `unit`, and prefetches the next units. Acquisitions are not counted: one
  // release() ends any number of them.
  void acquire(int unit, Purpose purpose);
  // Returns the purpose for which `unit` was acquired, or Purpose::kAccess if it was not acquired.
  Purpose release(int unit);
  // If `unit` is acquired for Purpose::kBackward, changes that to Purpose::kAccess and returns
  // true.
  bool end_unit_backward(int unit) {
    if (!is_acquired(unit) || units_[unit].purpose != Purpose::kBackward) return false;
    units_[unit].purpose = Purpose::kAccess;
    return true;
  }
  bool is_acquired(int unit) const { return units_[unit].state == State::kAcquired; }

  // Both require that the unit is acquired. broadcast_unit() broadcasts each bucket from rank 0 of
  // its process group.
  SharedTensor get_weight(int parameter) const;
  void broadcast_unit(int unit);

  // Copies this rank's `values` to the unsharded weight, if the unit has memory. This does not
  // count as a write, so at stage 3 the caller must set the shard to the same values.
  void initialize_parameter(int parameter, ConstTensorView values);

  // Updates the checksums to reflect the caller's writes. At stage 3 end_pass() does so too. If
  // `parameter` is set, only that parameter is read.
  void record_checksums(std::optional<int> parameter = {});

  // Makes the caller's next access to a resident unit wait for the device work on its shards.
  void order_after_device_reads();

  // Reshards prefetched units, and writes modified weights back to the shards.
  void end_pass();

  // Returns, by unit, whether it is unsharded on this rank, so that a ShardChange would leave stale
  // weights in its memory. Call it after end_pass().
  std::vector<std::uint8_t> get_unsharded_flags() const;
  // Call it after `change`. All-gathers each unit that is set in `unsharded_on_any_rank`, and waits
  // for those that the caller can access without acquire().
  void refresh_unsharded_units(std::span<const std::uint8_t> unsharded_on_any_rank,
                               ShardChange change);

  // Returns the number of units that occupy memory in addition to their shards.
  int count_unsharded_units() const { return static_cast<int>(allocated_units_.size()); }

 private:
  enum class State : std::uint8_t { kReleased, kCopyingShard, kGathering, kAcquired };

  struct PendingEvent {
    Stall cause;
    accelerator::Event event;
  };

  struct UnitState {
    State state = State::kReleased;
    Purpose purpose = Purpose::kAccess;
    UnitBuffer memory;
    bool maybe_dirty = false;  // Whether the caller may have written since the last write-back.
    bool is_stored = true;     // False from acquire_uninitialized() until the next write-back.
    std::vector<PendingEvent> pending_events;  // The caller's stream has not waited for these.
  };

  bool is_unsharded(int unit) const { return units_[unit].memory.buffer != nullptr; }
  std::byte* get_memory(int unit) const { return units_[unit].memory.buffer->get_bytes().data(); }
  ByteSpan get_bucket_bytes(const plan::Bucket& bucket) const;
  std::byte* get_shard_data(int bucket) const;
  void prefetch_units();
  void ensure_memory(int unit);
  void move_reuse_events(int unit);
  void start_shard_copy(int unit, ShardChange change = ShardChange::kNone);
  void start_all_gather(int unit, ShardChange change = ShardChange::kNone);
  void all_gather_bucket(const plan::Bucket& bucket, const std::string& label);
  void record_writes_since_prefetch(int unit);
  void order_after_caller(int unit);
  void order_after_host_reads(int unit);
  // Both order the caller's stream. On a GPU they block for events of host work.
  void order_caller_after_pending_events(int unit);
  void wait_for_unshard(int unit);
  void write_back_shard_if_modified(int unit);
  void store_changed_shards(int unit);
  bool would_shard_copy_block(int unit) const;
  void reshard_unit(int unit);

  const plan::Plan& plan_;
  accelerator::Accelerator& accelerator_;
  ops::Kernels& kernels_;
  offload::TileStore& tile_store_;
  WeightChecksums& weight_checksums_;
  const comm::DeviceMesh& mesh_;
  const comm::Communicator& communicator_;
  Profiler& profiler_;
  const Bytes reserved_unit_size_;  // See get_reserved_unit_size().
  UnitBufferPool buffer_pool_;
  PrefetchPredictor prefetch_predictor_;
  std::vector<UnitState> units_;
  std::set<int> allocated_units_;  // Units with memory from the pool.
  accelerator::Buffer all_gather_backup_;
};

}  // namespace shardline::zero
