// Finds the jumps of walk.h in SIMD registers, whose lanes cannot each add to an address of their
// own. So the jumps are added up by player, at the forks where the two rows part.
//
// On the way down, a fork cuts each order's run of states in two. On the way up, each side returns
// its leaves in the first and the last state of its run. Where both sides have states, the fork's
// player jumps from the last leaf of the earlier side to the first leaf of the later side.
//
// A CPU cannot guess what a pair will meet next. So several trees go down a level at a time, in
// loops that have no branch. Such a loop always writes an entry at the end of a list, and moves the
// end only if the entry is wanted.
#pragma once

#include <algorithm>
#include <vector>

#include "common/lane_set.h"
#include "methods/chains/pair.h"

class JumpsByFork {
  static constexpr Word kTreesAtOnce = 16;

  struct ByOrder {
    MaskPart part[kOrderParts];
  };
  // The way down from a root or from one side of a fork, which ends in a leaf or in the next fork.
  struct Branch {
    Word edge;        // the latest, which the row takes at a fork
    Word fork;        // or 0 at a leaf
    Word start, end;  // of its runs, among the bounds
  };
  struct Visit {
    Word node, branch;
  };
  struct Fork {
    Word branch, place;
  };

 public:
  // Its lists grow with the forks that it meets, so unlike a JumpsByLeaf it takes nothing from the
  // arena.
  JumpsByFork(const Chains& method, Arena&) : by_place(Size(method.n_players) * method.n_digits) {}

  void find_jumps(const ChainPair& pair, Jumps jumps) {
    const WholeModel& model = pair.method.model;
    const Word n_digits = pair.method.n_digits;
    for (Word tree = 0; tree < model.n_trees;) {
      const Word target = model.tree_registers[tree];
      const auto is_next = [&] {
        return tree < model.n_trees && model.tree_registers[tree] == target;
      };
      const auto sums = [&](Size digit) { return &by_place[digit * pair.n_places]; };
      std::fill_n(by_place.data(), Size(pair.n_places) * n_digits, ByOrder{});
      while (is_next()) {
        const Word first_tree = tree;
        while (tree < first_tree + kTreesAtOnce && is_next()) ++tree;
        go_down(pair, model.roots + first_tree, tree - first_tree);
        for (Word digit = 0; digit < n_digits; ++digit) {
          const Word start = go_up(pair.method, digit, tree - first_tree, sums(digit));
          EACH(i, kOrderParts) parts_at(jumps.of(target * n_digits + digit))[i] += start;
        }
      }
      for (Word digit = 0; digit < n_digits; ++digit) {
        put_in_order(pair, sums(digit), jumps.of(target * n_digits + digit));
      }
    }
  }

 private:
  // Fork k has the branches kTreesAtOnce + 2k and the one after it. Its vectors among the bounds
  // and the leaves are 2k and the one after it. Fork 0 stands for no fork.
  static INLINE Size first_side(Size fork) { return kTreesAtOnce + 2 * fork; }

  void make_room(Size most_forks) {
    if (!RARELY(most_forks > forks.size())) return;
    forks.resize(2 * most_forks), bounds.resize(4 * most_forks), leaves.resize(4 * most_forks);
    const Size most_branches = first_side(2 * most_forks);
    branches.resize(most_branches), visits.resize(most_branches), parted.resize(most_branches);
  }

  void go_down(const ChainPair& pair, const Word* roots, Word n_roots) {
    make_room(n_forks = 1);
    EACH(i, kOrderParts) {
      bounds[0].part[i] = MaskPart(orders_in(i));
      bounds[1].part[i] = MaskPart(orders_in(i) + pair.n_states() * kOrders);
    }
    for (Word root = 0; root < n_roots; ++root) {
      branches[root] = {0, 0, 0, 1}, visits[root] = {roots[root], root};
    }
    for (n_visits = n_roots; n_visits;) {
      make_room(n_forks + n_visits);
      fork_where_parted(pair, pair.method.has_categories ? visit<true>(pair) : visit<false>(pair));
    }
  }

  // Takes each branch through one split, unless the two rows part there. Returns how many do.
  template <bool HasCategories>
  Size visit(const ChainPair& shared_pair) {
    const ChainPair pair = shared_pair;  // locals, which no store can alias
    const ChainNode* const nodes = pair.method.nodes;
    Branch* const all = branches.data();
    Visit *const first = visits.data(), *going_on = first;
    Word* parting = parted.data();
    for (const Visit *each = first, *end = first + n_visits; each < end; ++each) {
      const Word at = each->node, branch = each->branch;
      Test test = nodes[at].test;
      if (!HasCategories) test.shape = 0;
      const Size own = pair.side_of_row(test), parts = own ^ pair.side_of_other(test);
      const Word next = nodes[at].next[own];
      PREFETCH(nodes + next);
      all[branch].edge = 2 * at + own;
      *parting = branch, parting += parts;
      *going_on = {next, branch}, going_on += (next & (parts - 1)) != 0;
    }
    n_visits = going_on - first;
    return parting - parted.data();
  }

  void fork_where_parted(const ChainPair& shared_pair, Size count) {
    const ChainPair pair = shared_pair;  // locals, which no store can alias
    const ChainNode* const nodes = pair.method.nodes;
    Branch* const all = branches.data();
    ByOrder* const all_bounds = bounds.data();
    Fork* const found = forks.data();
    Visit* going_on = visits.data() + n_visits;
    Word fork = n_forks;
    for (const Word branch : Span<const Word>{parted.data(), count}) {
      const Word edge = all[branch].edge, start = all[branch].start, end = all[branch].end;
      const ChainNode& node = nodes[edge / 2];
      const Word place = pair.place_of_split(node.test), until = 2 * fork, from = until + 1;
      const Interleaved<WordPart> times = parts_at(pair.times_at(place));
      MaskPart earlier{}, later{};  // negative where a side has states
      EACH(i, kOrderParts) {
        const MaskPart time = MaskPart(times[i]);
        const MaskPart first = all_bounds[start].part[i], last = all_bounds[end].part[i];
        earlier |= first - (all_bounds[until].part[i] = time < last ? time : last);
        later |= (all_bounds[from].part[i] = time > first ? time : first) - last;
      }
      const Word has_earlier = has_negative(earlier), has_later = has_negative(later);
      const Word side = first_side(fork), if_forks = 0 - (has_earlier & has_later);
      found[fork] = {branch, place};
      all[side] = {edge ^ 1, 0, start, until}, all[side + 1] = {edge, 0, from, end};
      all[branch].edge = edge ^ !has_later, all[branch].fork = fork & if_forks;
      fork -= if_forks;
      // If all the states go one way, as where a player comes again, the branch just goes on.
      const auto follow = [&](Word next, Word own_branch, Word is_taken) {
        PREFETCH(nodes + next);
        *going_on = {next, branch + ((own_branch - branch) & if_forks)};
        going_on += (next & (0 - is_taken)) != 0;
      };
      follow(node.next[~edge % 2], side, has_earlier);
      follow(node.next[edge % 2], side + 1, has_later);
    }
    n_forks = fork, n_visits = going_on - visits.data();
  }

  // Adds the trees' jumps in one digit to `sums`, and returns their output in state 0.
  Word go_up(const Chains& shared_method, Word digit, Word n_roots, ByOrder* sums) {
    const Chains method = shared_method;  // locals, which no store can alias
    const Branch* const all = branches.data();
    const ByOrder* const all_bounds = bounds.data();
    ByOrder* const ends = leaves.data();
    const Fork* const found = forks.data();
    // A branch's leaves are its fork's plus this, and fork 0 has zeros.
    const auto own_leaf = [&](const Branch& branch) {
      return int(digit_of_leaf(method, branch.edge, digit) & (0 - Word(!branch.fork)));
    };
    for (Size fork = n_forks; --fork;) {
      const Branch earlier = all[first_side(fork)], later = all[first_side(fork) + 1];
      const int earlier_leaf = own_leaf(earlier), later_leaf = own_leaf(later);
      const ByOrder *const before = ends + 2 * earlier.fork, *const after = ends + 2 * later.fork;
      ByOrder& sum = sums[found[fork].place];
      EACH(i, kOrderParts) {
        const auto has_earlier = all_bounds[earlier.start].part[i] < all_bounds[2 * fork].part[i];
        const auto has_later = all_bounds[2 * fork + 1].part[i] < all_bounds[later.end].part[i];
        const MaskPart from = before[1].part[i] + earlier_leaf, to = after[0].part[i] + later_leaf;
        // If a side has no states, the other side's leaf stands in for it, and nothing jumps.
        const MaskPart left = has_earlier ? from : to, right = has_later ? to : left;
        sum.part[i] += right - left;
        ends[2 * fork].part[i] = has_earlier ? before[0].part[i] + earlier_leaf : to;
        ends[2 * fork + 1].part[i] = has_later ? after[1].part[i] + later_leaf : from;
      }
    }
    int start = 0;
    for (Word root = 0; root < n_roots; ++root) {
      start += ends[2 * all[root].fork].part[0][0] + own_leaf(all[root]);
    }
    return start;
  }

  static void put_in_order(const ChainPair& pair, const ByOrder* sums, Word* jumps) {
    const Word* const times = pair.times_at(0);
    const int* const by_order = reinterpret_cast<const int*>(sums);
    for (Size at = 0, end = Size(pair.n_places) * kOrders; at < end; at += kOrders / 2) {
      EACH(i, kOrders / 2) jumps[times[at + i]] += by_order[at + i];
    }
  }

  std::vector<ByOrder> by_place;  // the jumps of one register, as [digit][place]
  std::vector<Fork> forks;        // each after those above it
  std::vector<Branch> branches;
  std::vector<ByOrder> bounds;  // where a fork's earlier runs end, and where its later runs start
  std::vector<ByOrder> leaves;  // in the first and in the last states of a fork's runs
  std::vector<Visit> visits;
  std::vector<Word> parted;
  Size n_forks = 0, n_visits = 0;
};
