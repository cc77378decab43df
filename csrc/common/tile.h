// A tile: the rows that move through the trees together, and the memory that they work in.
#pragma once

#include "common/gather.h"
#include "common/interleaved.h"
#include "common/records.h"
#include "common/stored_keys.h"

#ifndef __CUDACC__
#include <new>
#define NEAR_FRAMES 0
#define FAR_FRAMES true
#endif

// Copies something that is the same for all of the tile's threads, for them all to read.
template <class T>
INLINE void copy_for_tile(PausedStep& to, const T& from) {
  static_assert(sizeof(T) <= sizeof(PausedStep), "a step has to fit");
#ifdef __CUDACC__
  const Word* words = reinterpret_cast<const Word*>(&from);
  __syncwarp();
  if (threadIdx.x < sizeof(T) / sizeof(Word)) to.words[threadIdx.x] = words[threadIdx.x];
  __syncwarp();
#else
  new (&to) T(from);
#endif
}

// The lanes whose keys the test sends first.
INLINE Mask passes(const Walk& walk, const Test& test, const Words& key) {
  if (!RARELY(test.is_categorical())) {
    return key - splat(test.low) < splat(test.span);
  }
  const Words rank = key >> splat(walk.key_shift);
  if (test.span == 1) return has_bit(splat(test.low), rank);
  return has_bit(gather(walk.sets + test.low, rank >> splat(5u)), rank & splat(31u));
}

// How the rows answer a split's test.
struct Decision {
  Mask goes_first;
  RowSet on_path;  // rows that agreed with every earlier split on this feature
};

struct Tile {
  Interleaved<StoredKeys> keys;  // by key column
  Interleaved<Floats> sums;      // by slot
  // By edge: rows that agree with it and with those above it on the same feature. Entry 0 is all.
  Interleaved<RowSet> agreeing;
  Interleaved<Floats> scratch;
  // By level: the splits that the path-dependent walk has paused at, and which of them have yet
  // to walk their second child.
  PausedStep* paused;
  Interleaved<bool> awaits_second;

  INLINE void start(const Chunk& chunk) const {
    for (Word slot = 0; slot < chunk.n_slots; ++slot) sums[slot] = Floats{};
    agreeing[0] = all_rows();
  }

  // Where there are too many keys for shared memory, asks for the whole tile's ahead of time.
  INLINE void prefetch_keys([[maybe_unused]] const Test& test) const {
#if defined(__CUDACC__) && !SHARED_KEYS
    const char* line = reinterpret_cast<const char*>(&keys[test.column] - threadIdx.x);
    EACH(i, int(sizeof(StoredKeys))) PREFETCH(line + 32 * i);
#endif
  }

  INLINE Decision decide(const Walk& walk, const Test& test) const {
    return {passes(walk, test, widen(keys[test.column])), agreeing[test.earlier()]};
  }

  // Records a decision for the splits and leaves below it.
  INLINE void remember(const Decision& decision, Word level) const {
    const RowSet first = to_set(decision.goes_first);
    const Interleaved<RowSet> edges = agreeing + 2 * level;
    edges[1] = decision.on_path & first;
    edges[2] = without(decision.on_path, first);
  }

  // The addition is never fused with a product, since an atomic add cannot be.
  INLINE void credit(Word slot, const Floats& amount) const {
#if defined(__CUDACC__) && !SHARED_SUMS
    // No other thread touches these sums, so the order is fixed. An atomic add is used because,
    // unlike a load and a store, it does not make the thread wait for global memory.
#if __CUDA_ARCH__ >= 900 && LANE_PARTS == 4
    atomicAdd(reinterpret_cast<float4*>(&sums[slot]), bit_cast<float4>(amount));
#elif __CUDA_ARCH__ >= 900 && LANE_PARTS == 2
    atomicAdd(reinterpret_cast<float2*>(&sums[slot]), bit_cast<float2>(amount));
#else
    EACH(i, kParts) atomicAdd(&sums[slot].part[i], amount.part[i]);
#endif
#else
    sums[slot] = sums[slot] + amount;
#endif
  }
};
