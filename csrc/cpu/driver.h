// The CPU driver: takes rows from input values to output columns, a tile at a time.
#pragma once

#include <algorithm>
#include <memory>
#include <stdexcept>

#include "common/assemble.h"
#include "common/parallel.h"
#include "cpu/flush_to_zero.h"
#include "cpu/records.h"
#include "cpu/workspace.h"
#include "methods/background_walk/walk.h"
#include "methods/chains/cpu.h"
#include "methods/cubes/cpu.h"
#include "methods/curves/walk.h"
#include "methods/descent/cpu.h"
#include "methods/leaf_walk/walk.h"
#include "methods/path_walk/walk.h"
#include "methods/prediction/walk.h"
#include "methods/tables/cpu.h"
#include "methods/tables/cpu_few_rows.h"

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

// Takes the rows that `workspace` has loaded through some chunks of the program's walk.
inline void walk_tile(const Program& program, Span<const Chunk> chunks, const Workspace& workspace,
                      const Rows& rows, Size first_row, Floats* sums) {
  const FlushToZero flush;
  const auto for_each_chunk = [&](auto walk_chunk) {
    for (const Chunk& chunk : chunks) {
      const Tile tile = workspace.tile(sums + chunk.first_slot);
      tile.start(chunk);
      walk_chunk(tile, chunk);
    }
  };
  if (const PathWalk* method = program.path_walk) {
    const ChunkWalk walk_chunk = choose_path_walk(*method);
    for_each_chunk([&](const Tile& tile, const Chunk& chunk) { walk_chunk(*method, tile, chunk); });
  }
  if (const LeafWalk* method = program.leaf_walk) {
    for_each_chunk(
        [&](const Tile& tile, const Chunk& chunk) { LeafWalker(*method, tile).run(chunk); });
  }
  if (const BackgroundWalk* method = program.background_walk) {
    for_each_chunk(
        [&](const Tile& tile, const Chunk& chunk) { walk_background(*method, tile, chunk); });
  }
  if (const Descent* method = program.descent) {
    const auto run = method->first_partners ? descend_tile<true> : descend_tile<false>;
    run(*method, chunks, workspace.tile(sums), rows, first_row);
  }
  if (const Cubes* method = program.cubes) {
    play_tile(*method, chunks, workspace.tile(sums), rows, first_row);
  }
  if (const Chains* method = program.chains) {
    play_tile(*method, chunks, workspace.tile(sums), rows, first_row);
  }
  if (const Curves* shared_method = program.curves) {
    const Curves method = *shared_method;  // a local, which no store can alias
    for_each_chunk([&](const Tile& tile, const Chunk&) { CurveWalker(method, tile).run(); });
  }
  if (const Prediction* method = program.prediction) {
    for_each_chunk([&](const Tile& tile, const Chunk& chunk) { predict(*method, tile, chunk); });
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
  const FlushToZero flush;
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
  if (program.leaf_walk) return &program.leaf_walk->walk;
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

inline Size count_walked_slots(const Program& program) {
  return program.assembly.n_slots - (program.tables ? program.tables->n_folded_slots : 0);
}

// If `walked` is not null, it has the walk's sums for each tile of the rows already.
template <class Number>
void explain_on_one_thread(const Program& program, const Rows& rows, const Floats* walked,
                           Number* output, const double* weights) {
  const Assembly& assembly = program.assembly;
  const Walk* walk = walked ? nullptr : walk_of(program);
  const Size n_walked = count_walked_slots(program);
  const auto tables = program.tables ? std::make_unique<TableSums>(program, rows.count) : nullptr;
  const auto workspace = walk ? std::make_unique<Workspace>(program.encoding, *walk) : nullptr;
  const std::unique_ptr<Floats[]> own(new Floats[walk ? n_walked : 0]);
  for (Size row = 0; row < rows.count; row += kLanes) {
    if (walk) {
      workspace->load(rows, row);
      walk_tile(program, {walk->chunks, walk->n_chunks}, *workspace, rows, row, own.get());
    }
    const Floats* const of_tile = walked ? walked + row / kLanes * n_walked : own.get();
    const TileSums sums =
        tables ? tables->for_tile(rows, row, of_tile) : TileSums{nullptr, 0, 0, of_tile};
    assemble(assembly, sums, std::min<Size>(kLanes, rows.count - row),
             output + row * assembly.n_columns, weights ? weights + row : nullptr);
  }
}

// Several tasks for each thread even out the threads' finishing times.
constexpr Size kTasksPerThread = 4;

// Shares out the chunks of trees, if the rows' tiles are too few to keep the threads busy. Returns
// the walk's sums for each tile, or null if it is better to share out the rows.
inline std::unique_ptr<Floats[]> walk_by_chunks(const Program& program, const Rows& rows,
                                                int n_threads) {
  constexpr Size kMostBytes = 1 << 26;
  const Walk* const walk = walk_of(program);
  const Size n_tiles = (rows.count + kLanes - 1) / kLanes, n_slots = count_walked_slots(program);
  const bool fits = n_tiles == 1 || n_tiles * n_slots * sizeof(Floats) <= kMostBytes;
  if (!walk || n_threads == 1 || n_tiles >= kTasksPerThread * n_threads || !fits) return nullptr;
  const Size n_runs = std::min<Size>(walk->n_chunks, 1 + kTasksPerThread * n_threads / n_tiles);
  std::unique_ptr<Floats[]> sums(new Floats[n_tiles * n_slots]);
  in_parallel(n_runs * n_tiles, n_threads, [&](Size task) {
    const Size run = task / n_tiles, tile = task % n_tiles;
    const Span<const Chunk> chunks{walk->chunks, walk->n_chunks};
    Workspace workspace(program.encoding, *walk);
    workspace.load(rows, tile * kLanes);
    walk_tile(program, chunks.slice(chunks.size * run / n_runs, chunks.size * (run + 1) / n_runs),
              workspace, rows, tile * kLanes, &sums[tile * n_slots]);
  });
  return sums;
}

template <class Number>
void explain(const Program& program, const Rows& rows, Number* output, const double* weights,
             int n_threads) {
  if (!rows.count) return;
  const std::unique_ptr<Floats[]> walked = walk_by_chunks(program, rows, n_threads);
  // Tables are fetched once for each task, so without a walk each thread gets a single task.
  const Size n_tasks =
      n_threads > 1 && walk_of(program) && !walked ? kTasksPerThread * n_threads : n_threads;
  const Size step = (1 + (rows.count - 1) / (n_tasks * kLanes)) * kLanes;
  in_parallel((rows.count + step - 1) / step, n_threads, [&](Size task) {
    const Size first = task * step;
    Rows some = rows;
    some.data += (long long)first * rows.row_stride,
        some.count = std::min(step, rows.count - first);
    const Floats* const own =
        walked ? &walked[first / kLanes * count_walked_slots(program)] : nullptr;
    explain_on_one_thread(program, some, own, output + first * program.assembly.n_columns,
                          weights ? weights + first : nullptr);
  });
}
