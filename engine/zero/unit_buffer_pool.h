#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "accelerator/accelerator.h"

namespace shardline::zero {

// Device memory for an unsharded unit.
struct UnitBuffer {
  // Shared with the tensors that the caller holds, so none points to freed or reused memory.
  std::shared_ptr<const accelerator::Buffer> buffer;
  // Incomplete work on `buffer`. Its next user must wait for these events.
  std::vector<accelerator::Event> reuse_events;

  bool is_aliased() const { return buffer.use_count() > 1; }
};

// Keeps the largest `max_free_count` buffers of resharded units, so the steady state has no
// allocations or page faults.
class UnitBufferPool {
 public:
  UnitBufferPool(accelerator::Accelerator& accelerator, std::size_t max_free_count)
      : accelerator_(accelerator), max_free_count_(max_free_count) {}

  // Returns the smallest free buffer from `size` to `max_size`, or else allocates one of `size`.
  UnitBuffer acquire_buffer(Bytes size, Bytes max_size);
  void release_buffer(UnitBuffer released);

 private:
  accelerator::Accelerator& accelerator_;
  std::size_t max_free_count_;
  std::deque<UnitBuffer> free_buffers_;  // Oldest first.
};

}  // namespace shardline::zero
