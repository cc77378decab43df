// Cubes: the Shapley values of a link's own output, from every coalition of the players.
//
// Two rows that differ in d players have 2^d mixtures, the corners of a cube. A leaf is reached by
// those that take some players from the row and some from the background row, which is a signed sum
// of a few sets "all mixtures that take at least these from the row". So each leaf adds to a few
// coefficients, and sums over subsets turn those into the raw output of every mixture. The link
// makes that its worth, and a player's value is a weighted sum of the worths.
//
// Memory holds one face of the cube at a time, which is one or more of the slices of slice.h. The
// leaves are multiples of one small unit, so their sums are exact however large a face is.
#pragma once

#include "methods/cubes/slice.h"
#include "model/link.h"

struct CubeMemory {
  Interleaved<Doubles> cells;  // [cell][register]
  Word most_cell_players;
  Interleaved<Doubles> sums;  // kSumsPerSlot for each slot of a chunk
};

class Cube {
 public:
  // A player that makes no difference changes no other's value, so a pair that has too few to fill
  // a warp's lanes is given some.
  INLINE Cube(const Cubes& method, const RowPair& pair, const CubeMemory& memory)
      : method(method), model(method.model), pair(pair), cells(memory.cells), sums(memory.sums) {
    const Word n_differing = count_bits(pair.differing);
    n_players = n_differing > kMostLanePlayers ? n_differing : kMostLanePlayers;
    slice_bits = n_players - kMostLanePlayers;
    if (slice_bits > method.slice_players) slice_bits = method.slice_players;
    cell_bits = n_players - kLanePlayers;
    if (cell_bits > memory.most_cell_players) cell_bits = memory.most_cell_players;
  }

  INLINE void play(const Pick& pick, double weight) const {
    const Word face_shift = cell_bits + kLanePlayers, n_faces = 1u << (n_players - face_shift);
    for (Word face = 0; face < n_faces; ++face) {
      start();
      const Needs settled{face << face_shift, ~face << face_shift};
      for_each_reached(method, pair, settled, [&](const ReachedLeaf& leaf) { add(leaf); });
      sum_over_subsets();
      apply_link(model, pick, cells, n_cells());
      for (Word cell = 0; cell < n_cells(); cell += 1u << slice_bits) {
        const Word number = (face << cell_bits | cell) >> slice_bits;
        const Slice slice{method, model,     pair,       cells + cell * model.n_registers,
                          sums,   n_players, slice_bits, number};
        for (Word result = 0; result < model.n_results; ++result) {
          if (method.pair_weights) slice.credit_pairs(result, weight);
          slice.credit(result, weight);
        }
      }
    }
  }

 private:
  INLINE Word n_cells() const { return 1u << cell_bits; }
  INLINE Doubles& at(Word cell, Word target) const {
    return cells[cell * model.n_registers + target];
  }

  INLINE Word cell_of(Word players) const {
    const Word in_slice = (1u << slice_bits) - 1;
    return ((players & in_slice) | (players >> kLanePlayers & ~in_slice)) & (n_cells() - 1);
  }

  INLINE void start() const {
    for (Word i = 0; i < model.n_registers; ++i) cells[i] = doubles(model.bases[i]);
    for (Word i = model.n_registers; i < n_cells() * model.n_registers; ++i) cells[i] = Doubles{};
  }

  INLINE void add(const ReachedLeaf& leaf) const {
    const Word in = leaf.needs.from_row, out = leaf.needs.from_other;
    const long long tested = (in | out) >> slice_bits & (kCubeLanes - 1);
    const long long wanted = in >> slice_bits & (kCubeLanes - 1);
    const Doubles value = (lane_numbers() & tested) == wanted ? doubles(leaf.value) : Doubles{};
    const Word first = cell_of(in), free = cell_of(out);
    Word extra = free;
    do {
      at(first | extra, leaf.target) += value * (1 - 2 * double(count_bits(extra) & 1));
      extra = (extra - 1) & free;
    } while (extra != free);
  }

  // Two players at a time, which halves the passes over memory.
  INLINE void sum_over_subsets() const {
    const Word size = n_cells() * model.n_registers;
    Word step = model.n_registers;
    for (; 4 * step <= size; step *= 4) {
      for (Word first = 0; first < size; first += 4 * step) {
        for (Word i = first; i < first + step; ++i) {
          const Doubles none = cells[i], one = cells[i + step] + none, other = cells[i + 2 * step];
          cells[i + step] = one;
          cells[i + 2 * step] = other + none;
          cells[i + 3 * step] += other + one;
        }
      }
    }
    for (Word i = step; i < size; ++i) cells[i] += cells[i - step];
  }

  const Cubes& method;
  const WholeModel& model;
  const RowPair& pair;
  const Interleaved<Doubles> cells, sums;
  Word n_players, cell_bits, slice_bits;
};

INLINE Word find_differing(const Cubes& method, const Word* keys, const Word* others) {
  Word differing = 0;
  for (Size column = thread_in_tile(); column < method.n_columns; column += kTileThreads) {
    const bool differs = keys[column * kTileRows] != others[column * method.padded_background];
    differing |= Word(differs) << method.players[column];
  }
#ifdef __CUDACC__
  EACH(i, 5) differing |= __shfl_xor_sync(~0u, differing, 1 << i);
#endif
  return differing;
}

// Plays one row against a chunk of the background. A slot's sum goes to sums[slot * kTileRows].
INLINE void play_cubes(const Cubes& method, const Chunk chunk, const Rows& rows, Size row,
                       const Word* keys, const CubeMemory& memory, float* sums) {
  const Pick pick = pick_of(rows, row, method.first_pick);
  for (Word i = 0; i < chunk.n_slots * kSumsPerSlot; ++i) memory.sums[i] = Doubles{};
  for (Word other = chunk.begin; other < chunk.end; ++other) {
    const Word* const others = method.background + other;
    const RowPair pair{keys, others, find_differing(method, keys, others)};
    if (pair.differing) Cube(method, pair, memory).play(pick, method.weights[other]);
  }
  for (Word slot = 0; slot < chunk.n_slots; ++slot) {
    const double sum = total_of_slot(memory.sums + slot * kSumsPerSlot);
    if (thread_in_tile() == 0) sums[Size(slot) * kTileRows] = float(sum);
  }
}
