#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "accelerator/accelerator.h"
#include "base/profiler.h"
#include "engine/plan/plan.h"
#include "engine/swap/buffer_pool.h"
#include "engine/swap/io_queue.h"

namespace shardline::offload {

using accelerator::Event;
using plan::BufferKind;
using plan::BufferKindSet;
using plan::PerBufferKind;

// The location of one buffer of one tile.
struct TileLocation {
  enum class Kind : std::uint8_t { kHost, kDevice, kFile };

  Kind kind = Kind::kHost;
  Bytes size;
  std::byte* data = nullptr;
  const swap::SwapFile* file = nullptr;
  Bytes offset;
  // For Kind::kDevice: RAM that a task uses instead of a staging buffer, and that keeps its
  // contents afterwards.
  std::byte* host_copy = nullptr;
};

// The buffers that a task reads (`loads`) and writes (`stores`). If a buffer is stored but not
// loaded, the elements that the task does not write become unspecified, or are those of its
// TileLocation::host_copy.
struct BufferAccess {
  BufferKindSet loads;
  BufferKindSet stores;
  BufferKindSet reserves;  // Buffers that need an address even if neither loaded nor stored.

  bool uses_buffer(BufferKind kind) const { return (loads | stores | reserves).contains(kind); }
};

using BufferAddresses = PerBufferKind<std::byte*>;

// Returns the addresses of `slice`, given the `addresses` of the shard or tile that its offset
// refers to.
inline BufferAddresses get_slice_addresses(const plan::Bucket& bucket, const plan::Slice& slice,
                                           BufferAddresses addresses) {
  for (const BufferKind kind : plan::kBufferKinds) {
    if (addresses[kind] != nullptr) {
      addresses[kind] += bucket.get_buffer_size(kind, slice.offset).value();
    }
  }
  return addresses;
}

struct TileTask {
  std::pair<int, Elements> tile_id;  // The bucket, and the offset in its shard.
  PerBufferKind<TileLocation> locations;
  BufferAccess access;
  std::function<void(const BufferAddresses&)> work;
};

// Bytes copied between host and device memory. Not counted if the device shares host memory.
struct BusTraffic {
  std::atomic<std::int64_t> to_device = 0;
  std::atomic<std::int64_t> from_device = 0;
};

// Runs host work on tiles, in order. While one tile is processed, later tiles are loaded and
// earlier tiles are stored, up to the number of staging buffers. Buffers in host memory are
// accessed in place.
//
// Tasks in flight must not share a buffer of a tile; separate them with wait_event(). Failures and
// the destructor behave as in accelerator::Stream.
class Pipeline {
 public:
  struct Context {
    accelerator::Accelerator& accelerator;
    swap::IoQueue* io_queue;  // May be null if no buffer is in a file.
    Profiler& profiler;
    BusTraffic& traffic;
  };

  // Returns the task for `index`, or nullopt to skip it.
  using TaskFactory = std::function<std::optional<TileTask>(std::int64_t index)>;

  // `work_done` completes after the work of all tasks in a batch, and `store_done` after their
  // buffers have been written back.
  struct BatchEvents {
    Event work_done;
    Event store_done;
  };

  Pipeline(std::string name, const Context& context, plan::StagingLayout staging);
  ~Pipeline() { drain(); }

  void wait_event(const Event& event) { load_stream_->wait_event(event); }

  // Calls `create_task` for each index below `task_count` on the load thread, as earlier tasks
  // complete, so memory use does not depend on `task_count`.
  BatchEvents submit_batch(std::int64_t task_count, TaskFactory create_task);

  // Loads `task.access.loads` for the task that is expected next, after those already prefetched.
  // `task` has no work yet, but its access must include every buffer that the actual task will use.
  // The loaded buffers must not change until that task starts. An unexpected task discards all
  // prefetched ones. Returns false, and does nothing, if all staging buffers are in use.
  bool prefetch_task(TileTask task);
  void end_prefetch();

  // Copies between device memory and a staging buffer, and waits for completion. Call it only from
  // a task's work.
  void copy_blocking(ConstByteSpan source, ByteSpan destination);

  void synchronize() { store_event_stream_->synchronize(); }
  void drain() noexcept;

 private:
  struct PendingTask;

  void start_task(TileTask task);
  void load_task(PendingTask& pending_task, TileTask task);
  void assign_addresses(PendingTask& pending_task);
  void start_transfers(PendingTask& pending_task, BufferKindSet kinds, swap::Direction direction);

  std::string name_;
  Context context_;
  std::size_t buffer_count_;
  swap::BufferPool buffer_pool_;
  std::unique_ptr<accelerator::Stream> device_to_host_stream_;  // Fed by the load thread.
  std::unique_ptr<accelerator::Stream> work_copy_stream_;       // Fed by the work thread.
  std::unique_ptr<accelerator::Stream> store_stream_;           // Fed by the load thread.
  std::unique_ptr<accelerator::Stream> work_stream_;            // Fed by the load thread.
  std::unique_ptr<accelerator::Stream> load_stream_;
  // These provide a batch's events before the load thread has reached the batch.
  std::unique_ptr<accelerator::Stream> work_event_stream_;
  std::unique_ptr<accelerator::Stream> store_event_stream_;
  std::size_t prefetch_count_ = 0;

  // Accessed only by the load thread.
  std::deque<std::shared_ptr<PendingTask>> prefetched_tasks_;
  std::deque<Event> in_flight_events_;
};

}  // namespace shardline::offload
