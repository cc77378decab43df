// Random numbers that are the same on every engine.
#pragma once

#include "common/lanes.h"

// Each bit of the result depends on every bit of x. This is the last step of SplitMix64.
INLINE Size scramble(Size x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Knuth's linear congruential generator, of which only the high bits are good enough to use.
struct Random {
  Size state;

  INLINE Word below(Word limit) {
    state = state * 6364136223846793005 + 1442695040888963407;
    return Word((state >> 32) * limit >> 32);
  }
};
