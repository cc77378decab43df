// The exponential and the logarithm of Doubles.
//
// C's library takes one number at a time, and rounds in its own way on each system. These use only
// arithmetic, so they fill the lanes and give the same bits on every engine.
#pragma once

#include "common/doubles.h"

#if VECTOR_BYTES
using DoubleBits = Size __attribute__((vector_size(VECTOR_BYTES)));
#else
using DoubleBits = Size;
#endif

// Adding this leaves the nearest integer in a number's low bits.
constexpr double kRounder = 0x1.8p52;
// The first part of ln 2 ends in zeros, so that its multiples are exact.
constexpr double kLn2 = 0.6931471803691238, kRestOfLn2 = 1.9082149292705877e-10;
constexpr Size kInfinityBits = 0x7ff0000000000000;

// This is 2^k exp(r), with r small enough for a short Taylor series to be right to 3e-13. The terms
// are added in pairs, so that few operations wait for each other.
INLINE Doubles exponential(Doubles x) {
  const Doubles shifted = x * 1.4426950408889634 + kRounder, k = shifted - kRounder;
  const Doubles r = x - k * kLn2 - k * kRestOfLn2, r2 = r * r, r4 = r2 * r2;
  const Doubles low = (1 + r) + r2 * (1.0 / 2 + r * (1.0 / 6));
  const Doubles middle = (1.0 / 24 + r * (1.0 / 120)) + r2 * (1.0 / 720 + r * (1.0 / 5040));
  const Doubles high = (1.0 / 40320 + r * (1.0 / 362880)) + r2 * (1.0 / 3628800);
  const Doubles power = bit_cast<Doubles>((bit_cast<DoubleBits>(shifted) + 1023) << 52);
  const Doubles found = (low + r4 * (middle + r4 * high)) * power;
  return x < -708 ? Doubles{} : x > 709 ? doubles(bit_cast<double>(kInfinityBits)) : found;
}

// This is k ln 2 + ln m, with m within a factor of sqrt(2) of 1. The series of ln m in
// (m - 1) / (m + 1) is right to 1e-15. A number below 2e-308 counts as zero.
INLINE Doubles logarithm(Doubles x) {
  constexpr Size kOne = 0x3ff0000000000000, kRootOfHalf = 0x3fe6a09e667f3bcd;
  const DoubleBits exponent = (bit_cast<DoubleBits>(x) + (kOne - kRootOfHalf)) >> 52;
  const Doubles k =
      bit_cast<Doubles>(exponent + bit_cast<Size>(double(kRounder))) - (kRounder + 1023);
  const Doubles m = bit_cast<Doubles>(bit_cast<DoubleBits>(x) + kOne - (exponent << 52));
  const Doubles s = (m - 1) / (m + 1), square = s * s;
  Doubles series = doubles(2.0 / 17);
  EACH(i, 8) series = series * square + 2.0 / (15 - 2 * i);
  const Doubles found = k * kLn2 + (k * kRestOfLn2 + s * series);
  const Doubles infinity = doubles(bit_cast<double>(kInfinityBits));
  const Doubles not_a_number = doubles(bit_cast<double>(kInfinityBits | Size(1) << 51));
  return x >= 0x1p-1022 ? (x < infinity ? found : x) : x >= 0 ? -infinity : not_a_number;
}

// ln(1 + x) for x from 0 to 1. The last term makes up for the rounding of the sum.
INLINE Doubles logarithm_of_one_plus(Doubles x) {
  const Doubles sum = 1 + x;
  return logarithm(sum) + (x - (sum - 1)) / sum;
}
