#include "engine/zero/unit_buffer_pool.h"

#include <algorithm>

#include "base/error.h"

namespace shardline::zero {

UnitBuffer UnitBufferPool::acquire_buffer(Bytes size, Bytes max_size) {
  const auto get_excess_size = [&](const UnitBuffer& memory) {
    return memory.buffer->size() >= size ? memory.buffer->size() - size : Bytes(INT64_MAX);
  };
  const auto best_fit = std::ranges::min_element(free_buffers_, {}, get_excess_size);
  if (best_fit == free_buffers_.end() || get_excess_size(*best_fit) > max_size - size) {
    return {std::make_shared<accelerator::Buffer>(accelerator_.allocate(size))};
  }
  UnitBuffer memory = std::move(*best_fit);
  free_buffers_.erase(best_fit);
  return memory;
}

void UnitBufferPool::release_buffer(UnitBuffer released) {
  SHARDLINE_CHECK(!released.is_aliased());
  free_buffers_.push_back(std::move(released));
  if (free_buffers_.size() <= max_free_count_) return;
  const auto smallest = std::ranges::min_element(
      free_buffers_, {}, [](const UnitBuffer& memory) { return memory.buffer->size(); });
  for (const accelerator::Event& event : smallest->reuse_events) event.synchronize();
  free_buffers_.erase(smallest);
}

}  // namespace shardline::zero
