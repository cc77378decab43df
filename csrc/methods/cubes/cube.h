// Cubes: the Shapley values of a link's own output, from every coalition of the players.
//
// Two rows that differ in d players have 2^d mixtures, the corners of a cube. A leaf is reached by
// those that take some players from the row and some from the background row, which is a signed sum
// of a few sets "all mixtures that take at least these from the row". So each leaf adds to a few
// coefficients, and sums over subsets turn those into the raw output of every mixture. The link
// makes that its worth, and a player's value is a weighted sum of the worths.
//
// A coalition's lowest bits say which cell of memory it is in, and the next which lane. If more are
// left, each of their settings is a face of the cube, and faces are worked out in turn.
#pragma once

#include "methods/cubes/leaves.h"
#include "model/link.h"

constexpr Word kCubeLanes = kTileThreads * kDoubleLanes;
constexpr Word kLanePlayers =
    (kCubeLanes > 1) + (kCubeLanes > 2) + (kCubeLanes > 4) + (kCubeLanes > 8) + (kCubeLanes > 16);

struct CubeMemory {
  Interleaved<Doubles> cells;  // [cell][register]
  Word most_cell_players;
  Interleaved<Doubles> sums;  // by slot of a chunk, each lane's own
};

class Cube {
 public:
  // A player that makes no difference changes no other's value, so a pair that has too few to fill
  // the lanes is given some.
  INLINE Cube(const Cubes& method, const RowPair& pair, const CubeMemory& memory)
      : method(method), model(method.model), pair(pair), cells(memory.cells), sums(memory.sums) {
    const Word n_differing = count_bits(pair.differing);
    n_players = n_differing > kLanePlayers ? n_differing : kLanePlayers;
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
      for (Word result = 0; result < model.n_results; ++result) {
        if (method.pair_weights) credit_pairs(result, face, weight);
        credit(result, face, weight);
      }
    }
  }

 private:
  INLINE Word n_cells() const { return 1u << cell_bits; }
  INLINE Doubles& at(Word cell, Word target) const {
    return cells[cell * model.n_registers + target];
  }

  INLINE void start() const {
    for (Word i = 0; i < model.n_registers; ++i) cells[i] = doubles(model.bases[i]);
    for (Word i = model.n_registers; i < n_cells() * model.n_registers; ++i) cells[i] = Doubles{};
  }

  INLINE void add(const ReachedLeaf& leaf) const {
    const Word in = leaf.needs.from_row, out = leaf.needs.from_other;
    const long long tested = (in | out) >> cell_bits & (kCubeLanes - 1);
    const long long wanted = in >> cell_bits & (kCubeLanes - 1);
    const Doubles value = (lane_numbers() & tested) == wanted ? doubles(leaf.value) : Doubles{};
    const Word first = in & (n_cells() - 1), free = out & (n_cells() - 1);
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

  INLINE void credit(Word result, Word face, double weight) const {
    const Word target = model.results[result], lane = thread_in_tile();
    const CoalitionWeights* const by_size =
        method.coalition_weights + n_players * (kMostPlayers + 1) + count_bits(face);
    Doubles lost{};
    for (Word cell = 0; cell < n_cells(); ++cell) {
      const CoalitionWeights& weights = by_size[count_bits(cell)];
      const Doubles worth = at(cell, target);
      lost += worth * load_doubles(weights.all + lane);
      at(cell, target) = worth * load_doubles(weights.members + lane);
    }
    Word bit = 0;
    for (Word left = pair.differing; left; left &= left - 1, ++bit) {
      const Doubles gained = sum_of_members(bit, face, target);
      sums[result * method.n_terms + lowest_bit(left)] += weight * (gained - lost);
    }
  }

  // Of the coalitions that have this player. Call it for each in order, since it folds the cube
  // in half along the players of the cells.
  INLINE Doubles sum_of_members(Word bit, Word face, Word target) const {
    if (bit >= cell_bits) return in_lanes_with(1u << bit, face, at(0, target));
    Doubles sum{};
    for (Word cell = 0; cell < n_cells(); cell += 2 << bit) {
      const Doubles with = at(cell | 1 << bit, target);
      sum += with, at(cell, target) += with;
    }
    return sum;
  }

  // Keeps the lanes whose coalitions have those of the players that no cell stands for.
  INLINE Doubles in_lanes_with(Word players, Word face, Doubles x) const {
    const Longs coalitions = lane_numbers() | (long long)(face * kCubeLanes);
    const long long wanted = players >> cell_bits;
    return (coalitions & wanted) == wanted ? x : Doubles{};
  }

  // A pair's interaction has a term from all coalitions, one from those with each of its players,
  // and one from those with both. The model's last register is spare, and holds one term at a time.
  INLINE void credit_pairs(Word result, Word face, double weight) const {
    const Word target = model.results[result], spare = model.n_registers - 1;
    const PairWeights* const by_size =
        method.pair_weights + n_players * (kMostPlayers + 1) + count_bits(face);
    const auto sum_with = [&](Word players) {
      return in_lanes_with(players, face, at(players & (n_cells() - 1), spare));
    };
    NO_UNROLL for (Word n_members = 0; n_members <= 2; ++n_members) {
      for (Word cell = 0; cell < n_cells(); ++cell) {
        const double* const weights = by_size[count_bits(cell)].by_members + 32 * n_members;
        at(cell, spare) = at(cell, target) * load_doubles(weights + thread_in_tile());
      }
      sum_over_supersets(spare, n_members);
      for (Word later = pair.differing, b = 1; later; later &= later - 1, b *= 2) {
        const Word second = lowest_bit(later);
        const Word first_slot =
            result * method.n_terms + method.n_players + second * (second - 1) / 2;
        for (Word earlier = pair.differing, a = 1; a < b; earlier &= earlier - 1, a *= 2) {
          const Doubles term =
              n_members == 1 ? sum_with(a) + sum_with(b) : sum_with(n_members ? a | b : 0);
          sums[first_slot + lowest_bit(earlier)] += weight * term;
        }
      }
    }
  }

  // Each cell of at most `most_players` players gets the sum of all the cells that have them.
  INLINE void sum_over_supersets(Word target, Word most_players) const {
    for (Word half = n_cells() / 2; half; half /= 2) {
      for (Word first = 0; first < n_cells(); first += 2 * half) {
        if (Word(count_bits(first)) > most_players) continue;
        for (Word i = first; i < first + half; ++i) at(i, target) += at(i + half, target);
      }
    }
  }

  const Cubes& method;
  const WholeModel& model;
  const RowPair& pair;
  const Interleaved<Doubles> cells, sums;
  Word n_players, cell_bits;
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
  for (Word slot = 0; slot < chunk.n_slots; ++slot) memory.sums[slot] = Doubles{};
  for (Word other = chunk.begin; other < chunk.end; ++other) {
    const Word* const others = method.background + other;
    const RowPair pair{keys, others, find_differing(method, keys, others)};
    if (pair.differing) Cube(method, pair, memory).play(pick, method.weights[other]);
  }
  for (Word slot = 0; slot < chunk.n_slots; ++slot) {
    const double sum = sum_over_tile(memory.sums[slot]);
    if (thread_in_tile() == 0) sums[Size(slot) * kTileRows] = float(sum);
  }
}
