// Puts a forest's splits in the order of the walks.
//
// A tree is descended once, whatever the number of outputs. Each output then keeps the splits
// below which its leaves differ. One class's view of a fully grown forest is a small part of it.
#pragma once

#include "layout/keys.h"
#include "layout/path.h"

using Splits = std::vector<OrderedSplit>;
using OwnedSplits = std::vector<Splits>;  // by ordered tree, which points into this

// Lists a tree's splits in pre-order, each with the nearest edge above it on the same player.
class PreOrder {
 public:
  explicit PreOrder(const Keys& keys) : keys(keys), last_edges(keys.columns.size()) {}

  void list(Word tree, Splits& splits) {
    const Word root = Word(keys.forest.tree_start[tree]);
    describe_splits(root, root + keys.forest.n_nodes(tree));
    splits.clear();
    pending.resize(described.size() + 2);
    pending[0] = {root, 0};
    for (Size n_pending = !keys.forest.is_leaf(root); n_pending;) {
      const auto [node, edge] = pending[--n_pending];
      const Word level = (edge + 1) / 2;
      require(level < kMostDepth, "a tree is more than 16 million levels deep");
      climb_to(level);
      if (level) last_edges[above.back().player] = edge;

      OrderedSplit& split = splits.emplace_back(described[place_of[node - root]]);
      const Word player = keys.player_of_column[split.test.column];
      above.push_back({player, last_edges[player]});
      split.test.shape |= last_edges[player] << kEarlierShift;
      for (const int side : {1, 0}) {
        pending[n_pending] = {split.leaves[side], 2 * level + 1 + side};
        n_pending += !split.is_leaf(side);
      }
    }
    climb_to(0);
  }

 private:
  static constexpr Word kMostDepth = 1u << (31 - kEarlierShift);

  struct Arrival {
    Word node, edge;
  };
  struct Ancestor {
    Word player, earlier_edge;
  };

  // Works out what depends on a split alone, with its children in place of its leaves. The nodes
  // are taken in the forest's order, which memory serves several times as fast as the descent's.
  void describe_splits(Word root, Word end) {
    const Forest& forest = keys.forest;
    place_of.resize(end - root);
    nodes.resize(end - root);
    Word count = 0;
    for (Word node = root; node < end; ++node) {
      place_of[node - root] = count;
      nodes[count] = node;
      count += !forest.is_leaf(node);
    }
    described.resize(count);
    for (Word place = 0; place < count; ++place) {
      const Word node = nodes[place];
      const int children[] = {forest.left[node], forest.right[node]};
      const bool is_flipped = right_is_first(forest, node);
      const Word first = children[is_flipped], second = children[!is_flipped];
      Test test = keys.test_of(node);
      test.shape |= forest.is_leaf(first) * kFirstIsLeaf | forest.is_leaf(second) * kSecondIsLeaf;
      described[place] = {test, {first, second}, 0, float(forest.share_of(first, second))};
    }
  }

  void climb_to(Word level) {
    for (; above.size() > level; above.pop_back()) {
      last_edges[above.back().player] = above.back().earlier_edge;
    }
  }

  const Keys& keys;
  Splits described;
  std::vector<Word> nodes, place_of;  // from a place in `described` to its node, and back
  std::vector<Arrival> pending;
  std::vector<Ancestor> above;   // by level
  std::vector<Word> last_edges;  // by player, or 0
};

struct Subtree {
  Word size, height;
  Word leaf;           // any of its leaves
  Word most_features;  // on a path down from its top, that are not on the path to there
};

// From the bottom up, gives each split its size, its height and a leaf on each side, and `tree`
// its measures.
inline void measure_subtrees(Splits& splits, OrderedTree& tree) {
  // The subtrees that await their parents, with a first child on top of its sibling.
  std::vector<Subtree> finished(splits.size() + 2);
  Subtree* top = finished.data();
  Size total_features = 0;
  for (Size index = splits.size(); index--;) {
    OrderedSplit& split = splits[index];
    Subtree below{};
    for (const int side : {0, 1}) {
      const Subtree leaf{0, 0, split.leaves[side], 0};
      const Subtree* const children[] = {top, &leaf};
      const Subtree child = *children[split.is_leaf(side)];  // which no branch could predict
      top -= !split.is_leaf(side);
      split.leaves[side] = child.leaf;
      below = {below.size + child.size, std::max(below.height, child.height), child.leaf,
               std::max(below.most_features, child.most_features)};
    }
    const bool is_new_feature = !split.test.earlier();
    *++top = {below.size + 1, below.height + 1, below.leaf, below.most_features + is_new_feature};
    split.size = top->size;
    split.test.shape = (split.test.shape & ~kMostHeight) | std::min(top->height, kMostHeight);
    total_features += is_new_feature * split.size;
  }
  tree.splits = splits.data();
  tree.n_splits = top->size;
  tree.depth = top->height;
  tree.most_features = top->most_features;
  tree.total_features = total_features;
}

// For each split, the set of columns in which the leaves below it are not all the same.
class Variation {
 public:
  // differ(a, b, column) says whether two leaves do.
  template <class Differ>
  void find(const Splits& splits, Word n_columns, Differ&& differ) {
    n_words = (n_columns + 31) / 32;
    bits.assign(splits.size() * n_words, 0);
    for (Size index = splits.size(); index--;) {
      const OrderedSplit& split = splits[index];
      for (Word word = 0; word < n_words; ++word) {
        // A leaf's side reads the split's own set, which is still empty.
        Word own = bits[(index + split.step_to(0)) * n_words + word] |
                   bits[(index + split.step_to(1)) * n_words + word];
        for (Word column = 32 * word; column < std::min(n_columns, 32 * word + 32); ++column) {
          own |= Word(differ(split.leaves[0], split.leaves[1], column)) << column % 32;
        }
        bits[index * n_words + word] = own;
      }
    }
  }

  bool has(Size split, Word column) const {
    return bits[split * n_words + column / 32] >> column % 32 & 1;
  }

 private:
  Word n_words = 0;
  std::vector<Word> bits;
};

// Gives `tree` those of the splits that are kept, which must include their ancestors. Each other
// subtree becomes one of its leaves. The result owns them.
template <class IsKept>
Splits prune(const Splits& whole, IsKept&& is_kept, OrderedTree& tree, Splits& scratch) {
  scratch.resize(std::max(scratch.size(), whole.size() + 1));
  Size count = 0;
  for (Size index = 0; index < whole.size();) {
    OrderedSplit split = whole[index];
    const bool is_in = is_kept(index);
    for (const int side : {0, 1}) {
      split.test.shape |= !is_kept(index + whole[index].step_to(side)) * kFirstIsLeaf << side;
    }
    scratch[count] = split;
    count += is_in;
    index += is_in ? 1 : split.size;
  }
  Splits kept(scratch.begin(), scratch.begin() + count);
  measure_subtrees(kept, tree);
  return kept;
}

// Fills in the trees. Those with the same source should be neighbours, to share its descent.
inline std::unique_ptr<OwnedSplits> order_splits(const Keys& keys, Span<OrderedTree> trees,
                                                 int n_threads) {
  const Forest& forest = keys.forest;
  const Word leaf_width = forest.leaf_width;
  std::vector<Size> firsts;  // of each run of trees with one source
  for (Size index = 0; index < trees.size; ++index) {
    const OrderedTree& tree = trees[index];
    require(tree.source < forest.n_trees && tree.width <= kMostWidth, "no such tree");
    for (const Word column : tree.value_columns) require(column < leaf_width, "no such output");
    if (!index || tree.source != trees[index - 1].source) firsts.push_back(index);
  }
  const Size n_sources = firsts.size();
  firsts.push_back(trees.size);

  auto owned = std::make_unique<OwnedSplits>(trees.size);
  const auto order = [&](Size begin, Size end) {
    PreOrder pre_order(keys);
    Splits whole, scratch;
    Variation variation;
    for (Size run = begin; run < end; ++run) {
      pre_order.list(trees[firsts[run]].source, whole);
      measure_subtrees(whole, trees[firsts[run]]);
      variation.find(whole, leaf_width, [&](Word a, Word b, Word column) {
        return forest.values_of(a)[column] != forest.values_of(b)[column];
      });
      for (Size index = firsts[run]; index < firsts[run + 1]; ++index) {
        OrderedTree& tree = trees[index];
        const auto varies = [&](Size split) {
          bool found = false;
          for (Word lane = 0; lane < tree.width; ++lane) {
            found |= variation.has(split, tree.value_columns[lane]);
          }
          return found;
        };
        Size n_varying = 0;
        while (n_varying < whole.size() && varies(n_varying)) ++n_varying;
        if (index == firsts[run] && n_varying == whole.size()) {  // so it has its measures already
          tree.splits = ((*owned)[index] = whole).data();
        } else {
          (*owned)[index] = prune(whole, varies, tree, scratch);
        }
      }
    }
  };
  in_parallel_runs(
      n_sources, n_threads, [&](Size run) { return forest.n_nodes(trees[firsts[run]].source); },
      order);
  return owned;
}

// Makes some leaves zero, and drops the subtrees that are then all zero. `is_cleared` has two
// flags for each split, and `first_splits` says where each tree's splits start among those.
inline std::unique_ptr<OwnedSplits> clear_leaves(Span<OrderedTree> trees,
                                                 Span<const long long> first_splits,
                                                 Span<const Byte> is_cleared, int n_threads) {
  first_splits.require_size(trees.size + 1);
  auto owned = std::make_unique<OwnedSplits>(trees.size);
  for_each_tree({trees.data, trees.size}, n_threads, [&](Size index, Path&) {
    OrderedTree& tree = trees[index];
    const Size first = first_splits[index];
    const Span<const Byte> flags = is_cleared.slice(2 * first, 2 * (first + tree.n_splits));
    Splits whole(tree.splits, tree.splits + tree.n_splits), scratch;
    for (Size edge = 0; edge < flags.size; ++edge) {
      OrderedSplit& split = whole[edge / 2];
      if (flags[edge] || !tree.has_value(split, edge % 2)) split.leaves[edge % 2] = kZeroLeaf;
    }
    Variation variation;
    variation.find(whole, 1, [](Word a, Word b, Word) { return a != kZeroLeaf || b != kZeroLeaf; });
    const auto has_value = [&](Size split) { return variation.has(split, 0); };
    (*owned)[index] = prune(whole, has_value, tree, scratch);
  });
  return owned;
}
