// Finds the leaves that the mixtures of a row and a background row can reach.
#pragma once

#include "common/interleaved.h"
#include "methods/cubes/records.h"

// Two rows. Only the players in which they differ matter, and those are numbered from 0.
struct RowPair {
  const Word* keys;    // the row's, kTileRows apart
  const Word* others;  // the background row's, padded_background apart
  Word differing;      // a bit for each of the method's players

  INLINE Word bit_of(Word player) const { return 1u << count_bits(differing & ~(~0u << player)); }
};

// The players that the row has to give, and those that the background row has to.
struct Needs {
  Word from_row, from_other;
};

struct ReachedLeaf {
  Needs needs;
  Word target;  // the register
  double value;
};

// Each of the tile's threads takes its own share of the trees. They fork as methods/descent does.
class LeafSearch {
 public:
  INLINE LeafSearch(const Cubes& method, const RowPair& pair, Needs settled)
      : method(method), pair(pair), settled(settled) {}

  // Returns false if no leaf is left.
  INLINE bool find(ReachedLeaf& leaf) {
    const WholeModel& model = method.model;
    Way way;
    if (n_pending) {
      way = pending[--n_pending];
    } else if (tree < model.n_trees) {
      way = pass(model.roots[tree], settled);
      target = model.tree_registers[tree];
      tree += kTileThreads;
    } else {
      return false;
    }
    while (const Word next = model.nodes[way.node].next[way.side]) way = pass(next, way.needs);
    leaf = {way.needs, target, model.nodes[way.node].values[way.side]};
    return true;
  }

 private:
  struct Way {
    Word node, side;
    Needs needs;
  };

  INLINE Way pass(Word node, Needs needs) {
    const Test test = method.model.nodes[node].test;
    const auto side_of = [&](Word key) -> Word {
      return !test.sends_first(method.walk.sets, method.walk.key_shift, key);
    };
    const Word own = side_of(pair.keys[Size(test.column) * kTileRows]);
    const Word others = side_of(pair.others[Size(test.column) * method.padded_background]);
    if (own == others) return {node, own, needs};
    const Word bit = pair.bit_of(method.players[test.column]);
    if (needs.from_other & bit) return {node, others, needs};
    if (!(needs.from_row & bit)) {
      pending[n_pending++] = {node, others, {needs.from_row, needs.from_other | bit}};
    }
    return {node, own, {needs.from_row | bit, needs.from_other}};
  }

  const Cubes& method;
  const RowPair& pair;
  const Needs settled;
  Word tree = thread_in_tile(), target = 0, n_pending = 0;
  Way pending[kMostPlayers];
};

// Calls visit(leaf) for each, on all of the tile's threads and always in the same order.
template <class Visitor>
INLINE void for_each_reached(const Cubes& method, const RowPair& pair, Needs settled,
                             Visitor&& visit) {
  LeafSearch search(method, pair, settled);
  ReachedLeaf own{};
  while (Word finders = threads_where(search.find(own))) {
    for (; finders; finders &= finders - 1) {
      const auto from_finder = [&](auto x) { return from_thread(lowest_bit(finders), x); };
      visit(ReachedLeaf{{from_finder(own.needs.from_row), from_finder(own.needs.from_other)},
                        from_finder(own.target),
                        from_finder(own.value)});
    }
  }
}
