// The kernel of the descent. It is compiled with:
//   PAIRS                      whether there are interactions
//   HAS_CATEGORIES             whether any split is categorical
//   BLOCK_WARPS, MIN_BLOCKS    the block size, and the blocks per multiprocessor
#define VECTOR_BYTES 0
#define LANE_PARTS 4
#define KEY_BITS 32
#define SHARED_KEYS 0
#define SHARED_SUMS 0

#include "cuda/row_jobs.h"
#include "methods/descent/descent.h"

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

    if (next == kAtSplit) next = pair.split(job);
    if (next == kAtLeaf) next = pair.leaf(job);
    if (next == kJoin) next = pair.join(job);
    if (next == kTurn) next = pair.turn(job);
    if (next == kAtRoot) next = pair.root(job);
  }
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(kTileThreads * BLOCK_WARPS, MIN_BLOCKS)
    descend_chunks(const Descent method, const Batch batch) {
  char* const givers = warp_memory(batch);
  char* const forks = givers + method.n_places * kTileThreads * sizeof(Pair::Giver);
  const Interleaved<Floats> terms = warp_scratch(method.walk, batch);
  Pair pair;
  pair.prepare(method, array_at<Pair::Giver>(givers), array_at<Pair::Fork>(forks));
  for_each_job(method.walk, batch, [&](Word index, Word row, const Word* keys, float* sums) {
    const DescentJob job{method, keys, method.walk.chunks[index]};
    descend(method, index, batch.rows, row, terms, sums, [&](Word first, Word count) {
      run_pairs(pair, job, first, count, reinterpret_cast<float*>(terms.first - threadIdx.x));
    });
  });
}
