// Writes the records of the descent.
#pragma once

#include "layout/pairs.h"
#include "methods/descent/records.h"

// Each tree's records start at its entry in `roots`, and its leaves are multiplied by its factor.
inline void link_splits(Trees trees, Span<const Word> roots, Span<const double> factors,
                        Span<LinkedSplit> records, int n_threads) {
  roots.require_size(trees.size);
  factors.require_size(trees.size);
  for_each_tree(trees, n_threads, [&](Size index, Path&) {
    const OrderedTree& tree = trees[index];
    const Word root = roots[index];
    const Span<LinkedSplit> own = records.slice(root, Size(root) + tree.n_splits);
    std::vector<Word> places(tree.depth);  // by level
    own[0] = {};
    for (Word at = 0; at < tree.n_splits; ++at) {
      // A split's parent has left its level, and the features above it, in place of its children.
      const OrderedSplit& split = tree.splits[at];
      const Word level = own[at].children[0], n_above = own[at].children[1];
      const Word earlier = split.test.earlier();
      places[level] = earlier ? places[(earlier - 1) / 2] : n_above;
      LinkedSplit linked{split.test, {}, places[level]};
      for (const int side : {0, 1}) {
        const float value = float(tree.value_of(split, side) * factors[index]);
        const Word child = at + split.step_to(side);  // a leaf's is this split, written last
        const Word choices[] = {root + child, bit_cast<Word>(value)};
        linked.children[side] = choices[split.is_leaf(side)];
        own[child].children[0] = level + 1, own[child].children[1] = n_above + !earlier;
      }
      own[at] = linked;
    }
  });
}

// `tree_starts` says where each tree's partners start, and `split_starts` gets that for each split.
inline ChunkPairs write_partners_above(Trees trees, const PairChoice& choice, Word n_key_columns,
                                       Span<const long long> first_trees, Span<const Word> roots,
                                       Span<const long long> tree_starts, Span<Word> split_starts,
                                       Span<PartnerAbove> records, int n_threads) {
  roots.require_size(trees.size);
  tree_starts.require_size(trees.size + 1);
  return for_each_chunk(trees, first_trees, n_threads, [&](Size index, Path& path, auto& numbers) {
    Writer<Word> starts(split_starts, roots[index], Size(roots[index]) + trees[index].n_splits);
    Writer<PartnerAbove> partners(records, tree_starts[index], tree_starts[index + 1]);
    const auto add = [&](const Path::Feature& partner, Pair pair) {
      partners.add({n_key_columns + numbers(pair), Word(&partner - path.features().data)});
    };
    path.descend(trees[index], [&](const OrderedSplit&) {
      starts.add(partners.position());
      for_each_partner(choice, path.own_feature(), path.features(), add);
    });
  });
}
