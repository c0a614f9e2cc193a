#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "accelerator/accelerator.h"

namespace shardline::swap {

// Equal-sized staging buffers in one pinned allocation, aligned for direct I/O. Any thread may call
// any method. The pool must outlive its leases.
class BufferPool {
 public:
  // Exclusive use of one buffer until destruction.
  class [[nodiscard]] Lease {
   public:
    ByteSpan get_bytes() const& { return {data_.get(), data_.get_deleter().pool->buffer_size_}; }
    ByteSpan get_bytes() const&& = delete;  // The span would outlive the lease.

   private:
    friend class BufferPool;
    struct Deleter {
      void operator()(std::byte* data) const;
      BufferPool* pool;
    };
    Lease(BufferPool& pool, std::byte* data) : data_(data, {&pool}) {}

    std::unique_ptr<std::byte, Deleter> data_;
  };

  // `buffer_size` must be a multiple of kDiskAlignment.
  BufferPool(accelerator::Accelerator& accelerator, int buffer_count, Bytes buffer_size);

  // Blocks until a buffer is free. Returns the most recently released one, which may still be in
  // the CPU cache.
  Lease acquire_buffer();

  int get_free_buffer_count() const;

 private:
  accelerator::Buffer memory_;
  std::size_t buffer_size_;
  mutable std::mutex mutex_;
  std::condition_variable buffer_released_;
  std::vector<std::byte*> free_buffers_;
};

}  // namespace shardline::swap
