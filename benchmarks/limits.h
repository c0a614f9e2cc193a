#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "base/bytes.h"

namespace shardline::benchmarks {

// 128 Mi parameters: the size of GPT-2, and far larger than any cache.
inline constexpr Elements kParameterCount = Elements{1} << 27;

struct Case {
  std::string name;
  std::function<Bytes()> run;  // Returns the bytes that it read and wrote.
  std::function<void()> prepare = [] {};
};

// `candidates` run Shardline's code. `baselines` transfer data over the same path without
// computation, and the fastest of them is the bandwidth limit.
struct Comparison {
  std::vector<Case> baselines;
  std::vector<Case> candidates;
};

Comparison make_memory_comparison();
Comparison make_offload_comparison(const std::filesystem::path& directory);

}  // namespace shardline::benchmarks
