#pragma once

#if defined(__SANITIZE_THREAD__)
#define SHARDLINE_TSAN
#elif defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define SHARDLINE_TSAN
#endif
#endif

#ifdef SHARDLINE_TSAN
#include <sanitizer/tsan_interface.h>
#endif

namespace shardline::ops::cpu {

// Tells ThreadSanitizer about a happens-before edge that TBB provides in uninstrumented code: from
// release() on one thread to acquire() on another. It does not synchronize.
class TsanAnnotation {
 public:
#ifdef SHARDLINE_TSAN
  void release() {
    __tsan_release(this);
  }
  void acquire() {
    __tsan_acquire(this);
  }
#else
  void release() {}
  void acquire() {}
#endif
};

}  // namespace shardline::ops::cpu
