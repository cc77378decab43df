// For the methods in which a warp takes one row at a time, and not a tile of them.
#pragma once

#include "common/interleaved.h"
#include "cuda/records.h"

// A warp's own memory. Shared memory would take the room of the cache, which the trees need more.
INLINE char* warp_memory(const Batch& batch) {
  return batch.paths + Size(blockIdx.x * BLOCK_WARPS + threadIdx.y) * batch.path_bytes;
}

INLINE Interleaved<Floats> warp_scratch(const Walk& walk, const Batch& batch) {
  return array_at<Floats>(batch.scratch, blockIdx.x * BLOCK_WARPS + threadIdx.y, walk.scratch_size);
}

// Each warp takes one job after another: it calls work(chunk's index, row, keys, sums). The row's
// keys and the chunk's sums lie kTileRows apart.
template <class Work>
INLINE void for_each_job(const Walk& walk, const Batch& batch, Work work) {
  for (const Word n_rows = batch.rows.count;;) {
    const Word job = __shfl_sync(~0u, threadIdx.x == 0 ? atomicAdd(batch.next_job, 1) : 0, 0);
    if (job >= n_rows * walk.n_chunks) return;
    // Warps that run together take the same chunk, and so find what it reads in the cache.
    const Word index = job / n_rows, row = job % n_rows;
    const Size tile = row / kTileRows, place = row % kTileRows;
    const Word* keys = static_cast<Word*>(batch.keys) + tile * batch.n_key_columns * kTileRows;
    const Size first_slot = tile * batch.n_slots + walk.chunks[index].first_slot;
    work(index, row, in_register(keys + place), batch.sums + first_slot * kTileRows + place);
  }
}
