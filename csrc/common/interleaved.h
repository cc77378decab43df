// How the threads of a tile share its arrays. On a CPU a tile has one thread.
#pragma once

#include "common/records.h"

#ifdef __CUDACC__
constexpr int kTileThreads = kWarpThreads;
#else
constexpr int kTileThreads = 1;
#endif
[[maybe_unused]] constexpr bool kIsGpu = kTileThreads > 1;
inline constexpr int kTileRows = kTileThreads * kLanes;

// One thread's view of an array that is interleaved with those of the tile's other threads.
template <class T>
struct Interleaved {
  T* first;
  INLINE T& operator[](Word index) const { return first[Size(index) * kTileThreads]; }
  INLINE Interleaved operator+(Word count) const { return {&(*this)[count]}; }
  INLINE Interleaved operator-(Word count) const { return {first - Size(count) * kTileThreads}; }
};

#ifdef __CUDACC__
// This thread's view of the index-th array of `size` elements.
template <class T>
INLINE Interleaved<T> array_at(void* arrays, Size index = 0, Word size = 0) {
  return {static_cast<T*>(arrays) + index * size * kTileThreads + threadIdx.x};
}
#endif

// Hides how an address in global memory was made, or CUDA would make it again at every split.
template <class T>
INLINE T* in_register(T* address) {
#ifdef __CUDACC__
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

template <class T>
INLINE Interleaved<T> in_register(Interleaved<T> array) {
  return {in_register(array.first)};
}

// For a sum in global memory that no other thread touches, so that the order is fixed. Unlike a
// load and a store, an atomic add does not make a GPU's thread wait.
template <class Number>
INLINE void add_without_waiting(Number& sum, Number amount) {
#ifdef __CUDACC__
  atomicAdd(&sum, amount);
#else
  sum += amount;
#endif
}

INLINE void wait_for_tile() {
#ifdef __CUDACC__
  __syncwarp();
#endif
}

INLINE Word thread_in_tile() {
#ifdef __CUDACC__
  return threadIdx.x;
#else
  return 0;
#endif
}

// A bit for each of the tile's threads on which the condition holds.
INLINE Word threads_where(bool condition) {
#ifdef __CUDACC__
  return __ballot_sync(~0u, condition);
#else
  return condition;
#endif
}

// What one of the tile's threads has for x. They must all ask together.
template <class Number>
INLINE Number from_thread([[maybe_unused]] Word thread, Number x) {
#ifdef __CUDACC__
  return __shfl_sync(~0u, x, thread);
#else
  return x;
#endif
}

// The same memory, as room for elements of another type.
template <class To, class From>
INLINE Interleaved<To> view_as(Interleaved<From> array) {
  return {reinterpret_cast<To*>(array.first - thread_in_tile()) + thread_in_tile()};
}

// The parts in which a tile's threads hold one float for each thread of a GPU's warp.
inline constexpr int kWarpParts = kWarpThreads / (kTileThreads * kPartLanes);

// Adds up `Count` floats, one in each thread of a warp or else side by side in `parts`. Every
// engine adds the upper half to the lower until one is left, so they all round alike.
template <int Count>
INLINE float sum_by_halves(const FloatPart* parts) {
#ifdef __CUDACC__
  float sum = parts[0];
  UNROLL for (int half = Count / 2; half; half /= 2) sum += __shfl_xor_sync(~0u, sum, half);
  return sum;
#else
#if VECTOR_BYTES
  using Piece = float __attribute__((vector_size(16)));
#else
  using Piece = float;
#endif
  constexpr int kPieces = Count * sizeof(float) / sizeof(Piece);
  Piece pieces[kPieces];
  memcpy(pieces, parts, sizeof pieces);
  UNROLL for (int half = kPieces / 2; half; half /= 2) {
    EACH(i, half) pieces[i] += pieces[i + half];
  }
#if VECTOR_BYTES
  return (pieces[0][0] + pieces[0][2]) + (pieces[0][1] + pieces[0][3]);
#else
  return pieces[0];
#endif
#endif
}
