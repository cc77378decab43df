// Reads records in order, through a small window that is filled ahead of their use.
//
// Some work on a record is the same for every row. Filling the window does it once, and on a GPU
// each thread of the warp does it for a different record, so it costs next to nothing. It also
// turns a wait for memory at every record into one for every window.
#pragma once

#include "common/tile.h"

template <class Record, class Prepared>
class Stream {
 public:
  INLINE Stream() {
#ifdef __CUDACC__
    __shared__ Prepared windows[BLOCK_WARPS][kWindow];
    window = windows[threadIdx.y];
#endif
  }

  INLINE void open(const Record* records, Word begin, Word end) {
    this->records = records;
    this->end = end;
    window_start = begin - kWindow;
    cursor = kWindow;
  }

  // The index of the record that pop() returns next.
  INLINE Word position() const { return window_start + cursor; }

  // Makes the next `count` records safe to pop. What earlier pops returned is no longer valid.
  template <class Prepare>
  INLINE void reserve(int count, const Prepare& prepare) {
    if (cursor + count <= kWindow) return;
    window_start = position();
    cursor = 0;
    const Word left = end - window_start;
#ifdef __CUDACC__
    __syncwarp();
    if (threadIdx.x + kWindow < left) PREFETCH(records + window_start + kWindow + threadIdx.x);
    if (threadIdx.x < left) window[threadIdx.x] = prepare(records[window_start + threadIdx.x]);
    __syncwarp();
#else
    for (Word i = 0; i < left && i < kWindow; ++i) window[i] = prepare(records[window_start + i]);
#endif
  }

  // Returns the first of `count` records, which lie side by side.
  INLINE const Prepared& pop(int count = 1) { return window[(cursor += count) - count]; }

 private:
#ifdef __CUDACC__
  Prepared* window;
#else
  Prepared window[kWindow];
#endif
  const Record* records;
  Word end, window_start;
  int cursor;
};
