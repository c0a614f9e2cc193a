#include "base/hash.h"

#include <xxhash.h>
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>  // Selects the SIMD width at run time. The hash is identical.
#endif

namespace shardline {

std::uint64_t compute_hash(ConstByteSpan bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace shardline
