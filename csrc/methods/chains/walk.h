// Finds a pair's jumps one leaf at a time. This suits a GPU, whose threads can each add to an
// address of their own, and plain C++. cpu_forks.h finds the same jumps in SIMD registers.
//
// A mixture reaches a leaf if the row gives some players, and the background row gives some others.
// In each order, that holds from the last time of the former until the first time of the latter. So
// the leaf is added at the one time, and taken off at the other.
#pragma once

#include "methods/chains/pair.h"

// Each of the tile's threads searches its own share of the trees, and forks as methods/descent
// does. Then all of them add each leaf that was found, each for its own orders.
class JumpsByLeaf {
  struct Fork {
    Word need;  // twice the player's place, plus 1 while the row gives the player
    Word edge;  // that the background row takes
  };

 public:
  INLINE JumpsByLeaf(const Chains& method, Arena& arena)
      : forks{arena.take<Fork>(Size(method.walk.depth) * kTileThreads) + thread_in_tile()} {}

  INLINE void find_jumps(const ChainPair& pair, Jumps jumps) {
    next_tree = thread_in_tile(), n_forks = 0;
    while (Word finders = threads_where(find_leaf(pair))) {
      const Word first_digit = digit_of_leaf(pair.method, edge, 0);
      for (; finders; finders &= finders - 1)
        add_leaf(pair, jumps, lowest_bit(finders), first_digit);
    }
  }

 private:
  // Leaves the leaf in `edge`, and what it needs in `forks`. Returns false if no leaf is left.
  INLINE bool find_leaf(const ChainPair& pair) {
    const Chains& method = pair.method;
    while (n_forks && forks[n_forks - 1].need % 2 == 0) --n_forks;
    Word node;
    if (n_forks) {
      Fork& latest = forks[n_forks - 1];
      --latest.need, edge = latest.edge;
      node = method.nodes[edge / 2].next[edge % 2];
    } else if (next_tree < method.model.n_trees) {
      node = method.model.roots[next_tree];
      first_plane = method.model.tree_registers[next_tree] * method.n_digits;
      next_tree += kTileThreads;
    } else {
      return false;
    }
    for (; node; node = method.nodes[node].next[edge % 2]) edge = pass(pair, node);
    return true;
  }

  INLINE Word pass(const ChainPair& pair, Word node) {
    const Test test = pair.method.nodes[node].test;
    const Word own = 2 * node + pair.side_of_row(test),
               others = 2 * node + pair.side_of_other(test);
    if (own == others) return own;
    const Word place = pair.place_of_split(test);
    NO_UNROLL for (Word i = 0; i < n_forks; ++i) {
      if (forks[i].need / 2 == place) return forks[i].need % 2 ? own : others;
    }
    forks[n_forks++] = {2 * place + 1, others};
    return own;
  }

  INLINE void add_leaf(const ChainPair& pair, Jumps jumps, Word finder, Word first_digit) const {
    const Word past_the_end = jumps.n_states * kOrders;
    Word start[kOwnOrders], end[kOwnOrders];
    EACH(i, kOwnOrders) start[i] = order_at(i), end[i] = past_the_end;
    const Word n_needs = from_thread(finder, n_forks);
    NO_UNROLL for (Word level = 0; level < n_needs; ++level) {
      const Word need = from_thread(finder, forks[level].need);
      const Word* const times = pair.times_at(need / 2);
      EACH(i, kOwnOrders) {
        const Word time = times[order_at(i)];
        start[i] = need % 2 && time > start[i] ? time : start[i];
        end[i] = need % 2 == 0 && time < end[i] ? time : end[i];
      }
    }
    Word leaf = from_thread(finder, first_digit);
    Word* plane = jumps.of(from_thread(finder, first_plane));
    for (Word digit = 1;; ++digit, plane += past_the_end) {
      for (int i = 0; i < kOwnOrders; ++i) {
        if (start[i] >= end[i]) continue;
        add_without_waiting(plane[start[i]], leaf);
        if (end[i] < past_the_end) add_without_waiting(plane[end[i]], 0 - leaf);
      }
      if (digit == pair.method.n_digits) return;
      leaf = digit_of_leaf(pair.method, from_thread(finder, edge), digit);
    }
  }

  const Interleaved<Fork> forks;  // on the way to the latest leaf
  Word n_forks = 0, next_tree = 0, edge = 0, first_plane = 0;
};
