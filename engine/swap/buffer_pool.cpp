#include "engine/swap/buffer_pool.h"

#include "base/error.h"

namespace shardline::swap {

BufferPool::BufferPool(accelerator::Accelerator& accelerator, int buffer_count, Bytes buffer_size)
    : memory_(accelerator.allocate_pinned(buffer_size * buffer_count, kDiskAlignment)),
      buffer_size_(buffer_size.value()) {
  SHARDLINE_CHECK(buffer_size == round_up(buffer_size, kDiskAlignment));
  for (int i = buffer_count; i-- > 0;) {
    free_buffers_.push_back(memory_.get_bytes().data() + i * buffer_size_);
  }
}

BufferPool::Lease BufferPool::acquire_buffer() {
  std::unique_lock lock(mutex_);
  buffer_released_.wait(lock, [this] { return !free_buffers_.empty(); });
  std::byte* data = free_buffers_.back();
  free_buffers_.pop_back();
  return {*this, data};
}

int BufferPool::get_free_buffer_count() const {
  const std::lock_guard lock(mutex_);
  return static_cast<int>(free_buffers_.size());
}

void BufferPool::Lease::Deleter::operator()(std::byte* data) const {
  const std::lock_guard lock(pool->mutex_);
  pool->free_buffers_.push_back(data);
  pool->buffer_released_.notify_one();
}

}  // namespace shardline::swap
