// Checks a forest's nodes, and sums up its trees. All other native code trusts a forest that has
// passed. Python has checked the arrays' lengths, and that the trees divide the nodes among them.
#pragma once

#include <tuple>
#include <utility>

#include "common/parallel.h"
#include "common/span.h"
#include "forest/records.h"

inline constexpr double kLargestNumber = 1e300;  // which leaves room to add up without overflow

inline void for_runs_of_trees(const Forest& forest, int n_threads,
                              const std::function<void(Size, Size)>& task) {
  in_parallel_runs(
      forest.n_trees, n_threads, [&](Size tree) { return forest.n_nodes(tree); }, task);
}

// With one parent for each node and none for the root, whatever the root reaches is a tree.
// Returns one more than the highest feature that the tree splits on.
inline Word check_tree(const Forest& forest, Size tree, std::vector<Byte>& has_parent) {
  const int root = int(forest.tree_start[tree]), end = int(forest.tree_start[tree + 1]);
  has_parent.assign(end - root, false);
  Word feature_bound = 0;
  for (int node = root; node < end; ++node) {
    require(forest.category_start[node] <= forest.category_start[node + 1],
            "the nodes do not divide the categories among them");
    require(forest.cover[node] >= 0 && forest.cover[node] <= kLargestNumber,
            "a node's cover (its training weight) is negative or not finite");
    require(forest.is_leaf(node) == (forest.right[node] == kLeaf), "a node has only one child");
    if (forest.is_leaf(node)) continue;
    for (const int child : {forest.left[node], forest.right[node]}) {
      require(root < child && child < end, "a child lies outside its tree");
      require(!has_parent[child - root]++, "a node has two parents");
    }
    const Word feature = forest.feature[node];
    require(feature < forest.n_features, "a split uses a feature that does not exist");
    require(forest.is_categorical[node] || !isnan(forest.threshold[node]), "a threshold is NaN");
    require(!forest.zero_is_missing[node] || isnan(forest.missing_value),
            "both zero and another number stand for a missing value");
    feature_bound = std::max(feature_bound, feature + 1);
  }
  return feature_bound;
}

// Writes the tree's mean leaf, its lowest and its highest, each of `leaf_width` numbers.
inline void sum_up_leaves(const Forest& forest, Size tree, double* summary) {
  const Word width = forest.leaf_width;
  // Threads would slow each other down by adding to neighbouring summaries in place.
  std::vector<double> mean(width, 0), lowest(width, INFINITY), highest(width, -INFINITY);
  struct Visit {
    Word node;
    double share;  // of the root's cover
  };
  std::vector<Visit> pending{{Word(forest.tree_start[tree]), 1}};
  while (!pending.empty()) {
    auto [node, share] = pending.back();
    pending.pop_back();
    while (!forest.is_leaf(node)) {
      const Word left = forest.left[node], right = forest.right[node];
      pending.push_back({right, share * forest.share_of(right, left)});
      share *= forest.share_of(left, right);
      node = left;
    }
    const double* values = forest.values_of(node);
    for (Word i = 0; i < width; ++i) {
      mean[i] += share * values[i];
      lowest[i] = std::min(lowest[i], values[i]);
      highest[i] = std::max(highest[i], values[i]);
    }
  }
  for (Word i = 0; i < width; ++i) {
    require(!isnan(mean[i]) && -kLargestNumber <= lowest[i] && highest[i] <= kLargestNumber,
            "a leaf value is not finite");
    summary[i] = mean[i];
    summary[width + i] = lowest[i];
    summary[2 * width + i] = highest[i];
  }
}

// Fills `summaries`, as [tree][mean, lowest, highest][leaf width]. Returns one more than the
// highest feature that any tree splits on.
inline Size survey_forest(const Forest& forest, Span<double> summaries, int n_threads) {
  const Size summary_size = 3 * Size(forest.leaf_width);
  summaries.require_size(forest.n_trees * summary_size);
  std::vector<Word> feature_bounds(forest.n_trees + 1);
  for_runs_of_trees(forest, n_threads, [&](Size begin, Size end) {
    std::vector<Byte> has_parent;
    for (Size tree = begin; tree < end; ++tree) {
      feature_bounds[tree] = check_tree(forest, tree, has_parent);
      sum_up_leaves(forest, tree, &summaries[tree * summary_size]);
    }
  });
  return *std::max_element(feature_bounds.begin(), feature_bounds.end());
}

// A counting sort, which lists the splits in `nodes` by feature. Returns the features that have
// any, and where each one's list starts. `feature_bound` is what the survey returned.
inline std::tuple<std::vector<long long>, std::vector<long long>> sort_splits_by_feature(
    const Forest& forest, Size feature_bound, Span<Word> nodes, int n_threads) {
  // Each part of the nodes counts every feature, so the parts are kept larger than that.
  const Size n_nodes = forest.tree_start[forest.n_trees];
  const Size n_parts = std::clamp<Size>(n_nodes / (feature_bound + 32768), 1, n_threads);
  const auto for_each_split = [&](Size part, auto&& visit) {
    const Word end = Word(n_nodes * (part + 1) / n_parts);
    for (Word node = Word(n_nodes * part / n_parts); node < end; ++node) {
      if (!forest.is_leaf(node)) visit(node, forest.feature[node]);
    }
  };
  const Size stride = feature_bound + 16;  // so that no two parts share a cache line
  std::vector<Word> counts(n_parts * stride);
  in_parallel(n_parts, n_threads, [&](Size part) {
    Word* const count = &counts[part * stride];
    for_each_split(part, [&](Word, Word feature) { ++count[feature]; });
  });

  std::vector<long long> features, starts{0};
  Word n_listed = 0;
  for (Size feature = 0; feature < feature_bound; ++feature) {
    for (Size part = 0; part < n_parts; ++part) {
      n_listed += std::exchange(counts[part * stride + feature], n_listed);
    }
    if (n_listed == starts.back()) continue;
    features.push_back(feature);
    starts.push_back(n_listed);
  }
  nodes.require_size(n_listed);
  in_parallel(n_parts, n_threads, [&](Size part) {
    Word* const next = &counts[part * stride];
    for_each_split(part, [&](Word node, Word feature) { nodes[next[feature]++] = node; });
  });
  return {std::move(features), std::move(starts)};
}
