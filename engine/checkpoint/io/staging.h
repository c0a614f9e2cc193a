#pragma once

#include <memory>

#include "accelerator/cpu/memory.h"
#include "base/error.h"
#include "engine/plan/plan.h"
#include "engine/swap/io_queue.h"

namespace shardline::checkpoint {

// Pinned buffers for file I/O. The size of each is a multiple of plan::kFileBlockSize.
struct StagingBuffers {
  ByteSpan memory;
  int buffer_count = 0;
  IoBackendKind io_backend = IoBackendKind::kAuto;

  Bytes get_buffer_size() const { return Bytes(std::ssize(memory)) / buffer_count; }
  ByteSpan get_buffer(std::size_t index) const {
    return subspan(memory, get_buffer_size() * static_cast<int>(index % buffer_count),
                   get_buffer_size());
  }
  // Checkpoints use a separate queue, because an IoQueue's first error is permanent and must not
  // affect the swap files.
  std::unique_ptr<swap::IoQueue> create_io_queue() const {
    return std::make_unique<swap::IoQueue>(swap::create_backend(io_backend));
  }
};

// Waits for a `transfer` from create_io_queue(). Converts its IoError into a CheckpointError, which
// does not stop the engine.
inline void wait_for_transfer(swap::Transfer& transfer) {
  try {
    transfer.wait();
  } catch (const IoError& error) {
    throw CheckpointError("{}", error.what());
  }
}

// Staging buffers for operations that run without an engine.
struct StandaloneStaging {
  accelerator::Buffer memory = accelerator::cpu::map_pinned_memory(kMiB * 16, kDiskAlignment);
  StagingBuffers read_staging = {memory.get_bytes().first(memory.get_bytes().size() / 2), 4};
  StagingBuffers write_staging = {memory.get_bytes().last(memory.get_bytes().size() / 2), 4};
};

}  // namespace shardline::checkpoint
