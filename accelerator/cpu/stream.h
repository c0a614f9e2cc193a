#pragma once

#include <memory>
#include <string_view>

#include "accelerator/accelerator.h"

namespace shardline::accelerator::cpu {

// Creates a stream that runs its work on a dedicated thread, which profilers show as `name`.
std::unique_ptr<Stream> create_thread_stream(std::string_view name);

// Creates a stream that runs its work synchronously on the calling thread.
std::unique_ptr<Stream> create_inline_stream();

std::unique_ptr<Graph> create_host_graph();

}  // namespace shardline::accelerator::cpu
