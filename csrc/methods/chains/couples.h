// One float for each couple of orders. Every engine adds them up in the same order.
#pragma once

#include "common/gather.h"
#include "methods/chains/pair.h"

struct Couples {
  FloatPart part[kCoupleParts];

  INLINE float mean() const {
#if defined(__CUDACC__)
    float sum = part[0];
    EACH(i, 4) sum += __shfl_xor_sync(~0u, sum, 8 >> i);
#elif VECTOR_BYTES
    using Quad = float __attribute__((vector_size(16)));
    Quad quads[4];
    memcpy(quads, part, sizeof quads);
    const Quad quad = (quads[0] + quads[2]) + (quads[1] + quads[3]);
    const float sum = (quad[0] + quad[2]) + (quad[1] + quad[3]);
#else
    Couples left = *this;
    for (int half = kCouples / 2; half; half /= 2) {
      for (int i = 0; i < half; ++i) left.part[i] += left.part[i + half];
    }
    const float sum = left.part[0];
#endif
    return sum * (1.0f / kCouples);
  }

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
