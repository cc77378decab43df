// The CPU driver: takes rows from input values to output columns, a tile at a time.
#pragma once

#include <algorithm>
#include <memory>
#include <stdexcept>

#if defined(__SSE2__) || defined(_M_X64)
#include <xmmintrin.h>
#endif

#include "common/assemble.h"
#include "cpu/records.h"
#include "cpu/workspace.h"
#include "methods/background_walk/walk.h"
#include "methods/chains/cpu.h"
#include "methods/cubes/cpu.h"
#include "methods/curves/walk.h"
#include "methods/descent/cpu.h"
#include "methods/path_walk/walk.h"
#include "methods/prediction/walk.h"
#include "methods/tables/cpu.h"
#include "methods/tables/cpu_few_rows.h"

// The chance of reaching a deep split underflows, and x86 is very slow on denormal numbers.
// Results are flushed but inputs are not, so comparisons with thresholds stay exact.
class FlushToZero {
#if defined(__SSE2__) || defined(_M_X64)
  const unsigned previous = _mm_getcsr();

 public:
  FlushToZero() { _mm_setcsr(previous | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(previous); }
#else
 public:
  FlushToZero() {}
#endif
};

using ChunkWalk = void (*)(const PathWalk&, const Tile&, const Chunk&);

template <int Points, int Width, bool Pairs>
void walk_paths(const PathWalk& method, const Tile& tile, const Chunk& chunk) {
  // Vector stores may alias anything, so the compiler would reload whatever is not a local.
  const PathWalk local_method = method;
  const Tile local_tile = tile;
  // A CPU has registers for two levels, or for one if each holds more.
  constexpr int kInlineHeight = Pairs || Width > 1 ? 1 : 2;
  PathWalker<Points, Width, Pairs, kInlineHeight>(local_method, local_tile).run(chunk);
}

template <int Width, int... Points>
ChunkWalk find_path_walk(const PathWalk& method) {
  ChunkWalk found = nullptr;
  const auto consider = [&](Word points, ChunkWalk alone, ChunkWalk with_pairs) {
    if (method.n_points == points) found = method.has_pairs ? with_pairs : alone;
  };
  (consider(Points, walk_paths<Points, Width, false>, walk_paths<Points, Width, true>), ...);
  return method.width == Width ? found : nullptr;
}

inline ChunkWalk choose_path_walk(const PathWalk& method) {
  if (ChunkWalk walk = find_path_walk<1, NARROW_POINTS>(method)) return walk;
  if (ChunkWalk walk = find_path_walk<kMostWidth, WIDE_POINTS>(method)) return walk;
  throw std::invalid_argument("no walk was compiled for this many points and outputs");
}

// Calls walk_chunk(tile, chunk) for each chunk, with the chunk's slots cleared.
template <class WalkChunk>
void walk_chunks(const Walk& walk, const Workspace& workspace, Floats* sums, WalkChunk walk_chunk) {
  const FlushToZero flush;
  for (const Chunk* chunk = walk.chunks; chunk < walk.chunks + walk.n_chunks; ++chunk) {
    const Tile tile = workspace.tile(sums + chunk->first_slot);
    tile.start(*chunk);
    walk_chunk(tile, *chunk);
  }
}

// Takes the rows that `workspace` has loaded through the program's walk.
inline void walk_tile(const Program& program, const Workspace& workspace, const Rows& rows,
                      Size first_row, Floats* sums) {
  if (const PathWalk* method = program.path_walk) {
    const ChunkWalk walk_chunk = choose_path_walk(*method);
    walk_chunks(method->walk, workspace, sums,
                [&](const Tile& tile, const Chunk& chunk) { walk_chunk(*method, tile, chunk); });
  }
  if (const BackgroundWalk* method = program.background_walk) {
    walk_chunks(method->walk, workspace, sums, [&](const Tile& tile, const Chunk& chunk) {
      walk_background(*method, tile, chunk);
    });
  }
  if (const Descent* method = program.descent) {
    const FlushToZero flush;
    const auto run = method->first_partners ? descend_tile<true> : descend_tile<false>;
    run(*method, workspace.tile(sums), rows, first_row);
  }
  if (const Cubes* method = program.cubes) {
    const FlushToZero flush;
    play_tile(*method, workspace.tile(sums), rows, first_row);
  }
  if (const Chains* method = program.chains) {
    const FlushToZero flush;
    play_tile(*method, workspace.tile(sums), rows, first_row);
  }
  if (const Curves* shared_method = program.curves) {
    const Curves method = *shared_method;  // a local, which no store can alias
    walk_chunks(method.walk, workspace, sums,
                [&](const Tile& tile, const Chunk&) { CurveWalker(method, tile).run(); });
  }
  if (const Prediction* method = program.prediction) {
    walk_chunks(method->walk, workspace, sums,
                [&](const Tile& tile, const Chunk& chunk) { predict(*method, tile, chunk); });
  }
}

// A tile's sums by slot: the tables' and then the walk's.
struct TileSums {
  const Floats* tabled;
  Size stride;
  Word n_tabled;
  const Floats* walked;

  INLINE const Floats& operator[](Word slot) const {
    return slot < n_tabled ? tabled[slot * stride] : walked[slot - n_tabled];
  }
};

// Turns a few columns at a time around, so that each row is written a cache line at a time. A
// wide result is mostly columns that nothing adds to, and those are only cleared. With
// `weights`, each row's values times its weight are added to what is there.
template <class Number>
void assemble(const Assembly& assembly, const TileSums& sums, Size n_rows, Number* output,
              const double* weights) {
  constexpr int kStripColumns = 16;
  if (!weights) std::fill_n(output, n_rows * assembly.n_columns, Number(0));
  for (Word next = 0; next < assembly.n_columns;) {
    PerRow<float> strip[kStripColumns];
    Word columns[kStripColumns];
    int count = 0;
    for (; next < assembly.n_columns && count < kStripColumns; ++next) {
      if (assembly.column_starts[next] == assembly.column_starts[next + 1]) continue;
      strip[count] = bit_cast<PerRow<float>>(column_sum(assembly, next, sums));
      columns[count++] = next;
    }
    for (Size row = 0; row < n_rows; ++row) {
      Number* cells = output + row * assembly.n_columns;
      for (int i = 0; i < count; ++i) {
        const double value = strip[i].at[row] * assembly.column_scales[columns[i]];
        cells[columns[i]] = Number(weights ? cells[columns[i]] + weights[row] * value : value);
      }
    }
  }
}

inline const Walk* walk_of(const Program& program) {
  if (program.path_walk) return &program.path_walk->walk;
  if (program.descent) return &program.descent->walk;
  if (program.cubes) return &program.cubes->walk;
  if (program.chains) return &program.chains->walk;
  if (program.curves) return &program.curves->walk;
  if (program.prediction) return &program.prediction->walk;
  return program.background_walk ? &program.background_walk->walk : nullptr;
}

// The tables take a block of rows at a time, and leave their sums for its tiles to collect.
class TableSums {
 public:
  TableSums(const Program& program, Size n_rows)
      : n_slots(program.tables->n_folded_slots),
        program(program),
        block_rows(
            padded(int(std::min({n_rows, Size(kMostBlockRows), 1 + kMostFloats / n_slots})))),
        stride(block_rows / kLanes | 1),  // odd, to keep slots out of each other's way in the cache
        reader(n_rows > kFewRows ? new TableReader(*program.tables, program.encoding, block_rows)
                                 : nullptr),
        sums(new Floats[stride * n_slots]) {}

  // Tiles must come in order.
  TileSums for_tile(const Rows& rows, Size first_row, const Floats* later_slots) {
    float* const slots = reinterpret_cast<float*>(sums.get());
    if (!reader) {
      std::fill_n(sums.get(), stride * n_slots, Floats{});
      for (Size row = 0; row < rows.count; ++row) {
        read_row(*program.tables, program.encoding, rows, row, slots + row, stride * kLanes);
      }
    } else if (first_row % block_rows == 0) {
      const int count = int(std::min(block_rows, rows.count - first_row));
      reader->read(rows, first_row, count, slots, stride * kLanes);
    }
    return {&sums[first_row % block_rows / kLanes], stride, n_slots, later_slots};
  }

  const Word n_slots;

 private:
  static constexpr Size kMostFloats = 1 << 22;

  const Program& program;
  const Size block_rows, stride;
  const std::unique_ptr<TableReader> reader;  // none for few rows
  const std::unique_ptr<Floats[]> sums;
};

template <class Number>
void explain(const Program& program, const Rows& rows, Number* output, const double* weights) {
  if (!rows.count) return;
  const Assembly& assembly = program.assembly;
  const Walk* walk = walk_of(program);
  const auto tables = program.tables ? std::make_unique<TableSums>(program, rows.count) : nullptr;
  const auto workspace = walk ? std::make_unique<Workspace>(program.encoding, *walk) : nullptr;
  const std::unique_ptr<Floats[]> walked(
      new Floats[assembly.n_slots - (tables ? tables->n_slots : 0)]);
  for (Size row = 0; row < rows.count; row += kLanes) {
    if (walk) {
      workspace->load(rows, row);
      walk_tile(program, *workspace, rows, row, walked.get());
    }
    const TileSums sums =
        tables ? tables->for_tile(rows, row, walked.get()) : TileSums{nullptr, 0, 0, walked.get()};
    assemble(assembly, sums, std::min<Size>(kLanes, rows.count - row),
             output + row * assembly.n_columns, weights ? weights + row : nullptr);
  }
}
