// Doubles: a SIMD register of them, or a single one where lanes are scalars.
//
// A link can be steep, so the methods that apply one keep raw outputs in double precision.
#pragma once

#include "common/interleaved.h"

#if VECTOR_BYTES
using Doubles = double __attribute__((vector_size(VECTOR_BYTES)));
using Longs = long long __attribute__((vector_size(VECTOR_BYTES)));
#else
using Doubles = double;
using Longs = long long;
#endif
constexpr int kDoubleLanes = sizeof(Doubles) / sizeof(double);

INLINE Doubles doubles(double x) { return x - Doubles{}; }

INLINE Doubles load_doubles(const double* numbers) {
#if VECTOR_BYTES
  Doubles loaded;
  memcpy(&loaded, numbers, sizeof loaded);
  return loaded;
#else
  return *numbers;
#endif
}

// Reads one word for each lane, as a signed number.
INLINE Doubles load_signed(const Word* words) {
#if VECTOR_BYTES == 32
  return _mm256_cvtepi32_pd(_mm_loadu_si128(reinterpret_cast<const __m128i*>(words)));
#elif VECTOR_BYTES == 64
  return _mm512_maskz_cvtepi32_pd(0xff,
                                  _mm256_loadu_si256(reinterpret_cast<const __m256i*>(words)));
#elif VECTOR_BYTES
  return Doubles{double(int(words[0])), double(int(words[1]))};
#else
  return int(*words);
#endif
}

INLINE void store_floats(float* to, Doubles x) {
#if VECTOR_BYTES
  using Halves = float __attribute__((vector_size(VECTOR_BYTES / 2)));
  const Halves rounded = __builtin_convertvector(x, Halves);
  memcpy(to, &rounded, sizeof rounded);
#elif defined(__CUDACC__)
  *to = float(x);
#else
  const float rounded = float(x);
  memcpy(to, &rounded, sizeof rounded);
#endif
}

INLINE double first_lane(Doubles x) {
#if VECTOR_BYTES
  return x[0];
#else
  return x;
#endif
}

// The number of each lane, counted through all of the tile's threads.
INLINE Longs lane_numbers() {
#if VECTOR_BYTES
  Longs numbers;
  EACH(lane, kDoubleLanes) numbers[lane] = lane;
  return numbers;
#else
  return thread_in_tile();
#endif
}

// Applies a function of one number to each lane.
template <class Function>
INLINE Doubles by_lane(Doubles x, Function function) {
#if VECTOR_BYTES
  for (int lane = 0; lane < kDoubleLanes; ++lane) x[lane] = function(x[lane]);
  return x;
#else
  return function(x);
#endif
}
