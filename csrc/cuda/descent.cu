// The kernel of the descent. It is compiled with:
//   PAIRS                      whether there are interactions
//   HAS_CATEGORIES             whether any split is categorical
//   SHARED_PATH                whether the forks are in shared memory
//   BLOCK_WARPS, MIN_BLOCKS    the block size, and the blocks per multiprocessor
#define VECTOR_BYTES 0
#define LANE_PARTS 4
#define KEY_BITS 32
#define SHARED_KEYS 0
#define SHARED_SUMS 0

#include "cuda/records.h"
#include "methods/descent/descent.h"

#ifndef SPLITS_PER_ROUND
#define SPLITS_PER_ROUND 2
#endif

using Pair = Descender<PAIRS>;

// Pairs differ in their work, so a thread that has finished one takes the next that is left.
INLINE void run_pairs(Pair& pair, const DescentJob& job, Word first, Word count, float* terms) {
  __syncwarp();
  Move next = kDone;
  for (Word n_taken = 0;;) {
    const Word idle = __ballot_sync(~0u, next == kDone);
    if (idle == ~0u && n_taken >= count) break;
    const Word own = n_taken + __popc(idle & ((1u << threadIdx.x) - 1));
    n_taken = min(count, n_taken + __popc(idle));
    if (next == kDone && own < count) next = pair.start(job, first + own, terms + own);

    EACH(i, SPLITS_PER_ROUND) {
      if (next == kAtSplit) next = pair.split(job);
    }
    if (next == kAtLeaf) next = pair.leaf(job);
    if (next == kJoin) next = pair.join(job);
    if (next == kTurn) next = pair.turn(job);
    if (next == kAtRoot) next = pair.root(job);
  }
  __syncwarp();
}

// Each warp takes one job after another: a row through a chunk of trees.
extern "C" __global__ void __launch_bounds__(kTileThreads* BLOCK_WARPS, MIN_BLOCKS)
    descend_chunks(const Descent method, const Batch batch) {
  extern __shared__ PausedStep block_memory[];
  char* shared = reinterpret_cast<char*>(block_memory) + threadIdx.y * batch.shared_bytes;
  const Size warp = blockIdx.x * BLOCK_WARPS + threadIdx.y;
  char* path = SHARED_PATH ? shared : batch.paths + warp * batch.path_bytes;
  const auto terms = array_at<Floats>(batch.scratch, warp, method.walk.scratch_size);
  Pair pair;
  pair.prepare(method, array_at<Pair::Giver>(path),
               array_at<Pair::Fork>(path + method.n_places * kTileThreads * sizeof(Pair::Giver)));

  for (const Word n_rows = batch.rows.count;;) {
    const Word job = __shfl_sync(~0u, threadIdx.x == 0 ? atomicAdd(batch.next_job, 1) : 0, 0);
    if (job >= n_rows * method.walk.n_chunks) return;
    // Warps that run together take the same chunk, and so find its splits in the cache.
    const Word index = job / n_rows, row = job % n_rows;
    const Size tile = row / kTileRows, place = row % kTileRows;
    const Word* keys = static_cast<Word*>(batch.keys) + tile * batch.n_key_columns * kTileRows;
    const DescentJob own{method, in_register(keys + place), method.walk.chunks[index]};
    const Size first_slot = tile * batch.n_slots + batch.n_table_slots + own.chunk.first_slot;
    descend(method, index, batch.rows, row, terms, batch.sums + first_slot * kTileRows + place,
            [&](Word first, Word count) {
              run_pairs(pair, own, first, count, (float*)(terms.first - threadIdx.x));
            });
  }
}
