// The kernel of the walks. It is compiled with:
//   LANE_PARTS                    rows per thread
//   PATH_WALK, LEAF_WALK, BACKGROUND_WALK, CURVES or PREDICTION   which walk
//   POINTS, WIDTH, PAIRS          what the path-dependent walk carries
//   STEP_BYTES                    the size of what a walk keeps for each record in its windows
//   INLINE_HEIGHT                 tree levels held in registers
//   NEAR_FRAMES, FAR_FRAMES       levels above those in shared memory, and whether there are more
//   KEY_BITS, HAS_CATEGORIES      how keys are stored and tested
//   SHARED_SUMS, SHARED_KEYS, SHARED_PATH   what else is in shared memory
//   BLOCK_WARPS, MIN_BLOCKS       the walk's block size, and its blocks per multiprocessor
#define VECTOR_BYTES 0

#include "cuda/records.h"
#include "methods/background_walk/walk.h"
#include "methods/leaf_walk/walk.h"
#include "methods/path_walk/walk.h"
#include "methods/prediction/walk.h"
#if CURVES  // last, since each header is pasted in only where it is first included
#include "methods/curves/walk.h"
#endif

#if PATH_WALK
using Method = PathWalk;
constexpr int kLevelsWithoutEdges = 1;  // nothing lies below the lowest splits to ask about them
#elif LEAF_WALK
using Method = LeafWalk;
constexpr int kLevelsWithoutEdges = 0;
#elif BACKGROUND_WALK
using Method = BackgroundWalk;
constexpr int kLevelsWithoutEdges = 0;
static_assert(sizeof(Fork) == STEP_BYTES, "as Python counted");
#elif CURVES
using Method = Curves;
constexpr int kLevelsWithoutEdges = 0;
#else
using Method = Prediction;
constexpr int kLevelsWithoutEdges = 0;
#endif

// Each warp takes one job after another: a tile of rows through a chunk of trees.
extern "C" __global__ void __launch_bounds__(kTileThreads * BLOCK_WARPS, MIN_BLOCKS)
    walk_chunks(const Method method, const Batch batch) {
  const Walk& walk = method.walk;
  extern __shared__ PausedStep block_memory[];
  char* shared = reinterpret_cast<char*>(block_memory) + threadIdx.y * batch.shared_bytes;
  const auto shared_sums = array_at<Floats>(shared);
  const auto shared_keys = array_at<StoredKeys>(shared + batch.shared_keys_at);
  const Size warp = blockIdx.x * BLOCK_WARPS + threadIdx.y;
  char* path = SHARED_PATH ? shared + batch.shared_path_at : batch.paths + warp * batch.path_bytes;

  Tile tile;
  tile.scratch = array_at<Floats>(batch.scratch, warp, walk.scratch_size);
  tile.agreeing = array_at<RowSet>(path);
  path += (1 + 2 * (walk.depth - kLevelsWithoutEdges)) * kTileThreads;
  tile.awaits_second = array_at<bool>(path);
  path += (walk.depth - min(walk.depth, Word(INLINE_HEIGHT))) * kTileThreads;
  tile.paused = reinterpret_cast<PausedStep*>(path);

  for (;;) {
    const Word job = __shfl_sync(~0u, threadIdx.x == 0 ? atomicAdd(batch.next_job, 1) : 0, 0);
    if (job >= batch.n_tiles * walk.n_chunks) return;
    // Warps that run together take the same chunk, and so find its splits in the cache.
    const Chunk chunk = walk.chunks[job / batch.n_tiles];
    const Word index = job % batch.n_tiles;
    const auto keys = array_at<StoredKeys>(batch.keys, index, batch.n_key_columns);
    const auto sums =
        array_at<Floats>(batch.sums, index, batch.n_slots) + batch.n_table_slots + chunk.first_slot;
    tile.keys = SHARED_KEYS ? shared_keys : in_register(keys);
    tile.sums = SHARED_SUMS ? shared_sums : in_register(sums);
    if (SHARED_KEYS) {
      for (Word i = 0; i < batch.n_key_columns; ++i) shared_keys[i] = keys[i];
    }
    tile.start(chunk);
#if PATH_WALK
    PathWalker<POINTS, WIDTH, PAIRS, INLINE_HEIGHT>(method, tile).run(chunk);
#elif LEAF_WALK
    LeafWalker(method, tile).run(chunk);
#elif BACKGROUND_WALK
    walk_background(method, tile, chunk);
#elif CURVES
    CurveWalker(method, tile).run();
#else
    predict(method, tile, chunk);
#endif
    if (SHARED_SUMS) {
      for (Word slot = 0; slot < chunk.n_slots; ++slot) sums[slot] = shared_sums[slot];
    }
  }
}
