// Writes the records of the background walk that depend on the model alone.
#pragma once

#include "layout/pairs.h"
#include "methods/background_walk/records.h"

// Calls visit(first place, second place, pair) for each wanted pair on the path.
template <class Visitor>
void for_each_pair(const PairChoice& choice, const Path& path, Visitor&& visit) {
  const Span<const Path::Feature> features = path.features();
  for (Word second = 1; second < features.size; ++second) {
    for_each_partner(choice, features[second], {features.data, second},
                     [&](const Path::Feature& first, Pair pair) {
                       visit(Word(&first - features.data), second, pair);
                     });
  }
}

// By tree, the terms that its leaves have for pairs.
inline std::vector<long long> count_pair_terms(Trees trees, const PairChoice& choice,
                                               int n_threads) {
  std::vector<long long> counts(trees.size);
  for_each_tree(trees, n_threads, [&](Size index, Path& path) {
    long long count = 0;
    path.descend(trees[index], [&](const OrderedSplit& split) {
      for_leaves_of(trees[index], split, path,
                    [&](double) { for_each_pair(choice, path, [&](auto...) { ++count; }); });
    });
    counts[index] = count;
  });
  return counts;
}

// `starts` has an entry for each tree, and one more for where the last ends.
inline ChunkPairs write_leaves(Trees trees, const PairChoice& choice, Word n_key_columns,
                               Span<const long long> first_trees, Span<const TreeStart> starts,
                               Span<Fork> all_forks, Span<Leaf> all_leaves, Span<Word> all_edges,
                               Span<LeafTerm> all_terms, int n_threads) {
  starts.require_size(trees.size + 1);
  return for_each_chunk(trees, first_trees, n_threads, [&](Size index, Path& path, auto& numbers) {
    const TreeStart start = starts[index], end = starts[index + 1];
    Writer<Fork> forks(all_forks, start.fork, end.fork);
    Writer<Leaf> leaves(all_leaves, start.leaf, end.leaf);
    Writer<Word> edges(all_edges, start.edge, end.edge);
    Writer<LeafTerm> terms(all_terms, start.term, end.term);
    const auto add_leaf = [&](double value) {
      const Word first_edge = edges.position(), first_term = terms.position();
      const Word n_features = Word(path.features().size);
      for (Word place = 0; place < n_features; ++place) {
        edges.add(path.features()[place].edge);
        terms.add({path.features()[place].column, place, place});
      }
      for_each_pair(choice, path, [&](Word first, Word second, Pair pair) {
        terms.add({n_key_columns + numbers(pair), first, second});
      });
      const Word n_terms = terms.position() - first_term;
      leaves.add({float(value), first_edge, n_features, first_term, n_terms, 0, 0, kNoTable});
    };
    path.descend(trees[index], [&](const OrderedSplit& split) {
      const Word first_leaf = leaves.position();
      for_leaves_of(trees[index], split, path, add_leaf);
      forks.add({split.test, path.level(), first_leaf, leaves.position()});
    });
  });
}
