#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#error "Shardline runs on x86-64 and AArch64."
#endif

namespace shardline::ops::cpu {

// For its lifetime, the calling thread treats denormal inputs and results as zero. The moments of
// rows with zero gradients decay into denormals, on which many CPUs are very slow.
class FlushDenormalsGuard {
 public:
  FlushDenormalsGuard() { set_mode(saved_mode_ | kFlushBits); }
  FlushDenormalsGuard(const FlushDenormalsGuard&) = delete;
  FlushDenormalsGuard& operator=(const FlushDenormalsGuard&) = delete;
  ~FlushDenormalsGuard() { set_mode(saved_mode_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlushBits = 0x8040;  // FTZ and DAZ in MXCSR.
  static std::uint64_t get_mode() {
    return _mm_getcsr();
  }
  static void set_mode(std::uint64_t bits) {
    _mm_setcsr(bits);
  }
#else
  static constexpr std::uint64_t kFlushBits = 1 << 24;  // FZ in FPCR.
  static std::uint64_t get_mode() {
    std::uint64_t bits = 0;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_mode(std::uint64_t bits) {
    asm volatile("msr fpcr, %0" : : "r"(bits));
  }
#endif

  std::uint64_t saved_mode_ = get_mode();
};

}  // namespace shardline::ops::cpu
