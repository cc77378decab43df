// A descent of an ordered tree that knows, at each split, the features on the path down to it.
#pragma once

#include <vector>

#include "common/parallel.h"
#include "common/span.h"
#include "layout/records.h"

using Trees = Span<const OrderedTree>;

class Path {
 public:
  // What the path asks of one feature, over all of its splits on it.
  struct Feature {
    Word column;   // a key column that reads it
    Word edge;     // the last edge on it
    double share;  // the product of the shares taken on it
  };

  // Calls enter(split) for each split in pre-order, and leave(split) once its children are done.
  // The stack is explicit, so any depth will do.
  template <class Enter, class Leave>
  void descend(const OrderedTree& tree, Enter&& enter, Leave&& leave) {
    levels.resize(std::max<Size>(levels.size(), tree.depth));
    held.resize(levels.size());
    for (const OrderedSplit& split : Span<const OrderedSplit>{tree.splits, tree.n_splits}) {
      push(split);
      enter(split);
      if (split.size > 1) {
        take(split.is_leaf(0));
        continue;
      }
      do {
        leave(*top().split);
        pop();
      } while (depth && (top().side == 1 || top().split->is_leaf(1)));
      if (depth) take(1);
    }
  }

  template <class Enter>
  void descend(const OrderedTree& tree, Enter&& enter) {
    descend(tree, enter, [](const OrderedSplit&) {});
  }

  // Extends the path by one of the edges of the split at hand.
  void take(int side) {
    Level& own = top();
    own.side = side;
    held[own.place] = {own.split->test.column, 2 * depth - 1 + side,
                       own.earlier.share * own.split->share_of(side)};
  }

  // These are all of the split at hand, whose own feature is among the path's.
  Span<const Feature> features() const { return {held.data(), n_features}; }
  const Feature& own_feature() const { return held[levels[depth - 1].place]; }
  Word level() const { return depth - 1; }

 private:
  struct Level {
    const OrderedSplit* split;
    Word place;  // of its feature on the path
    int side;
    Feature earlier;  // what the path asked of that feature before, with edge 0 if nothing
  };

  Level& top() { return levels[depth - 1]; }

  void push(const OrderedSplit& split) {
    const Word earlier = split.test.earlier();
    if (!earlier) held[n_features++] = {split.test.column, 0, 1};
    const Word place = earlier ? levels[(earlier - 1) / 2].place : n_features - 1;
    levels[depth++] = {&split, place, 0, held[place]};
  }

  void pop() {
    const Level& own = levels[--depth];
    held[own.place] = own.earlier;
    n_features -= !own.earlier.edge;
  }

  std::vector<Level> levels;
  std::vector<Feature> held;
  Word depth = 0, n_features = 0;
};

// Calls visit(index, path) for each tree, with a path that is the calling thread's own.
inline void for_each_tree(Trees trees, int n_threads,
                          const std::function<void(Size, Path&)>& visit) {
  in_parallel_runs(
      trees.size, n_threads, [&](Size index) { return trees[index].n_splits; },
      [&](Size begin, Size end) {
        Path path;
        for (Size index = begin; index < end; ++index) visit(index, path);
      });
}

// Calls visit(value) for each of the split's leaves that is not zero, with the path leading to it.
template <class Visitor>
void for_leaves_of(const OrderedTree& tree, const OrderedSplit& split, Path& path,
                   Visitor&& visit) {
  for (const int side : {0, 1}) {
    if (!tree.has_value(split, side)) continue;
    path.take(side);
    visit(tree.value_of(split, side));
  }
}

// Fills `counts`, as [tree][number of features on the path], for the leaves that are not zero.
inline void count_leaves(Trees trees, Span<long long> counts, int n_threads) {
  const Size n_sizes = counts.size / std::max<Size>(trees.size, 1);
  for_each_tree(trees, n_threads, [&](Size index, Path&) {
    const OrderedTree& tree = trees[index];
    std::vector<long long> own(tree.most_features + 1);
    std::vector<Word> n_above(tree.n_splits);  // by split, the features on the path to it
    for (Word at = 0; at < tree.n_splits; ++at) {
      const OrderedSplit& split = tree.splits[at];
      const Word n_features = n_above[at] + !split.test.earlier();
      for (const int side : {0, 1}) {
        n_above[at + split.step_to(side)] = n_features;
        own[n_features] += tree.has_value(split, side);
      }
    }
    const Span<long long> row = counts.slice(index * n_sizes, (index + 1) * n_sizes);
    std::copy(own.begin(), own.end(), row.slice(0, own.size()).data);
  });
}
