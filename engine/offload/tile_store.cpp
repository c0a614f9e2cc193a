#include "engine/offload/tile_store.h"

#include <algorithm>

#include "accelerator/cpu/memory.h"
#include "base/error.h"
#include "engine/offload/cost.h"

namespace shardline::offload {
namespace {

using swap::Direction;

std::span<const std::filesystem::path> get_swap_directories(const config::Offload& config) {
  if (!config.uses_tier(Tier::kNvme)) return {};
  return config.paths;
}

std::unique_ptr<swap::IoQueue> create_io_queue(const Storage& storage, IoBackendKind backend_kind,
                                               std::shared_ptr<swap::IoBackend> backend) {
  if (!storage.has_files()) return nullptr;
  return std::make_unique<swap::IoQueue>(backend ? std::move(backend)
                                                 : swap::create_backend(backend_kind));
}

}  // namespace

TileStore::TileStore(const plan::Plan& plan, const Context& context, const config::Offload& config,
                     std::shared_ptr<swap::IoBackend> backend)
    : plan_(plan),
      accelerator_(context.accelerator),
      kernels_(context.kernels),
      storage_(plan, accelerator_, get_swap_directories(config)),
      io_queue_(create_io_queue(storage_, config.io, std::move(backend))),
      last_use_(plan.buckets.size()),
      last_read_(plan.buckets.size()),
      last_host_write_(plan.buckets.size()),
      kernel_stream_(accelerator_.create_stream("kernels")),
      to_device_stream_(accelerator_.create_stream("to-device")),
      from_device_stream_(accelerator_.create_stream("from-device")),
      scratch_stream_(accelerator_.create_stream("scratch")),
      update_pipeline_("update", {accelerator_, io_queue_.get(), context.profiler, traffic_},
                       plan.update_staging),
      fetch_pipeline_("fetch", {accelerator_, io_queue_.get(), context.profiler, traffic_},
                      plan.transfer_staging),
      spill_pipeline_("spill", {accelerator_, io_queue_.get(), context.profiler, traffic_},
                      plan.transfer_staging) {}

// `stream` is a Stream or a Pipeline. The caller must then record its own work on it in
// `last_use_`.
void TileStore::wait_for_last_read(auto& stream, int bucket_index, BufferKind kind) {
  Event& last_read = last_read_[bucket_index][kind];
  if (last_read.get_state() != nullptr) stream.wait_event(std::exchange(last_read, {}));
}

Event TileStore::run_on_device(std::span<const int> bucket_indices, BufferAccess access,
                               const Event& ready_event, const DeviceWork& work) {
  std::vector<BufferAddresses> addresses(bucket_indices.size());
  PerBufferKind<ScratchBuffer*> scratch;
  kernel_stream_->wait_event(ready_event);
  for (std::size_t i = 0; i < bucket_indices.size(); ++i) {
    const plan::Bucket& bucket = plan_.buckets[bucket_indices[i]];
    const Range shard = {0, bucket.shard.numel};
    for (const BufferKind kind : plan::kBufferKinds) {
      if (!access.uses_buffer(kind) || bucket.get_buffer_size(kind, shard.numel) == Bytes()) {
        continue;
      }
      std::byte*& address = addresses[i][kind];
      Event buffer_event = get_last_use(bucket_indices[i], kind);
      if (plan_.is_device_accessible(bucket.get_tier(kind))) {
        address = storage_.locate_tile(bucket_indices[i], kind, shard).data;
        if (access.stores.contains(kind)) {
          wait_for_last_read(*kernel_stream_, bucket_indices[i], kind);
        }
      } else {
        SHARDLINE_CHECK(bucket_indices.size() == 1);
        scratch[kind] = &acquire_scratch(kind);
        address = scratch[kind]->memory.get_bytes().data();
        buffer_event = scratch[kind]->free_event;
        if (access.loads.contains(kind)) {
          buffer_event = transfer_range(bucket_indices[i], kind, shard, address, Direction::kRead,
                                        buffer_event, *scratch_stream_);
        }
      }
      kernel_stream_->wait_event(buffer_event);
    }
  }

  work(*kernel_stream_, addresses);
  Event done_event = kernel_stream_->record_event();

  for (std::size_t i = 0; i < bucket_indices.size(); ++i) {
    for (const BufferKind kind : plan::kBufferKinds) {
      if (scratch[kind] != nullptr) {
        scratch[kind]->free_event =
            access.stores.contains(kind)
                ? store_shard(bucket_indices[i], kind, addresses[i][kind], done_event)
                : done_event;
      } else if (addresses[i][kind] != nullptr) {
        last_use_[bucket_indices[i]][kind] = done_event;
      }
    }
  }
  return done_event;
}

Event TileStore::run_on_host(int bucket_index, BufferKindSet kinds, TaskFactory create_task,
                             bool allows_untiled_host_copy) {
  const bool uses_host_copy =
      allows_untiled_host_copy && plan_.buckets[bucket_index].get_host_copy_kind();
  const bool is_tiled = needs_staging(
      bucket_index, uses_host_copy ? kinds - BufferKindSet{BufferKind::kWeight} : kinds);
  const Pipeline::BatchEvents batch_events =
      submit_host_tasks(bucket_index, kinds, std::move(create_task), is_tiled);
  for (const BufferKind kind : plan::kBufferKinds) {
    if (!kinds.contains(kind)) continue;
    last_use_[bucket_index][kind] =
        needs_staging(bucket_index, {kind}) ? batch_events.store_done : batch_events.work_done;
    last_host_write_[bucket_index][kind] = last_use_[bucket_index][kind];
    last_read_[bucket_index][kind] = {};
  }
  return batch_events.work_done;
}

Event TileStore::read_on_host(int bucket_index, BufferKindSet kinds, TaskFactory create_task) {
  Event done_event = submit_host_tasks(bucket_index, kinds, std::move(create_task),
                                       needs_staging(bucket_index, kinds))
                         .work_done;
  for (const BufferKind kind : plan::kBufferKinds) {
    if (kinds.contains(kind)) last_read_[bucket_index][kind] = done_event;
  }
  return done_event;
}

void TileStore::prefault_buffers(int bucket_index, BufferKindSet kinds) {
  const plan::Bucket& bucket = plan_.buckets[bucket_index];
  for (const BufferKind kind : plan::kBufferKinds) {
    if (!kinds.contains(kind) || bucket.get_tier(kind) == Tier::kNvme) continue;
    const TileLocation shard = storage_.locate_tile(bucket_index, kind, {0, bucket.shard.numel});
    if (shard.kind == TileLocation::Kind::kHost) {
      accelerator::cpu::prefault_pages(make_span(shard.data, shard.size));
    }
  }
}

Pipeline::BatchEvents TileStore::submit_host_tasks(int bucket_index, BufferKindSet kinds,
                                                   TaskFactory create_task, bool is_tiled) {
  const plan::Bucket& bucket = plan_.buckets[bucket_index];
  const Range shard = {0, bucket.shard.numel};
  for (const BufferKind kind : plan::kBufferKinds) {
    if (!kinds.contains(kind)) continue;
    update_pipeline_.wait_event(get_last_use(bucket_index, kind));
    update_pipeline_.wait_event(get_last_read(bucket_index, kind));
  }

  auto create_tile_task = [=, this, &bucket,
                           create_task = std::move(create_task)](std::int64_t index) {
    const Range tile = is_tiled ? plan_.get_tile_range(bucket, index) : shard;
    std::optional<TileTask> task = create_task(tile);
    if (task) set_task_locations(*task, bucket_index, tile);
    return task;
  };
  return update_pipeline_.submit_batch(is_tiled ? plan_.count_tiles(bucket) : 1,
                                       std::move(create_tile_task));
}

bool TileStore::prefetch_tiles(int bucket_index, BufferKindSet kinds, BufferKindSet loads) {
  if (!needs_staging(bucket_index, loads)) return !needs_staging(bucket_index, kinds);
  for (const BufferKind kind : plan::kBufferKinds) {
    if (loads.contains(kind)) update_pipeline_.wait_event(get_last_use(bucket_index, kind));
  }
  for (std::int64_t index = 0; index < plan_.count_tiles(plan_.buckets[bucket_index]); ++index) {
    TileTask task = {.access = {.loads = loads, .reserves = kinds}};
    set_task_locations(task, bucket_index,
                       plan_.get_tile_range(plan_.buckets[bucket_index], index));
    if (!update_pipeline_.prefetch_task(std::move(task))) return false;
  }
  return true;
}

Event TileStore::load_range(int bucket_index, BufferKind kind, Range range, std::byte* destination,
                            const Event& ready_event) {
  return transfer_range(bucket_index, kind, range, destination, Direction::kRead, ready_event,
                        *to_device_stream_);
}

Event TileStore::store_shard(int bucket_index, BufferKind kind, const std::byte* source,
                             const Event& ready_event) {
  return transfer_range(bucket_index, kind, {0, plan_.buckets[bucket_index].shard.numel},
                        const_cast<std::byte*>(source), Direction::kWrite, ready_event,
                        *from_device_stream_);
}

Event TileStore::join_events(const std::vector<Event>& events) {
  if (events.size() <= 1) return events.empty() ? Event() : events[0];
  for (const Event& event : events) to_device_stream_->wait_event(event);
  return to_device_stream_->record_event();
}

bool TileStore::can_store_conditionally(int bucket_index, BufferKind kind) const {
  const Tier tier = plan_.buckets[bucket_index].get_tier(kind);
  const bool is_mapped =
      tier == Tier::kRam && plan_.pins_host_buffers && accelerator_.can_access_pinned_memory();
  // The stream could wait for the reads of an asynchronous save only by blocking.
  return (plan_.is_device_accessible(tier) || is_mapped) &&
         get_last_read(bucket_index, kind).is_done();
}

void TileStore::store_shard_if(accelerator::Stream& stream, ops::CopyCondition condition,
                               int bucket_index, BufferKind kind, const std::byte* source) {
  const TileLocation shard =
      storage_.locate_tile(bucket_index, kind, {0, plan_.buckets[bucket_index].shard.numel});
  Event& last_use = last_use_[bucket_index][kind];
  stream.wait_event(last_use);
  kernels_.copy_if(stream, condition, {source, make_span(shard.data, shard.size)});
  last_use = stream.record_event();
}

bool TileStore::would_load_block(int bucket_index, BufferKind kind) const {
  return !plan_.machine.shares_host_memory &&
         plan_.buckets[bucket_index].get_tier(kind) != Tier::kNvme &&
         !last_host_write_[bucket_index][kind].is_done();
}

Event TileStore::transfer_range(int bucket_index, BufferKind kind, Range range,
                                std::byte* external_data, Direction direction,
                                const Event& ready_event, accelerator::Stream& stream) {
  const plan::Bucket& bucket = plan_.buckets[bucket_index];
  const bool is_load = direction == Direction::kRead;
  const Bytes size = bucket.get_buffer_size(kind, range.numel);
  if (size == Bytes()) return ready_event;
  if (bucket.get_tier(kind) != Tier::kDevice && !plan_.machine.shares_host_memory) {
    (is_load ? traffic_.to_device : traffic_.from_device) += size.value();
  }

  Event& last_use = last_use_[bucket_index][kind];
  if (bucket.get_tier(kind) != Tier::kNvme) {
    const ByteSpan stored_bytes =
        make_span(storage_.locate_tile(bucket_index, kind, range).data, size);
    stream.wait_event(ready_event);
    stream.wait_event(last_use);
    if (!is_load) wait_for_last_read(stream, bucket_index, kind);
    is_load ? stream.copy(stored_bytes, make_span(external_data, size))
            : stream.copy(make_span(external_data, size), stored_bytes);
    return last_use = stream.record_event();
  }

  Pipeline& pipeline = is_load ? fetch_pipeline_ : spill_pipeline_;
  pipeline.wait_event(ready_event);
  pipeline.wait_event(last_use);
  if (!is_load) wait_for_last_read(pipeline, bucket_index, kind);
  const std::int64_t first_tile = range.offset / plan_.tile_numel;
  const auto create_tile_task = [=, this, &bucket, &pipeline](std::int64_t index) {
    const Range tile = plan_.get_tile_range(bucket, first_tile + index);
    const Elements begin = std::max(tile.offset, range.offset);
    const Elements end = std::min(tile.end(), range.end());
    const Bytes offset_in_tile = bucket.get_buffer_size(kind, begin - tile.offset);
    const ByteSpan external_bytes =
        make_span(external_data + bucket.get_buffer_size(kind, begin - range.offset).value(),
                  bucket.get_buffer_size(kind, end - begin));
    TileTask task;
    (is_load ? task.access.loads : task.access.stores) = {kind};
    task.work = [=, &pipeline](const BufferAddresses& addresses) {
      const ByteSpan staged_bytes(addresses[kind] + offset_in_tile.value(), external_bytes.size());
      is_load ? pipeline.copy_blocking(staged_bytes, external_bytes)
              : pipeline.copy_blocking(external_bytes, staged_bytes);
    };
    set_task_locations(task, bucket_index, tile);
    return task;
  };
  return last_use = pipeline
                        .submit_batch(ceil_div(range.end(), plan_.tile_numel) - first_tile,
                                      create_tile_task)
                        .store_done;
}

void TileStore::allocate_scratch_buffers(BufferKind kind) {
  for (int i = 0; i < kScratchBufferCount; ++i) acquire_scratch(kind);
}

TileStore::ScratchBuffer& TileStore::acquire_scratch(BufferKind kind) {
  std::rotate(scratch_buffers_[kind].begin(), scratch_buffers_[kind].begin() + 1,
              scratch_buffers_[kind].end());
  ScratchBuffer& scratch = scratch_buffers_[kind].front();
  if (scratch.memory.size() == Bytes()) {
    scratch.memory = accelerator_.allocate(get_scratch_size(plan_, kind));
  }
  return scratch;
}

bool TileStore::needs_staging(int bucket_index, BufferKindSet kinds) const {
  return std::ranges::any_of(plan::kBufferKinds, [&](BufferKind kind) {
    return kinds.contains(kind) &&
           !plan_.is_host_accessible(plan_.buckets[bucket_index].get_tier(kind));
  });
}

void TileStore::set_task_locations(TileTask& task, int bucket_index, Range tile) {
  task.tile_id = {bucket_index, tile.offset};
  for (const BufferKind kind : plan::kBufferKinds) {
    if (task.access.uses_buffer(kind)) {
      task.locations[kind] = storage_.locate_tile(bucket_index, kind, tile);
    }
  }
}

void TileStore::synchronize() {
  for (accelerator::Stream* stream : {kernel_stream_.get(), to_device_stream_.get(),
                                      from_device_stream_.get(), scratch_stream_.get()}) {
    stream->synchronize();
  }
  for (Pipeline* pipeline : {&update_pipeline_, &fetch_pipeline_, &spill_pipeline_}) {
    pipeline->synchronize();
  }
}

void TileStore::drain() noexcept {
  for (accelerator::Stream* stream : {kernel_stream_.get(), to_device_stream_.get(),
                                      from_device_stream_.get(), scratch_stream_.get()}) {
    stream->synchronize_noexcept();
  }
  for (Pipeline* pipeline : {&update_pipeline_, &fetch_pipeline_, &spill_pipeline_}) {
    pipeline->drain();
  }
}

}  // namespace shardline::offload
