// The kernel of the cubes. It is compiled with:
//   HAS_CATEGORIES             whether any split is categorical
//   BLOCK_WARPS, MIN_BLOCKS    the block size, and the blocks per multiprocessor
#define VECTOR_BYTES 0
#define LANE_PARTS 4

#include "cuda/row_jobs.h"
#include "methods/cubes/cube.h"

extern "C" __global__ void __launch_bounds__(kTileThreads * BLOCK_WARPS, MIN_BLOCKS)
    play_chunks(const Cubes method, const Batch batch) {
  const CubeMemory memory{array_at<Doubles>(warp_memory(batch)), method.slice_players,
                          view_as<Doubles>(warp_scratch(method.walk, batch))};
  for_each_job(method.walk, batch, [&](Word index, Word row, const Word* keys, float* sums) {
    play_cubes(method, method.walk.chunks[index], batch.rows, row, keys, memory, sums);
  });
}
