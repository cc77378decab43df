// The CUDA driver: three kernels that take a batch from input values to output columns.
//
// _engines/_kernels.py compiles this for each shape of model, and defines:
//   POINTS, WIDTH, PAIRS          which walk; POINTS is 0 for the background walk
//   LANE_PARTS                    rows per thread
//   INLINE_HEIGHT                 tree levels held in registers
//   KEY_BITS, HAS_CATEGORIES      how keys are stored and tested
//   SHARED_SUMS, SHARED_AGREEING  what fits in shared memory
//   BLOCK_WARPS, MIN_BLOCKS       the walk's block size, and its blocks per multiprocessor
#define VECTOR_BYTES 0

#include "background.h"
#include "table.h"
#include "walk.h"

struct Batch {
  Rows rows;
  StoredKeys* keys;  // [tile][key column][thread]
  Floats* sums;      // [tile][slot][thread]
  Word* next_job;
  // Working memory for each warp of the walk's grid.
  Floats* scratch;
  Word* bookmarks;
  RowSet* agreeing;
  void* output;  // [row][column]
  Word n_tiles, output_is_double;
  Word shared_slots, unused;
};

// Blocks of the first and last kernel take one tile, and this many columns.
constexpr int kEncodeColumns = 8;
constexpr int kAssembleColumns = 32, kAssembleWarps = 8;

extern "C" __global__ void encode_keys(const Program program, const Batch batch) {
  if (blockIdx.x + threadIdx.x + threadIdx.y == 0) *batch.next_job = 0;
  const Word blocks_per_tile = (program.n_key_columns + kEncodeColumns - 1) / kEncodeColumns;
  const Size tile = blockIdx.x / blocks_per_tile;
  const Word column = blockIdx.x % blocks_per_tile * kEncodeColumns + threadIdx.y;
  if (column >= program.n_key_columns) return;
  Words keys;
  encode<kLanes>(program, batch.rows, tile * kTileRows + threadIdx.x * kLanes, column, keys.part);
  batch.keys[(tile * program.n_key_columns + column) * kTileThreads + threadIdx.x] = narrow(keys);
}

// Each warp takes one job after another: a tile of rows through a chunk of trees. Warps share
// nothing but the queue, and the threads of a warp share nothing at all.
extern "C" __global__ void __launch_bounds__(kTileThreads* BLOCK_WARPS, MIN_BLOCKS)
    walk_chunks(const Program program, const Batch batch) {
  extern __shared__ Floats shared[];
  const Size warp = blockIdx.x * BLOCK_WARPS + threadIdx.y;
  const Word n_edges = 1 + 2 * program.depth;
  const auto part_of = [](auto* memory, Size part, Word size) {
    return memory + part * size * kTileThreads + threadIdx.x;
  };
  RowSet* shared_agreeing =
      reinterpret_cast<RowSet*>(shared + BLOCK_WARPS * batch.shared_slots * kTileThreads);

  Tile tile;
  tile.scratch = {part_of(batch.scratch, warp, program.scratch_size)};
  tile.bookmarks = {part_of(batch.bookmarks, warp, program.depth)};
  tile.agreeing = {SHARED_AGREEING ? part_of(shared_agreeing, threadIdx.y, n_edges)
                                   : part_of(batch.agreeing, warp, n_edges)};
  for (;;) {
    const Word job = __shfl_sync(~0u, threadIdx.x == 0 ? atomicAdd(batch.next_job, 1) : 0, 0);
    if (job >= batch.n_tiles * program.n_chunks) return;
    // Warps that run together take the same chunk, and so find its splits in the cache.
    const Chunk chunk = program.chunks[job / batch.n_tiles];
    const Word index = job % batch.n_tiles;
    const auto sums = Interleaved<Floats>{part_of(batch.sums, index, program.n_slots)} + chunk.first_slot;
    tile.keys = {part_of(batch.keys, index, program.n_key_columns)};
    // Hiding how this address was made stops the compiler from making it again at every split.
    asm("" : "+l"(tile.keys.first));
    __builtin_assume(__isGlobal(tile.keys.first));
    tile.sums = {SHARED_SUMS ? part_of(shared, threadIdx.y, batch.shared_slots) : sums.first};
    tile.start(chunk);
#if POINTS
    Walk<POINTS, WIDTH, PAIRS, INLINE_HEIGHT>(program, tile).run(chunk);
#else
    walk_background(program, tile, chunk);
#endif
    if (SHARED_SUMS) {
      for (Word slot = 0; slot < chunk.n_slots; ++slot) sums[slot] = tile.sums[slot];
    }
  }
}

// Sums lie row beside row, and the output lies column beside column. Turning a patch around in
// shared memory keeps both the reads and the writes contiguous.
extern "C" __global__ void assemble_columns(const Program program, const Batch batch) {
  __shared__ float patch[kTileRows][kAssembleColumns + 1];
  const Word blocks_per_tile = (program.n_columns + kAssembleColumns - 1) / kAssembleColumns;
  const Size tile = blockIdx.x / blocks_per_tile, first_row = tile * kTileRows;
  const Word first_column = blockIdx.x % blocks_per_tile * kAssembleColumns;
  const Word n_columns = min(Word(kAssembleColumns), program.n_columns - first_column);
  const Word n_rows = min(Size(kTileRows), batch.rows.count - first_row);

  const Floats* sums = batch.sums + tile * program.n_slots * kTileThreads + threadIdx.x;
  if (threadIdx.x * kLanes < n_rows) {
    for (Word column = threadIdx.y; column < n_columns; column += kAssembleWarps) {
      const Floats total = column_sum(program, first_column + column, sums, kTileThreads);
      EACH(i, kLanes) patch[threadIdx.x * kLanes + i][column] = total.part[i];
    }
  }
  __syncthreads();
  if (threadIdx.x >= n_columns) return;
  const double scale = program.column_scales[first_column + threadIdx.x];
  for (Word row = threadIdx.y; row < n_rows; row += kAssembleWarps) {
    const Size cell = (first_row + row) * program.n_columns + first_column + threadIdx.x;
    const double value = patch[row][threadIdx.x] * scale;
    if (batch.output_is_double) {
      static_cast<double*>(batch.output)[cell] = value;
    } else {
      static_cast<float*>(batch.output)[cell] = float(value);
    }
  }
}
