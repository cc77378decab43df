// Has a CPU round the tiniest results to zero, as the GPU's kernels do.
#pragma once

#if defined(__SSE2__) || defined(_M_X64)
#include <xmmintrin.h>
#endif

// It also saves time: the chance of reaching a deep split underflows, and x86 is very slow on
// denormal numbers. Arm flushes inputs too, so values are turned into keys outside its scope.
class FlushToZero {
 public:
  FlushToZero() { write(previous | kFlush); }
  ~FlushToZero() { write(previous); }

 private:
#if defined(__SSE2__) || defined(_M_X64)
  static constexpr unsigned kFlush = _MM_FLUSH_ZERO_ON;
  static unsigned long long read() { return _mm_getcsr(); }
  static void write(unsigned long long mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
  static constexpr unsigned kFlush = 1 << 24;
  static unsigned long long read() {
    unsigned long long mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(unsigned long long mode) {
    asm volatile("msr fpcr, %0" ::"r"(mode) : "memory");
  }
#else
  static constexpr unsigned kFlush = 0;
  static unsigned long long read() { return 0; }
  static void write(unsigned long long) {}
#endif
  const unsigned long long previous = read();
};
