#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "base/bytes.h"
#include "base/error.h"

namespace shardline::accelerator {

// Owns one allocation of host or device memory, whose initial contents are unspecified. It is
// move-only, and may outlive its accelerator. A default-constructed or moved-from buffer has size
// zero.
class Buffer {
 public:
  using Deleter = std::function<void(std::byte*)>;

  Buffer() = default;
  // Takes ownership of the `size` bytes at `data`. The destructor calls deleter(data).
  Buffer(std::byte* data, Bytes size, Deleter deleter)
      : data_(data, std::move(deleter)), size_(size) {}

  Bytes size() const { return data_ ? size_ : Bytes(); }
  ByteSpan get_bytes() const { return make_span(data_.get(), size()); }

  // Returns the allocation as an array of T, valid until the buffer is destroyed.
  template <class T>
  std::span<T> as() const {
    return {reinterpret_cast<T*>(data_.get()), get_bytes().size() / sizeof(T)};
  }

 private:
  std::unique_ptr<std::byte, Deleter> data_;
  Bytes size_;
};

// Marks a position in a stream, and completes when the preceding work has finished. Only
// Stream::record_event() creates a pending event, so an event cannot be awaited before it is
// recorded. Copies share their state, and a default-constructed event is complete.
//
// Threads: all const methods are thread-safe.
class Event {
 public:
  // The backend's implementation of an event.
  class State {
   public:
    virtual ~State() = default;
    virtual bool is_done() const = 0;
    virtual void synchronize() const = 0;
  };

  Event() = default;
  explicit Event(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  // For backends. Returns nullptr for a default-constructed event.
  const State* get_state() const { return state_.get(); }

  // Does not block. Also returns true if the preceding work has failed.
  bool is_done() const { return !state_ || state_->is_done(); }

  // Blocks until the event completes. Rethrows the stream's exception if work before the event
  // failed.
  void synchronize() const {
    if (state_) state_->synchronize();
  }

  // Like synchronize(), but ignores the exception. For cleanup code, where the failure has already
  // been reported or is irrelevant.
  void synchronize_noexcept() const noexcept {
    try {
      synchronize();
    } catch (...) {
    }
  }

 private:
  std::shared_ptr<const State> state_;
};

// A FIFO queue of work that runs asynchronously to the thread that enqueues it.
//
// Order:     work on different streams is unordered, except through events.
// Ownership: memory must stay valid until the work that uses it has finished. The destructor waits
//            for all enqueued work.
// Failure:   after work throws, later work is discarded and later events rethrow the exception. The
//            exception propagates to every stream that waits for one of these events.
// Threads:   one thread at a time.
class Stream {
 public:
  virtual ~Stream() = default;

  // Enqueues `function` to run on the host in stream order. CPU kernels and Gloo collectives use
  // it. A GPU stream throws UsageError.
  virtual void launch_host_function(std::function<void()> function) = 0;

  // Enqueues a copy. `source` and `destination` must have equal sizes and must not overlap. Each
  // may be device or host memory.
  virtual void copy(ConstByteSpan source, ByteSpan destination) = 0;
  // Enqueues a write of zeros to `bytes`, which is device memory.
  virtual void fill_zero(ByteSpan bytes) = 0;

  // Returns an event that completes when all work enqueued so far has finished.
  [[nodiscard]] virtual Event record_event() = 0;
  // Makes later work on this stream wait for `event`. A GPU stream cannot wait for the event of a
  // CPU stream, so in that case the calling thread blocks.
  virtual void wait_event(const Event& event) = 0;

  // Blocks until all enqueued work has finished, and rethrows the stream's exception, if any.
  void synchronize() { record_event().synchronize(); }
  // Like synchronize(), but ignores the exception.
  void synchronize_noexcept() noexcept {
    try {
      synchronize();
    } catch (...) {
    }
  }
};

// Work that is captured once and replayed many times, like a CUDA graph.
//
// Ownership: every replay uses the captured addresses, which must stay valid until it has finished.
// Threads:   one thread at a time.
class Graph {
 public:
  virtual ~Graph() = default;

  // Replaces the graph's contents by the work that `enqueue` submits to its stream argument,
  // without running that work. record_event() and wait_event() throw UsageError on that stream.
  virtual void capture(const std::function<void(Stream&)>& enqueue) = 0;

  // Enqueues the captured work on `stream`. Throws UsageError if capture() has not been called.
  virtual void replay(Stream& stream) const = 0;
};

// For backends: these throw the UsageErrors that Graph specifies.
[[noreturn]] void throw_event_in_capture_error();
[[noreturn]] void throw_empty_graph_error();

// The device on which the model computes: its memory, streams and graphs.
// tests/cpp/accelerator/contract_test.cpp tests this contract for every backend.
//
// Ownership: the caller owns the returned buffers, streams and graphs, except for
//            get_current_stream(). Buffers may outlive the accelerator.
// Failure:   an allocation throws OutOfMemoryError if memory is exhausted. A size of zero returns
//            an empty buffer.
// Threads:   the peak memory counters are thread-safe. A background thread must call
//            initialize_worker_thread() first.
class Accelerator {
 public:
  Accelerator();
  virtual ~Accelerator() = default;

  // Returns the name of the backend, such as "cpu" or "cuda".
  virtual std::string_view get_name() const = 0;

  // Returns whether the host can access device memory directly, and the device host memory.
  virtual bool shares_host_memory() const = 0;

  // Returns whether a kernel can access pinned memory at its host address.
  virtual bool can_access_pinned_memory() const = 0;

  // Returns the total size of the device's own memory, or nullopt if it shares host memory.
  virtual std::optional<Bytes> get_total_memory() const = 0;

  // Allocates device memory, aligned to at least 256 bytes.
  Buffer allocate(Bytes size);

  // Allocates host memory for asynchronous copies and direct I/O. It is page-locked as far as the
  // system allows, uses huge pages, and is not mapped in forked child processes. Throws UsageError
  // unless `alignment` is a power of two.
  Buffer allocate_pinned(Bytes size, Bytes alignment);

  // Allocates pageable host memory. GPU copies to and from it block the host.
  Buffer allocate_pageable(Bytes size);

  // Return the peak allocated size of device memory and of host memory. get_peak_host_memory()
  // includes pageable memory.
  Bytes get_peak_device_memory() const;
  Bytes get_peak_host_memory() const;

  // Returns the NUMA node to which the device is attached, if it is known.
  virtual std::optional<int> get_numa_node() const { return std::nullopt; }

  // Creates a stream. Profilers show a CPU stream as a thread called `name`.
  virtual std::unique_ptr<Stream> create_stream(std::string_view name) = 0;

  // Returns the stream on which the caller's computation runs. The accelerator owns it. On the CPU
  // it is the calling thread: work runs synchronously, wait_event() blocks, and both throw
  // directly.
  virtual Stream& get_current_stream() = 0;

  // Creates an empty graph.
  virtual std::unique_ptr<Graph> create_graph() = 0;

  // A background thread must call this before it uses streams or events, so that it neither
  // invalidates nor is restricted by a graph capture in the user's thread.
  virtual void initialize_worker_thread() {}

  // get_initial_seed() returns the `seed` of the last manual_seed() call.
  virtual void manual_seed(std::uint64_t seed) = 0;
  virtual std::uint64_t get_initial_seed() const = 0;

 private:
  struct MemoryStats;

  virtual Buffer allocate_impl(Bytes size) = 0;
  virtual Buffer allocate_pinned_impl(Bytes size, Bytes alignment) = 0;

  std::shared_ptr<MemoryStats> device_memory_stats_;
  std::shared_ptr<MemoryStats> pinned_memory_stats_;
};

}  // namespace shardline::accelerator
