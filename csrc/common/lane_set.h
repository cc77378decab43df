// Some of a tile's lanes, as the bits of a number. That is quicker to branch on than a RowSet's
// vectors, and takes far less room.
#pragma once

#include "common/lanes.h"

#if !VECTOR_BYTES

using LaneSet = RowSet;
INLINE LaneSet to_lanes(const Mask& mask) { return to_set(mask); }

#else

using LaneSet = Word;

INLINE Word part_bits(MaskPart mask) {
#if VECTOR_BYTES == 64
  return _mm512_movepi32_mask(__m512i(mask));
#elif VECTOR_BYTES == 32
  return _mm256_movemask_ps(__m256(mask));
#else
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

INLINE bool has_negative(MaskPart x) { return part_bits(VECTOR_BYTES > 16 ? x : x < 0); }

INLINE LaneSet to_lanes(const Mask& mask) {
  LaneSet set = 0;
  EACH(i, kParts) set |= part_bits(mask.part[i]) << i * kPartLanes;
  return set;
}

#if VECTOR_BYTES == 64
template <class Part>
INLINE Lanes<Part> zero_outside(LaneSet set, const Lanes<Part>& x) {
  RETURN_LANES(Lanes<Part>, Part(_mm512_maskz_mov_epi32(set >> 16 * i, __m512i(x.part[i]))));
}
#else
struct alignas(VECTOR_BYTES) PartMasks {
  static constexpr Word kCount = 1 << kPartLanes;
  int lanes[kCount][kPartLanes] = {};

  constexpr PartMasks() {
    for (Word bits = 0; bits < kCount; ++bits) {
      for (int lane = 0; lane < kPartLanes; ++lane) lanes[bits][lane] = -int(bits >> lane & 1);
    }
  }
  INLINE MaskPart operator[](Word bits) const { return bit_cast<MaskPart>(lanes[bits % kCount]); }
};
inline constexpr PartMasks kPartMasks;

template <class Part>
INLINE Lanes<Part> zero_outside(LaneSet set, const Lanes<Part>& x) {
  RETURN_LANES(Lanes<Part>, Part(MaskPart(x.part[i]) & kPartMasks[set >> kPartLanes * i]));
}
#endif

#endif

INLINE LaneSet all_if(bool all) { return LaneSet(-int(all)); }
