// The kernel of the tables. It is compiled with:
//   LANE_PARTS               a tile's rows, in 32s
//   TABLE_THREADS, QUADS     the block size, and each thread's rows in fours
//   PAGE_PATCHES, PAGE_BYTES the patches that are copied to shared memory at once, and their room
//   ENTRY_COPIES             how often each entry stands there
#define VECTOR_BYTES 0

#include "cuda/records.h"
#include "methods/tables/cuda.h"

// A block takes `warps_with_rows` warps' rows through one chunk. Blocks that run together take the
// same chunk, and so find its patches in the cache.
extern "C" __global__ void __launch_bounds__(TABLE_THREADS, 1)
    read_tables(const LookupTables tables, const Batch batch) {
  constexpr Word kQuadStride = kTileThreads * kQuadRows, kQuadTiles = kQuadStride / kTileRows;
  const Word blocks_per_chunk = gridDim.x / tables.n_chunks, warp = threadIdx.x / kTileThreads;
  const Size warp_row =
      (Size(blockIdx.x % blocks_per_chunk) * batch.warps_with_rows + warp) * kQuadStride * QUADS;
  const Size row = warp_row + threadIdx.x % kTileThreads * kQuadRows, tile = row / kTileRows;
  const Places places{
      batch.table_keys + tile * batch.n_key_columns * kTileRows + row % kTileRows,
      batch.sums + tile * batch.n_slots * kTileRows + row % kTileRows,
      Size(kQuadTiles) * batch.n_key_columns * kTileRows,
      Size(kQuadTiles) * batch.n_slots * kTileRows,
  };
  // The vote tells the compiler that a warp's threads never part.
  read_chunk(tables, tables.chunks[blockIdx.x / blocks_per_chunk], places,
             __any_sync(~0u, warp < batch.warps_with_rows && warp_row < batch.rows.count));
}
