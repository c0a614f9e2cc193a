#pragma once

#include <memory>

#include "base/profiler.h"
#include "comm/process_group.h"

namespace shardline::comm {

// Wraps the host-memory `group` so that each collective is recorded, with its label, in the
// timeline of `profiler`, which must outlive the result.
std::shared_ptr<ProcessGroup> create_traced_group(std::shared_ptr<ProcessGroup> group,
                                                  Profiler& profiler);

}  // namespace shardline::comm
