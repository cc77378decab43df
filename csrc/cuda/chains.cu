// The kernel of the chains. It is compiled with:
//   HAS_CATEGORIES             whether any split is categorical
//   BLOCK_WARPS, MIN_BLOCKS    the block size, and the blocks per multiprocessor
#define VECTOR_BYTES 0
#define LANE_PARTS 4

#include "cuda/row_jobs.h"
#include "methods/chains/chain.h"
#include "methods/chains/walk.h"

extern "C" __global__ void __launch_bounds__(kTileThreads * BLOCK_WARPS, MIN_BLOCKS)
    play_chains_in_chunks(const Chains method, const Batch batch) {
  Arena arena{in_register(reinterpret_cast<ArenaLine*>(warp_memory(batch)))};
  JumpsByLeaf walk(method, arena);
  for_each_job(method.walk, batch, [&](Word index, Word row, const Word* keys, float* sums) {
    const Chunk chunk = method.walk.chunks[index];
    for (Size slot = threadIdx.x; slot < chunk.n_slots; slot += kTileThreads) {
      sums[slot * kTileRows] = 0;
    }
    __syncwarp();
    play_chains(method, chunk, batch.rows, row, keys, walk, arena, sums);
  });
}
