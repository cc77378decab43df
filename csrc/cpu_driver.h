// The CPU driver: takes rows from input values to output columns, a tile at a time.
#pragma once

#include <algorithm>
#include <memory>
#include <stdexcept>

#if defined(__SSE2__) || defined(_M_X64)
#include <xmmintrin.h>
#endif

#include "background.h"
#include "table.h"
#include "walk.h"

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

// The memory behind a Tile.
class Workspace {
 public:
  Workspace(const Program& program, Word n_slots)
      : program(program),
        keys(new StoredKeys[program.n_key_columns]),
        sums(new Floats[n_slots]),
        scratch(new Floats[program.scratch_size]),
        agreeing(new RowSet[1 + 2 * program.depth]),
        paused(new PausedStep[program.depth]),
        awaits_second(new bool[program.depth]) {}

  void load(const Rows& rows, Size first_row) {
    constexpr int kStep = std::min(kLanes, 8);  // as many searches as there are registers for
    const int n_rows = std::min<Size>(kLanes, rows.count - first_row);
    for (Word column = 0; column < program.n_key_columns; ++column) {
      PerRow<Word> encoded{};
      for (int i = 0; i < n_rows; i += kStep) {
        encode<kStep>(program, rows, first_row + i, column, encoded.at + i);
      }
      keys[column] = bit_cast<Words>(encoded);
    }
  }

  Tile tile(Word first_slot) const {
    return {{keys.get()}, {&sums[first_slot]}, {agreeing.get()}, {scratch.get()},
            paused.get(), {awaits_second.get()}};
  }

 private:
  const Program& program;
  std::unique_ptr<StoredKeys[]> keys;
  std::unique_ptr<Floats[]> sums, scratch;
  std::unique_ptr<RowSet[]> agreeing;
  std::unique_ptr<PausedStep[]> paused;
  std::unique_ptr<bool[]> awaits_second;
};

using ChunkWalk = void (*)(const Program&, const Tile&, const Chunk&);

template <int Points, int Width, bool Pairs>
void walk_paths(const Program& program, const Tile& tile, const Chunk& chunk) {
  // Vector stores may alias anything, so the compiler would reload whatever is not a local.
  const Program local_program = program;
  const Tile local_tile = tile;
  // A CPU has registers for two levels, or for one if each holds more.
  constexpr int kInlineHeight = Pairs || Width > 1 ? 1 : 2;
  Walk<Points, Width, Pairs, kInlineHeight>(local_program, local_tile).run(chunk);
}

template <int Width, int... Points>
ChunkWalk find_walk(const Program& program) {
  ChunkWalk found = nullptr;
  const auto consider = [&](Word points, ChunkWalk alone, ChunkWalk with_pairs) {
    if (program.n_points == points) found = program.has_pairs ? with_pairs : alone;
  };
  (consider(Points, walk_paths<Points, Width, false>, walk_paths<Points, Width, true>), ...);
  return program.width == Width ? found : nullptr;
}

// _layout/_path_walk.py lists the same shapes.
inline ChunkWalk choose_walk(const Program& program) {
  if (program.n_points == 0) return walk_background;
  if (ChunkWalk walk = find_walk<1, 1, 2, 3, 4, 6, 8>(program)) return walk;
  if (ChunkWalk walk = find_walk<4, 2, 4>(program)) return walk;
  throw std::invalid_argument("no walk was compiled for this many points and outputs");
}

// Turns a few columns at a time around, so that each row is written a cache line at a time. A
// wide result is mostly columns that nothing adds to, and those are only cleared.
template <class Number>
void assemble(const Program& program, const Floats* sums, Size n_rows, Number* output) {
  constexpr int kPatchColumns = 16;
  std::fill_n(output, n_rows * program.n_columns, Number(0));
  for (Word next = 0; next < program.n_columns;) {
    PerRow<float> patch[kPatchColumns];
    Word columns[kPatchColumns];
    int count = 0;
    for (; next < program.n_columns && count < kPatchColumns; ++next) {
      if (program.column_starts[next] == program.column_starts[next + 1]) continue;
      patch[count] = bit_cast<PerRow<float>>(column_sum(program, next, sums, 1));
      columns[count++] = next;
    }
    for (Size row = 0; row < n_rows; ++row) {
      Number* cells = output + row * program.n_columns;
      for (int i = 0; i < count; ++i) {
        cells[columns[i]] = Number(patch[i].at[row] * program.column_scales[columns[i]]);
      }
    }
  }
}

template <class Number>
void explain(const Program& program, const Rows& rows, Number* output) {
  const ChunkWalk walk = choose_walk(program);
  Workspace workspace(program, program.n_slots);
  for (Size row = 0; row < rows.count; row += kLanes) {
    workspace.load(rows, row);
    for (Word i = 0; i < program.n_chunks; ++i) {
      const FlushToZero flush;
      const Tile tile = workspace.tile(program.chunks[i].first_slot);
      tile.start(program.chunks[i]);
      walk(program, tile, program.chunks[i]);
    }
    assemble(program, workspace.tile(0).sums.first, std::min<Size>(kLanes, rows.count - row),
             output + row * program.n_columns);
  }
}
