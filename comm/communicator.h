#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "comm/process_group.h"
#include "comm/rendezvous/store.h"

namespace shardline::comm {

// A process group and the stream that orders its collectives.
struct GroupStream {
  std::shared_ptr<ProcessGroup> group;
  std::shared_ptr<accelerator::Stream> stream;
};

// Process groups and streams for device collectives (`device`) and CPU control messages (`host`).
// If device memory is host memory, `device` and `host` are identical.
struct Communicator {
  GroupStream device;
  GroupStream host;
  std::string_view backend;  // The backend of `device`: "gloo" or "nccl".
  // Whether `device` has separate connections instead of sending through `host`. These do not
  // compare labels, and may conflict with the caller's collectives.
  bool has_separate_device_backend = false;

  int get_rank() const { return host.group->get_rank(); }
  int get_world_size() const { return host.group->get_world_size(); }

  // Host collectives. Each blocks until every rank has called it with the same number of values.
  template <class T>
  std::vector<T> all_gather(const std::string& label, const T& local_value) const {
    std::vector<T> gathered(get_world_size(), local_value);
    all_gather_bytes(label, std::as_writable_bytes(std::span(gathered)));
    return gathered;
  }
  // Returns the elementwise maximum of `values` over all ranks.
  std::vector<std::uint8_t> all_reduce_max(std::string label,
                                           std::vector<std::uint8_t> values) const;

  // Call this before a sequence of device collectives that another rank might not issue. NCCL
  // cannot detect a collective mismatch, so this blocks until all ranks have passed the same
  // `label`. Does nothing with Gloo, where CheckedProcessGroup checks every collective.
  void verify_collective_order(const std::string& label) const;

  // Makes `caller_stream` wait for the device collectives enqueued so far, if they could conflict
  // with the caller's collectives.
  void order_collectives_before(accelerator::Stream& caller_stream) const;

  // Returns a communicator for the control messages of one background thread. Its collectives run
  // synchronously on that thread.
  Communicator get_background_communicator() const;

  // Waits for both streams, and ignores their errors.
  void synchronize_noexcept() const noexcept;

 private:
  void all_gather_bytes(std::string label, ByteSpan buffer) const;
};

// A blocking collective over `group`. Device collectives on GPUs use NCCL, unless the world size is
// 1 or two ranks share a GPU.
Communicator create_communicator(std::shared_ptr<ProcessGroup> group,
                                 const std::shared_ptr<accelerator::Accelerator>& accelerator,
                                 Timeout timeout);

}  // namespace shardline::comm
