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

// Adds up all of the tile's lanes, always in the same order.
INLINE double sum_over_tile(Doubles x) {
#if VECTOR_BYTES
  double sum = 0;
  EACH(lane, kDoubleLanes) sum += x[lane];
  return sum;
#else
#ifdef __CUDACC__
  EACH(i, 5) x += __shfl_xor_sync(~0u, x, 1 << i);
#endif
  return x;
#endif
}

// C's library takes one number at a time. This is 2^k exp(r), with r small enough for a short
// Taylor series to be right to 3e-13.
INLINE Doubles exponential(Doubles x) {
#if VECTOR_BYTES
  constexpr double kRounder = 0x1.8p52;  // adding it leaves the nearest integer in the low bits
  const Doubles shifted = x * 1.4426950408889634 + kRounder, k = shifted - kRounder;
  const Doubles r = x - k * 0.6931471803691238 - k * 1.9082149292705877e-10;
  Doubles series = doubles(1);
  EACH(i, 10) series = series * (r * (1.0 / (10 - i))) + 1;
  using Bits = Size __attribute__((vector_size(VECTOR_BYTES)));
  const Doubles power = Doubles((Bits(shifted) + 1023) << 52);
  return x < -708 ? Doubles{} : x > 709 ? doubles(HUGE_VAL) : series * power;
#else
  return exp(x);
#endif
}
