// Adds the worths in a slice of a cube to the players' values.
//
// A coalition's lowest bits say which of a slice's cells it is in, the next which lane, and the
// rest which slice. Slices have the same cells on every engine. A CPU has fewer lanes than a warp,
// so its slices take turns in adding to a warp's worth of sums. All engines therefore round alike.
#pragma once

#include "common/doubles.h"
#include "methods/cubes/leaves.h"

constexpr Word kCubeLanes = kTileThreads * kDoubleLanes;
constexpr Word kLanePlayers =
    (kCubeLanes > 1) + (kCubeLanes > 2) + (kCubeLanes > 4) + (kCubeLanes > 8) + (kCubeLanes > 16);
constexpr Word kSumsPerSlot = kWarpThreads / kCubeLanes;

struct Slice {
  INLINE Word n_cells() const { return 1u << cell_bits; }
  INLINE Doubles& at(Word cell, Word target) const {
    return cells[cell * model.n_registers + target];
  }
  INLINE Doubles& sum_at(Word slot) const {
    return sums[slot * kSumsPerSlot + number % kSumsPerSlot];
  }

  INLINE void credit(Word result, double weight) const {
    const Word target = model.results[result], lane = thread_in_tile();
    const CoalitionWeights* const by_size =
        method.coalition_weights + n_players * (kMostPlayers + 1) + count_bits(number);
    Doubles lost{};
    for (Word cell = 0; cell < n_cells(); ++cell) {
      const CoalitionWeights& weights = by_size[count_bits(cell)];
      const Doubles worth = at(cell, target);
      lost += worth * load_doubles(weights.all + lane);
      at(cell, target) = worth * load_doubles(weights.members + lane);
    }
    Word bit = 0;
    for (Word left = pair.differing; left; left &= left - 1, ++bit) {
      const Doubles gained = sum_of_members(bit, target);
      sum_at(result * method.n_terms + lowest_bit(left)) += weight * (gained - lost);
    }
  }

  // Of the coalitions that have this player. Call it for each in order, since it folds the slice
  // in half along the players of the cells.
  INLINE Doubles sum_of_members(Word bit, Word target) const {
    if (bit >= cell_bits) return in_lanes_with(1u << bit, at(0, target));
    Doubles sum{};
    for (Word cell = 0; cell < n_cells(); cell += 2 << bit) {
      const Doubles with = at(cell | 1 << bit, target);
      sum += with, at(cell, target) += with;
    }
    return sum;
  }

  // Keeps the lanes whose coalitions have those of the players that no cell stands for.
  INLINE Doubles in_lanes_with(Word players, Doubles x) const {
    const Longs coalitions = lane_numbers() | (long long)(number * kCubeLanes);
    const long long wanted = players >> cell_bits;
    return (coalitions & wanted) == wanted ? x : Doubles{};
  }

  // A pair's interaction has a term from all coalitions, one from those with each of its players,
  // and one from those with both. The model's last register is spare, and holds one term at a time.
  INLINE void credit_pairs(Word result, double weight) const {
    const Word target = model.results[result], spare = model.n_registers - 1;
    const PairWeights* const by_size =
        method.pair_weights + n_players * (kMostPlayers + 1) + count_bits(number);
    const auto sum_with = [&](Word players) {
      return in_lanes_with(players, at(players & (n_cells() - 1), spare));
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
          sum_at(first_slot + lowest_bit(earlier)) += weight * term;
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
  const Word n_players, cell_bits, number;
};

// Adds up one slot's sums, neighbours first.
INLINE double total_of_slot(Interleaved<Doubles> sums) {
#ifdef __CUDACC__
  double total = sums[0];
  EACH(i, 5) total += __shfl_xor_sync(~0u, total, 1 << i);
  return total;
#else
  double lanes[kWarpThreads];
  memcpy(lanes, sums.first, sizeof lanes);
  for (int count = kWarpThreads / 2; count; count /= 2) {
    for (int i = 0; i < count; ++i) lanes[i] = lanes[2 * i] + lanes[2 * i + 1];
  }
  return lanes[0];
#endif
}
