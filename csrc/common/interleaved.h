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

// Adds up all of the tile's lanes, always in the same order.
INLINE float sum_over_tile(const Floats& x) {
  FloatPart merged = x.part[0];
  EACH(i, kParts - 1) merged += x.part[i + 1];
#if VECTOR_BYTES
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kPartLanes / 4];
  memcpy(quads, &merged, sizeof merged);
  EACH(i, kPartLanes / 4 - 1) quads[0] += quads[i + 1];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
#else
#ifdef __CUDACC__
  EACH(i, 5) merged += __shfl_xor_sync(~0u, merged, 1 << i);
#endif
  return merged;
#endif
}
