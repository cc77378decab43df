// table[index], where each lane has an index of its own.
#pragma once

#include "common/records.h"

template <class Part, class Number>
INLINE Part gather_part(const Number* table, WordPart index) {
#if VECTOR_BYTES == 64
  return Part(_mm512_mask_i32gather_epi32(__m512i{}, 0xffff, __m512i(index), table, 4));
#elif VECTOR_BYTES == 32
  return Part(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(index), 4));
#elif VECTOR_BYTES
  return Part{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
#else
  return table[index];
#endif
}

INLINE Words gather(const Word* table, const Words& index) {
  RETURN_LANES(Words, gather_part<WordPart>(table, index.part[i]));
}

INLINE Floats gather(const float* table, const Words& index) {
  RETURN_LANES(Floats, gather_part<FloatPart>(table, index.part[i]));
}

#if VECTOR_BYTES >= 32

// A short table fits in registers, and shuffling those is several times as fast as a gather.
// Each further bit of the index chooses between two halves.
constexpr int kShuffleBits = VECTOR_BYTES == 64 ? 5 : 3;
static_assert(1 << kShuffleBits <= kLookUpPadding);

template <int Bits>
INLINE FloatPart shuffle(const float* table, WordPart index) {
  if constexpr (Bits > kShuffleBits) {
    const MaskPart upper = MaskPart(index << (32 - Bits)) < 0;
    return upper ? shuffle<Bits - 1>(table + (1 << (Bits - 1)), index)
                 : shuffle<Bits - 1>(table, index);
  } else {
#if VECTOR_BYTES == 64
    return _mm512_permutex2var_ps(_mm512_loadu_ps(table), __m512i(index),
                                  _mm512_loadu_ps(table + 16));
#else
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), __m256i(index));
#endif
  }
}

// Gathers from a table of 2^bits entries. May read up to kLookUpPadding entries past its end.
template <int Bits = kShuffleBits>
INLINE Floats look_up(const float* table, Word bits, const Words& index) {
  if constexpr (Bits > kShuffleBits + 2) {
    return gather(table, index);
  } else {
    if (bits > Bits) return look_up<Bits + 1>(table, bits, index);
    RETURN_LANES(Floats, shuffle<Bits>(table, index.part[i]));
  }
}

#else

INLINE Floats look_up(const float* table, Word, const Words& index) { return gather(table, index); }

#endif
