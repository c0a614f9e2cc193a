#pragma once

#include "accelerator/accelerator.h"

namespace shardline::accelerator::cpu {

// Creates a private anonymous mapping that requests huge pages. A page uses RAM only after its
// first access.
Buffer map_memory(Bytes size, Bytes alignment);

// Like map_memory(), with the guarantees of Accelerator::allocate_pinned().
Buffer map_pinned_memory(Bytes size, Bytes alignment);

// Faults in the pages of `bytes` now rather than at their first write. The contents do not change.
void prefault_pages(ByteSpan bytes);

}  // namespace shardline::accelerator::cpu
