// The CUDA driver: three kernels that take a batch from input values to output columns.
//
// _engines/_kernels.py compiles this for each shape of model, and defines:
//   POINTS, WIDTH, PAIRS          which walk; POINTS is 0 for the background walk
//   LANE_PARTS                    rows per thread
//   INLINE_HEIGHT                 tree levels held in registers
//   NEAR_FRAMES, FAR_FRAMES       levels above those in shared memory, and whether there are more
//   KEY_BITS, HAS_CATEGORIES      how keys are stored and tested
//   SHARED_SUMS, SHARED_KEYS, SHARED_PATH   what else is in shared memory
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
  Floats* scratch;  // [warp][...]
  char* paths;      // [warp][...], unless they are in shared memory
  void* output;     // [row][column]
  Word n_tiles, output_is_double;
  // A warp's shared memory holds its sums, then its keys, then its path.
  Word shared_keys_at, shared_path_at, shared_bytes, path_bytes;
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

// This thread's view of the index-th array of `size` elements.
template <class T>
INLINE Interleaved<T> array_at(T* arrays, Size index = 0, Word size = 0) {
  return {arrays + index * size * kTileThreads + threadIdx.x};
}

// Hides how an address was made, or the compiler would make it again at every split.
template <class T>
INLINE Interleaved<T> in_register(Interleaved<T> array) {
  asm("" : "+l"(array.first));
  __builtin_assume(__isGlobal(array.first));
  return array;
}

// Each warp takes one job after another: a tile of rows through a chunk of trees.
extern "C" __global__ void __launch_bounds__(kTileThreads* BLOCK_WARPS, MIN_BLOCKS)
    walk_chunks(const Program program, const Batch batch) {
  extern __shared__ PausedStep block_memory[];
  char* shared = reinterpret_cast<char*>(block_memory) + threadIdx.y * batch.shared_bytes;
  const auto shared_sums = array_at(reinterpret_cast<Floats*>(shared));
  const auto shared_keys = array_at(reinterpret_cast<StoredKeys*>(shared + batch.shared_keys_at));
  const Size warp = blockIdx.x * BLOCK_WARPS + threadIdx.y;
  char* path = SHARED_PATH ? shared + batch.shared_path_at : batch.paths + warp * batch.path_bytes;

  Tile tile;
  tile.scratch = array_at(batch.scratch, warp, program.scratch_size);
  tile.agreeing = array_at(reinterpret_cast<RowSet*>(path));
  // The path-dependent walk has no use for the edges of the lowest splits.
  path += (1 + 2 * (program.depth - (POINTS > 0))) * kTileThreads;
  tile.awaits_second = array_at(reinterpret_cast<bool*>(path));
  path += (program.depth - min(program.depth, Word(INLINE_HEIGHT))) * kTileThreads;
  tile.paused = reinterpret_cast<PausedStep*>(path);

  for (;;) {
    const Word job = __shfl_sync(~0u, threadIdx.x == 0 ? atomicAdd(batch.next_job, 1) : 0, 0);
    if (job >= batch.n_tiles * program.n_chunks) return;
    // Warps that run together take the same chunk, and so find its splits in the cache.
    const Chunk chunk = program.chunks[job / batch.n_tiles];
    const Word index = job % batch.n_tiles;
    const auto keys = array_at(batch.keys, index, program.n_key_columns);
    const auto sums = array_at(batch.sums, index, program.n_slots) + chunk.first_slot;
    tile.keys = SHARED_KEYS ? shared_keys : in_register(keys);
    tile.sums = SHARED_SUMS ? shared_sums : in_register(sums);
    if (SHARED_KEYS) {
      for (Word i = 0; i < program.n_key_columns; ++i) shared_keys[i] = keys[i];
    }
    tile.start(chunk);
#if POINTS
    Walk<POINTS, WIDTH, PAIRS, INLINE_HEIGHT>(program, tile).run(chunk);
#else
    walk_background(program, tile, chunk);
#endif
    if (SHARED_SUMS) {
      for (Word slot = 0; slot < chunk.n_slots; ++slot) sums[slot] = shared_sums[slot];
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
