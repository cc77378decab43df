// Lanes: one number for each of several rows, and the few operations that the walks need.
//
// All lanes visit the same split at the same time, so nothing here branches on a row. A value
// has LANE_PARTS parts. A part is a SIMD register of VECTOR_BYTES, or, when that is 0, a plain
// scalar: the form that a CUDA thread uses, and that any C++ compiler can build.
//
// Every fused multiply-add is written out and the compilers are told to add none of their own,
// so a row gets the same bits in whichever lane it sits, on any engine that can fuse.
#pragma once

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#else
#include <math.h>
#include <string.h>
#define NO_UNROLL
#if VECTOR_BYTES > 16
#include <immintrin.h>
#elif VECTOR_BYTES && defined(__aarch64__)
#include <arm_neon.h>
#endif
#if defined(__GNUC__) || defined(__clang__)  // clang-cl defines only the second
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#else
#define INLINE inline
#define UNROLL
#endif
#endif

#if defined(__CUDACC__) || defined(__GNUC__) || defined(__clang__)
#define RARELY(condition) __builtin_expect(condition, 0)
#else
#define RARELY(condition) (condition)
#endif

#if defined(__CUDACC__)
#define PREFETCH(address) asm volatile("prefetch.global.L1 [%0];" ::"l"(address))
#elif defined(__GNUC__) || defined(__clang__)
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define PREFETCH(address) (void)(address)
#endif

#define EACH(i, count) UNROLL for (int i = 0; i < (count); ++i)

using Byte = unsigned char;  // NVRTC has no <cstdint>
using Short = unsigned short;
using Word = unsigned int;
using Size = unsigned long long;

#if VECTOR_BYTES
using FloatPart = float __attribute__((vector_size(VECTOR_BYTES)));
using WordPart = Word __attribute__((vector_size(VECTOR_BYTES)));
using MaskPart = int __attribute__((vector_size(VECTOR_BYTES)));
#else
using FloatPart = float;
using WordPart = Word;
using MaskPart = bool;
#endif

constexpr int kParts = LANE_PARTS;
constexpr int kPartLanes = sizeof(FloatPart) / sizeof(float);
constexpr int kLanes = kParts * kPartLanes;

template <class Part>
struct alignas(VECTOR_BYTES ? VECTOR_BYTES : sizeof(Part) * kParts) Lanes {
  Part part[kParts];
};
using Floats = Lanes<FloatPart>;
using Words = Lanes<WordPart>;
using Mask = Lanes<MaskPart>;

// Returns the lanes whose part i is `expression`. A loop would do, but NVRTC takes seconds to
// unroll the hundreds of them that a walk comes to.
#define SET_PART(index, expression) \
  if constexpr (constexpr int i = index % kParts; index < kParts) result.part[i] = expression
#define RETURN_LANES(Type, expression) \
  Type result;                         \
  SET_PART(0, expression);             \
  SET_PART(1, expression);             \
  SET_PART(2, expression);             \
  SET_PART(3, expression);             \
  return result

template <class To, class From>
INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

INLINE int count_bits(Size bits) {
#if defined(__CUDACC__)
  return __popcll(bits);
#elif defined(__POPCNT__) || (defined(__GNUC__) && !defined(__x86_64__))
  return __builtin_popcountll(bits);
#else  // where that would be a call
  bits -= bits >> 1 & 0x5555555555555555;
  bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333);
  return int(((bits + (bits >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56);
#endif
}

// The place of the lowest bit that is set, or the type's width if none is.
template <class Bits>
INLINE Word lowest_bit(Bits bits) {
  return count_bits(~bits & (bits - 1));
}

// The lanes of a value as a plain array, for the rare work that is done a row at a time.
template <class Number>
struct PerRow {
  Number at[kLanes];
};

// One number for each lane. On a GPU, they must be aligned as the lanes are.
template <class Result, class Number>
INLINE Result load_lanes(const Number* numbers) {
#ifdef __CUDACC__
  return *reinterpret_cast<const Result*>(numbers);
#else
  Result result;
  EACH(i, kParts) memcpy(&result.part[i], numbers + i * kPartLanes, sizeof result.part[i]);
  return result;
#endif
}

// Subtracting zero fills a vector, and unlike adding it leaves every float as it is.
INLINE Floats splat(float x) { RETURN_LANES(Floats, x - FloatPart{}); }
INLINE Words splat(Word x) { RETURN_LANES(Words, x - WordPart{}); }

#define LANE_OPERATOR(Result, op, Operand)                        \
  INLINE Result operator op(const Operand& a, const Operand& b) { \
    RETURN_LANES(Result, a.part[i] op b.part[i]);                 \
  }
LANE_OPERATOR(Floats, +, Floats)
LANE_OPERATOR(Floats, -, Floats)
LANE_OPERATOR(Floats, *, Floats)
LANE_OPERATOR(Words, +, Words)
LANE_OPERATOR(Words, -, Words)
LANE_OPERATOR(Words, &, Words)
LANE_OPERATOR(Words, |, Words)
LANE_OPERATOR(Words, >>, Words)
LANE_OPERATOR(Words, <<, Words)
LANE_OPERATOR(Mask, <, Words)
LANE_OPERATOR(Mask, ==, Words)
LANE_OPERATOR(Mask, &, Mask)
INLINE Floats operator-(const Floats& a) { RETURN_LANES(Floats, -a.part[i]); }

template <class Part>
INLINE Lanes<Part> select(const Mask& mask, const Lanes<Part>& yes, const Lanes<Part>& no) {
  RETURN_LANES(Lanes<Part>, mask.part[i] ? yes.part[i] : no.part[i]);
}

INLINE Mask has_bit(const Words& words, const Words& bit) {
  return ((words >> bit) & splat(1u)) == splat(1u);
}

// Whether multiply_add rounds only once, as a GPU does.
#if defined(__CUDACC__) || VECTOR_BYTES > 16 || (VECTOR_BYTES && defined(__aarch64__))
inline constexpr bool kFuses = true;
#else
inline constexpr bool kFuses = false;
#endif

INLINE FloatPart multiply_add(FloatPart a, FloatPart b, FloatPart c) {
#if defined(__CUDACC__)
  return __fmaf_rn(a, b, c);
#elif VECTOR_BYTES == 64
  return _mm512_fmadd_ps(a, b, c);
#elif VECTOR_BYTES == 32
  return _mm256_fmadd_ps(a, b, c);
#elif VECTOR_BYTES && defined(__aarch64__)
  return FloatPart(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
  return a * b + c;
#endif
}

INLINE Floats multiply_add(const Floats& a, const Floats& b, const Floats& c) {
  RETURN_LANES(Floats, multiply_add(a.part[i], b.part[i], c.part[i]));
}

// A mask as it is kept in memory: a vector for SIMD, and one bit per row for scalars.
#if VECTOR_BYTES
using RowSet = Mask;
INLINE RowSet all_rows() { RETURN_LANES(Mask, ~MaskPart{}); }
INLINE RowSet to_set(const Mask& mask) { return mask; }
INLINE RowSet without(const RowSet& a, const RowSet& b) {
  RETURN_LANES(Mask, a.part[i] & ~b.part[i]);
}
template <class Part>
INLINE Lanes<Part> zero_outside(const RowSet& set, const Lanes<Part>& x) {
  RETURN_LANES(Lanes<Part>, Part(MaskPart(x.part[i]) & set.part[i]));
}
INLINE Mask to_mask(const RowSet& set) { RETURN_LANES(Mask, set.part[i] < 0); }
#else
// Bit 0 is left out, because CUDA can then unpack the others in one instruction.
using RowSet = unsigned char;
INLINE RowSet all_rows() { return 0xff; }
INLINE RowSet to_set(const Mask& mask) {
  Word set = 0;
  EACH(i, kParts) set |= mask.part[i] ? 2u << i : 0;
  return set;
}
INLINE RowSet without(RowSet a, RowSet b) { return a & ~b; }
INLINE Mask to_mask(RowSet set) { RETURN_LANES(Mask, (set & 2u << i) != 0); }
template <class Part>
INLINE Lanes<Part> zero_outside(RowSet set, const Lanes<Part>& x) {
  return select(to_mask(set), x, Lanes<Part>{});
}
#endif
