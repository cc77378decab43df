// One number for each lane of an entry, in as few of a CPU's registers as will hold them.
#pragma once

#include <algorithm>

#include "methods/tables/records.h"

template <class Number>
struct alignas(sizeof(Number) * kEntryLanes) Eight {
#if VECTOR_BYTES
  typedef Number Part
      __attribute__((vector_size(std::min<int>(VECTOR_BYTES, sizeof(Number) * kEntryLanes))));
#else
  using Part = Number;
#endif
  static constexpr int kCount = sizeof(Number) * kEntryLanes / sizeof(Part);
  Part part[kCount];

  static INLINE Eight from(const Number* numbers) {
    Eight result;
    EACH(i, kCount) memcpy(&result.part[i], numbers + i * (kEntryLanes / kCount), sizeof(Part));
    return result;
  }
  static INLINE Eight all(Number number) {
    Eight result;
    EACH(i, kCount) result.part[i] = number - Part{};
    return result;
  }
  INLINE Number operator[](int lane) const {
    Number number;
    memcpy(&number, reinterpret_cast<const char*>(part) + lane * sizeof number, sizeof number);
    return number;
  }
  INLINE void operator+=(const Eight& other) {
    EACH(i, kCount) part[i] += other.part[i];
  }
  friend INLINE Eight operator+(Eight a, const Eight& b) {
    a += b;
    return a;
  }
  friend INLINE Eight operator-(Eight a, const Eight& b) {
    EACH(i, kCount) a.part[i] -= b.part[i];
    return a;
  }
  friend INLINE Eight operator*(Eight a, const Eight& b) {
    EACH(i, kCount) a.part[i] *= b.part[i];
    return a;
  }
  friend INLINE Eight operator*(Number a, Eight b) {
    EACH(i, kCount) b.part[i] *= a;
    return b;
  }
};
