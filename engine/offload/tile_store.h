#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "engine/offload/cost.h"
#include "engine/offload/pipeline.h"
#include "engine/offload/storage.h"
#include "ops/kernels.h"

namespace shardline::offload {

// Stores every buffer of this rank's shards, on any tier. Callers specify work and the buffers that
// it accesses, and the store transfers those buffers to the processor that runs it, and back.
//
// Order:   calls enqueue. Each starts after its `ready_event` and after all earlier calls on the
//          same buffers of the same bucket, except that reads do not wait for read_on_host(). A GPU
//          stream cannot wait for a host event, so there load_range(), store_shard() and
//          run_on_device() block until earlier host work on their buffers has completed.
// Failure: an error is reported through the events of the call, and of later calls on its buffers.
// Threads: one at a time.
class TileStore {
 public:
  // Returns a task with its access and its work set, or nullopt to skip `tile`. It is called later,
  // on another thread.
  using TaskFactory = std::function<std::optional<TileTask>(Range tile)>;
  using DeviceWork = std::function<void(accelerator::Stream&, std::span<const BufferAddresses>)>;

  struct Context {
    accelerator::Accelerator& accelerator;
    ops::Kernels& kernels;
    Profiler& profiler;
  };

  // A non-null `backend` overrides `config.io`.
  TileStore(const plan::Plan& plan, const Context& context, const config::Offload& config,
            std::shared_ptr<swap::IoBackend> backend = nullptr);
  ~TileStore() { drain(); }

  // See Storage::attach_buffer(). External access to that memory must be ordered with
  // get_last_use().
  void attach_buffer(int bucket_index, BufferKind kind, std::byte* shard) {
    storage_.attach_buffer(bucket_index, kind, shard);
  }
  // Frees the scratch buffers, whose sizes depend on Bucket::cached_kinds. It must follow
  // synchronize().
  void free_scratch_buffers() { scratch_buffers_ = {}; }
  // Allocates those of `kind` now, rather than on first use.
  void allocate_scratch_buffers(BufferKind kind);

  // Runs `work` on the device over entire shards. `bucket_indices` may have several entries only if
  // the device can access all their buffers. The returned event completes after `work`, and does
  // not cover the write-back.
  Event run_on_device(std::span<const int> bucket_indices, BufferAccess access,
                      const Event& ready_event, const DeviceWork& work);

  // Runs host work on a subset of `kinds`, tile by tile. If no buffer needs staging, the shard is
  // one tile. With `allows_untiled_host_copy`, a host copy of the weights does not count as
  // staging, which saves a parallel loop and a copy for each tile. There is no `ready_event`: the
  // caller must wait for its dependencies first. The returned event completes after the work.
  Event run_on_host(int bucket_index, BufferKindSet kinds, TaskFactory create_task,
                    bool allows_untiled_host_copy = false);
  // Like run_on_host(), for tasks that store nothing.
  Event read_on_host(int bucket_index, BufferKindSet kinds, TaskFactory create_task);
  // Call it before a run_on_host() that writes `kinds`. Allocates the buffers that are allocated on
  // first use, and takes their page faults on the calling thread.
  void prefault_buffers(int bucket_index, BufferKindSet kinds);

  // Starts to read `loads` for an expected run_on_host() on `kinds`. Prefetches must be in the
  // order of those calls. Returns false once the staging buffers are full.
  bool prefetch_tiles(int bucket_index, BufferKindSet kinds, BufferKindSet loads);
  // Discards the prefetched tiles that have not been used.
  void end_prefetch() { update_pipeline_.end_prefetch(); }

  // Both copy between the buffer `kind` and device or pinned memory. A store covers the entire
  // shard.
  Event load_range(int bucket_index, BufferKind kind, Range range, std::byte* destination,
                   const Event& ready_event);
  Event store_shard(int bucket_index, BufferKind kind, const std::byte* source,
                    const Event& ready_event);

  // Whether store_shard_if() supports the buffer now.
  bool can_store_conditionally(int bucket_index, BufferKind kind) const;
  // Like store_shard(), but a kernel on `stream` copies only if `condition` holds. So the host need
  // not wait for the condition. get_traffic() does not count it.
  void store_shard_if(accelerator::Stream& stream, ops::CopyCondition condition, int bucket_index,
                      BufferKind kind, const std::byte* source);

  // Whether load_range() would block now.
  bool would_load_block(int bucket_index, BufferKind kind) const;

  // Returns an event that completes after all `events`, for use as a `ready_event`.
  Event join_events(const std::vector<Event>& events);

  const Event& get_last_use(int bucket_index, BufferKind kind) const {
    return last_use_[bucket_index][kind];
  }
  // Returns the event of a read_on_host() that get_last_use() does not cover. A writer must wait
  // for both.
  const Event& get_last_read(int bucket_index, BufferKind kind) const {
    return last_read_[bucket_index][kind];
  }

  // Throws if any transfer has failed, including one that no caller has waited for.
  void check_io_errors() const {
    if (io_queue_) io_queue_->throw_if_failed();
  }
  void synchronize();
  void drain() noexcept;

  const Storage& get_storage() const { return storage_; }
  const swap::IoQueue* get_io_queue() const { return io_queue_.get(); }  // Null without swap files.
  const BusTraffic& get_traffic() const { return traffic_; }

 private:
  // A temporary copy in device memory of a buffer that the device cannot access.
  struct ScratchBuffer {
    accelerator::Buffer memory;
    Event free_event;
  };

  Pipeline::BatchEvents submit_host_tasks(int bucket_index, BufferKindSet kinds,
                                          TaskFactory create_task, bool is_tiled);
  void wait_for_last_read(auto& stream, int bucket_index, BufferKind kind);
  ScratchBuffer& acquire_scratch(BufferKind kind);
  bool needs_staging(int bucket_index, BufferKindSet kinds) const;
  void set_task_locations(TileTask& task, int bucket_index, Range tile);
  Event transfer_range(int bucket_index, BufferKind kind, Range range, std::byte* external_data,
                       swap::Direction direction, const Event& ready_event,
                       accelerator::Stream& stream);

  const plan::Plan& plan_;
  accelerator::Accelerator& accelerator_;
  ops::Kernels& kernels_;
  Storage storage_;
  std::unique_ptr<swap::IoQueue> io_queue_;
  BusTraffic traffic_;
  std::vector<PerBufferKind<Event>> last_use_;
  std::vector<PerBufferKind<Event>> last_read_;
  std::vector<PerBufferKind<Event>> last_host_write_;
  PerBufferKind<std::array<ScratchBuffer, kScratchBufferCount>> scratch_buffers_;

  std::unique_ptr<accelerator::Stream> kernel_stream_;
  std::unique_ptr<accelerator::Stream> to_device_stream_;
  std::unique_ptr<accelerator::Stream> from_device_stream_;
  // Loads scratch buffers, so that those loads do not delay the weights of the next forward pass.
  std::unique_ptr<accelerator::Stream> scratch_stream_;
  Pipeline update_pipeline_;
  Pipeline fetch_pipeline_;
  Pipeline spill_pipeline_;
};

}  // namespace shardline::offload
