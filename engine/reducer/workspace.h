#pragma once

#include <memory>
#include <vector>

#include "accelerator/accelerator.h"

namespace shardline::reducer {

// Scratch device memory for the hook of one bucket at a time. The n-th acquire_buffer() after each
// reset() returns the same buffer, grown to the largest requested size, so the steady state
// performs no allocation.
class Workspace {
 public:
  explicit Workspace(accelerator::Accelerator& accelerator) : accelerator_(accelerator) {}

  accelerator::Accelerator& get_accelerator() const { return accelerator_; }

  // Requires that the caller's stream has waited for all work on the buffers acquired so far.
  void reset() { next_index_ = 0; }

  // Returns a buffer of at least `size`. A buffer that is still referenced elsewhere is never
  // reused.
  std::shared_ptr<const accelerator::Buffer> acquire_buffer(Bytes size) {
    if (next_index_ == buffers_.size()) buffers_.emplace_back();
    auto& buffer = buffers_[next_index_++];
    if (buffer.use_count() != 1 || buffer->size() < size) {
      if (buffer) accelerator_.get_current_stream().synchronize();
      buffer.reset();
      buffer = std::make_shared<accelerator::Buffer>(accelerator_.allocate(size));
    }
    return buffer;
  }

 private:
  accelerator::Accelerator& accelerator_;
  std::vector<std::shared_ptr<const accelerator::Buffer>> buffers_;
  std::size_t next_index_ = 0;
};

}  // namespace shardline::reducer
