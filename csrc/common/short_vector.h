// A few floats that all rows share, with arithmetic on all of them at once.
#pragma once

#include "common/lanes.h"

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
    friend INLINE Type operator/(float a, Type b) {
      EACH(i, Count) b[i] = a / b[i];
      return b;
    }
  };
};

#endif
