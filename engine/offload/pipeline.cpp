#include "engine/offload/pipeline.h"

#include <algorithm>
#include <optional>

#include "accelerator/cpu/stream.h"
#include "base/error.h"

namespace shardline::offload {
namespace {

using swap::Direction;

// A tile's buffers are adjacent in the file and in the staging buffer, so merging adjacent extents
// usually leaves one request per tile.
void append_extent(std::vector<swap::Extent>& extents, const swap::Extent& next) {
  if (!extents.empty()) {
    auto& [file, offset, buffer] = extents.back();
    if (file == next.file && offset + Bytes(std::ssize(buffer)) == next.offset &&
        buffer.data() + buffer.size() == next.buffer.data()) {
      buffer = {buffer.data(), buffer.size() + next.buffer.size()};
      return;
    }
  }
  extents.push_back(next);
}

}  // namespace

// The state of a task during its load, work and store stages.
struct Pipeline::PendingTask {
  PendingTask() = default;
  PendingTask(const PendingTask&) = delete;
  PendingTask& operator=(const PendingTask&) = delete;
  ~PendingTask() { copy_event.synchronize_noexcept(); }

  void wait_for_transfers() {
    copy_event.synchronize();
    transfer.wait();
  }

  TileTask task;
  BufferKindSet loaded_kinds;
  BufferAddresses addresses;
  std::optional<swap::BufferPool::Lease> buffer;
  swap::Transfer transfer;
  Event copy_event;
};

Pipeline::Pipeline(std::string name, const Context& context, plan::StagingLayout staging)
    : name_(std::move(name)),
      context_(context),
      buffer_count_(staging.buffer_count),
      buffer_pool_(context.accelerator, staging.buffer_count, staging.buffer_size),
      device_to_host_stream_(context.accelerator.create_stream(name_ + "-d2h")),
      work_copy_stream_(context.accelerator.shares_host_memory()
                            ? accelerator::cpu::create_inline_stream()
                            : context.accelerator.create_stream(name_ + "-copy")),
      store_stream_(accelerator::cpu::create_thread_stream(name_ + "-store")),
      work_stream_(accelerator::cpu::create_thread_stream(name_ + "-work")),
      load_stream_(accelerator::cpu::create_thread_stream(name_ + "-load")),
      work_event_stream_(accelerator::cpu::create_thread_stream(name_ + "-work-ev")),
      store_event_stream_(accelerator::cpu::create_thread_stream(name_ + "-store-ev")) {
  for (accelerator::Stream* stream :
       {load_stream_.get(), work_stream_.get(), store_stream_.get()}) {
    stream->launch_host_function([this] { context_.accelerator.initialize_worker_thread(); });
  }
}

Pipeline::BatchEvents Pipeline::submit_batch(std::int64_t task_count, TaskFactory create_task) {
  const auto batch_events = std::make_shared<BatchEvents>();
  load_stream_->launch_host_function(
      [this, task_count, create_task = std::move(create_task), batch_events] {
        for (std::int64_t index = 0; index < task_count; ++index) {
          if (std::optional<TileTask> task = create_task(index)) start_task(std::move(*task));
        }
        *batch_events = {work_stream_->record_event(), store_stream_->record_event()};
      });

  const auto forward_event = [&, started_event = load_stream_->record_event()](
                                 accelerator::Stream& stream, Event BatchEvents::*event) {
    stream.wait_event(started_event);
    stream.launch_host_function([batch_events, event] { ((*batch_events).*event).synchronize(); });
    return stream.record_event();
  };
  return {forward_event(*work_event_stream_, &BatchEvents::work_done),
          forward_event(*store_event_stream_, &BatchEvents::store_done)};
}

void Pipeline::start_task(TileTask task) {
  // The buffer pool does not limit tasks that need no staging buffer, so this bounds their number.
  for (; in_flight_events_.size() > 2 * buffer_count_; in_flight_events_.pop_front()) {
    in_flight_events_.front().synchronize();
  }

  if (!prefetched_tasks_.empty() && prefetched_tasks_.front()->task.tile_id != task.tile_id) {
    prefetched_tasks_.clear();
  }
  if (prefetched_tasks_.empty()) prefetched_tasks_.push_back(std::make_shared<PendingTask>());
  const std::shared_ptr<PendingTask> pending_task = std::move(prefetched_tasks_.front());
  prefetched_tasks_.pop_front();
  load_task(*pending_task, std::move(task));

  work_stream_->launch_host_function([this, pending_task] {
    {
      const auto span = context_.profiler.start_span("load", name_);
      pending_task->wait_for_transfers();
    }
    const auto span = context_.profiler.start_span(name_);
    pending_task->task.work(pending_task->addresses);
    start_transfers(*pending_task, pending_task->task.access.stores, Direction::kWrite);
  });

  store_stream_->wait_event(work_stream_->record_event());
  store_stream_->launch_host_function([this, pending_task] {
    const auto span = context_.profiler.start_span("store", name_);
    pending_task->wait_for_transfers();
  });
  in_flight_events_.push_back(store_stream_->record_event());
}

bool Pipeline::prefetch_task(TileTask task) {
  if (prefetch_count_ == buffer_count_) return false;
  ++prefetch_count_;
  load_stream_->launch_host_function([this, task = std::move(task)]() mutable {
    load_task(*prefetched_tasks_.emplace_back(std::make_shared<PendingTask>()), std::move(task));
  });
  return true;
}

void Pipeline::end_prefetch() {
  if (std::exchange(prefetch_count_, 0) > 0) {
    load_stream_->launch_host_function([this] { prefetched_tasks_.clear(); });
  }
}

void Pipeline::copy_blocking(ConstByteSpan source, ByteSpan destination) {
  work_copy_stream_->copy(source, destination);
  work_copy_stream_->synchronize();
}

void Pipeline::drain() noexcept {
  for (accelerator::Stream* stream : {load_stream_.get(), work_stream_.get(), store_stream_.get(),
                                      work_event_stream_.get(), store_event_stream_.get()}) {
    stream->synchronize_noexcept();
  }
}

void Pipeline::load_task(PendingTask& pending_task, TileTask task) {
  pending_task.wait_for_transfers();  // Completes the prefetch, if there was one.
  pending_task.task = std::move(task);
  if (!pending_task.buffer) assign_addresses(pending_task);
  start_transfers(pending_task, pending_task.task.access.loads - pending_task.loaded_kinds,
                  Direction::kRead);
  pending_task.loaded_kinds = pending_task.task.access.loads;
}

void Pipeline::assign_addresses(PendingTask& pending_task) {
  Bytes used_bytes;
  for (const BufferKind kind : plan::kBufferKinds) {
    const TileLocation& location = pending_task.task.locations[kind];
    if (!pending_task.task.access.uses_buffer(kind) || location.size == Bytes()) continue;
    if (location.kind == TileLocation::Kind::kHost || location.host_copy != nullptr) {
      pending_task.addresses[kind] =
          location.kind == TileLocation::Kind::kHost ? location.data : location.host_copy;
      continue;
    }
    if (!pending_task.buffer) pending_task.buffer = buffer_pool_.acquire_buffer();
    pending_task.addresses[kind] = pending_task.buffer->get_bytes().data() + used_bytes.value();
    used_bytes += round_up(location.size, kDiskAlignment);
    SHARDLINE_CHECK(used_bytes.value() <= std::ssize(pending_task.buffer->get_bytes()));
  }
}

void Pipeline::start_transfers(PendingTask& pending_task, BufferKindSet kinds,
                               Direction direction) {
  const bool is_load = direction == Direction::kRead;
  std::vector<swap::Extent> extents;
  for (const BufferKind kind : plan::kBufferKinds) {
    const TileLocation& location = pending_task.task.locations[kind];
    if (!kinds.contains(kind) || location.size == Bytes()) continue;
    if (location.kind == TileLocation::Kind::kFile) {
      append_extent(extents, {location.file, location.offset,
                              make_span(pending_task.addresses[kind],
                                        round_up(location.size, kDiskAlignment))});
    } else if (location.kind == TileLocation::Kind::kDevice) {
      const ByteSpan host_bytes = make_span(pending_task.addresses[kind], location.size);
      const ByteSpan device_bytes = make_span(location.data, location.size);
      accelerator::Stream& stream = is_load ? *device_to_host_stream_ : *work_copy_stream_;
      is_load ? stream.copy(device_bytes, host_bytes) : stream.copy(host_bytes, device_bytes);
      pending_task.copy_event = stream.record_event();
      (is_load ? context_.traffic.from_device : context_.traffic.to_device) +=
          location.size.value();
    }
  }
  if (!extents.empty()) {
    pending_task.transfer = context_.io_queue->start_transfer(direction, std::move(extents));
  }
}

}  // namespace shardline::offload
