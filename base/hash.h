#pragma once

#include <cstdint>
#include <string_view>

#include "base/bytes.h"

namespace shardline {

// Returns a hash that is identical on every machine, so ranks can compare the results.
std::uint64_t compute_hash(ConstByteSpan bytes);

inline std::uint64_t compute_hash(std::string_view text) {
  return compute_hash(std::as_bytes(std::span(text)));
}

}  // namespace shardline
