// One float for each couple of orders. Every engine adds them up in the same order.
#pragma once

#include "common/gather.h"
#include "methods/chains/pair.h"

struct Couples {
  FloatPart part[kCoupleParts];

  INLINE float mean() const { return sum_by_halves<kCouples>(part) * (1.0f / kCouples); }

  // How far that mean is likely to be off, as a variance.
  INLINE float variance_of(float mean) const {
    Couples squares;
    EACH(i, kCoupleParts) squares.part[i] = (part[i] - mean) * (part[i] - mean);
    return squares.mean() * (1.0f / (kCouples - 1));
  }
};

// The times of one part's couples, in their first orders, or from `times + kCouples` on in their
// reverses.
INLINE WordPart times_in(int part, const Word* times) {
  return reinterpret_cast<const WordPart*>(times)[thread_in_tile() % kCouples + part];
}
