// A few floats that all rows share, with arithmetic on all of them at once.
#pragma once

#include "common/lanes.h"

// 1 / x, rounded as a division would be, for an x that is far from zero and from infinity.
template <class Number>
INLINE Number reciprocal(const Number& x) {
  return 1 / x;
}

#ifdef __CUDACC__
// These are the compiler's own steps, without its branch for extreme numbers. Such branches would
// keep the divisions of a vector from overlapping.
INLINE float reciprocal(float x) {
  float rough;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(x));
  return __fmaf_rn(rough, __fmaf_rn(-x, rough, 1), rough);
}
#endif

#if VECTOR_BYTES

template <int Count>
struct ShortVector {
  typedef float Type __attribute__((vector_size(4 * (Count <= 4 ? 4 : 8))));
};

#else

template <int Count>
struct ShortVector {
  static constexpr int kSize = Count <= 2 ? Count : Count <= 4 ? 4 : 8;

  struct alignas(kSize < 4 ? 4 * kSize : 16) Type {
    float at[kSize];

    INLINE float& operator[](int i) { return at[i]; }
    INLINE float operator[](int i) const { return at[i]; }

    friend INLINE Type operator*(Type a, const Type& b) {
      EACH(i, Count) a[i] *= b[i];
      return a;
    }
    friend INLINE Type operator*(float a, Type b) {
      EACH(i, Count) b[i] *= a;
      return b;
    }
    friend INLINE Type operator+(float a, Type b) {
      EACH(i, Count) b[i] += a;
      return b;
    }
    friend INLINE Type reciprocal(Type a) {
      EACH(i, Count) a[i] = reciprocal(a[i]);
      return a;
    }
  };
};

#endif

template <int Count, class Factors>
INLINE Floats weighted_sum(const Floats (&terms)[Count], const Factors& factors) {
  Floats sum = terms[0] * splat(factors[0]);
  EACH(k, Count)
    if (k) sum = multiply_add(terms[k], splat(factors[k]), sum);
  return sum;
}
