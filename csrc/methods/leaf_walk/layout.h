// Writes the records of the leaf walk.
#pragma once

#include "layout/path.h"
#include "methods/leaf_walk/records.h"

// Each tree's records start at its entries in the three spans of starts.
inline void weigh_leaves(Trees trees, Span<const LeafRule> rules, Span<const long long> first_forks,
                         Span<const long long> first_leaves, Span<const long long> first_features,
                         Span<Fork> all_forks, Span<WeighedLeaf> all_leaves,
                         Span<LeafFeature> all_features, int n_threads) {
  for (const auto& starts : {first_forks, first_leaves, first_features}) {
    starts.require_size(trees.size + 1);
  }
  for_each_tree(trees, n_threads, [&](Size index, Path& path) {
    const OrderedTree& tree = trees[index];
    require((tree.most_features + 1) * kLeafPasses <= rules.size, "a path has too many features");
    Writer<Fork> forks(all_forks, first_forks[index], first_forks[index + 1]);
    Writer<WeighedLeaf> leaves(all_leaves, first_leaves[index], first_leaves[index + 1]);
    Writer<LeafFeature> features(all_features, first_features[index], first_features[index + 1]);
    const auto add_pass = [&](double value, Word number) {
      const LeafRule& rule = rules[number];
      if (!rule.n_points) return;
      WeighedLeaf leaf{{}, features.position(), Word(path.features().size), number, rule.n_points};
      EACH(k, kLeafPoints) leaf.worth[k] = float(value) * rule.weight[k];
      for (const Path::Feature& feature : path.features()) {
        const float share = float(feature.share);
        features.add({share, Short(feature.column), Byte(feature.edge), Byte(number)});
        for (int k = 0; k < kLeafPoints; ++k) leaf.worth[k] *= share + (1 - share) * rule.t[k];
      }
      leaves.add(leaf);
    };
    path.descend(tree, [&](const OrderedSplit& split) {
      const Word first_leaf = leaves.position();
      for_leaves_of(tree, split, path, [&](double value) {
        EACH(pass, kLeafPasses) add_pass(value, Word(path.features().size) * kLeafPasses + pass);
      });
      forks.add({split.test, path.level(), first_leaf, leaves.position()});
    });
  });
}
