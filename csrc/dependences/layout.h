// Writes the records of records.h that depend on the model alone.
#pragma once

#include "dependences/records.h"
#include "layout/pairs.h"

// Calls visit(place on the path, feature) for each partner of the split at hand.
template <class Visitor>
void for_each_paired(const Dependences& method, const Path& path, Visitor&& visit) {
  const Path::Feature& own = path.own_feature();
  if (!method.is_paired[own.column]) return;
  for (const Path::Feature& other : path.features()) {
    if (&other == &own || !method.is_paired[other.column]) continue;
    visit(Word(&other - path.features().data), other);
  }
}

// The splits must start as zeros. Any two paired groups that share a path must be listed.
inline void lay_out_dependences(const Dependences& method, int n_threads) {
  Numbering numbers;
  for (Size i = 0; i < method.n_pairs; ++i) {
    numbers(pair_of(method.pairs[2 * i], method.pairs[2 * i + 1]));
  }
  for_each_tree({method.trees, method.n_trees}, n_threads, [&](Size index, Path& path) {
    const OrderedTree& tree = method.trees[index];
    const Size end = method.first_terms[index + 1];
    Size n_terms = method.first_terms[index];
    path.descend(tree, [&](const OrderedSplit& split) {
      CountedSplit* const own = &method.splits[method.first_splits[index] + (&split - tree.splits)];
      for (const int side : {0, 1}) {
        if (!split.is_leaf(side)) own[split.step_to(side)].edge = own->first_edge() + side;
      }
      own->first_term = n_terms;
      const Word group = method.groups[split.test.column];
      for_each_paired(method, path, [&](Word, const Path::Feature& partner) {
        const Word pair = numbers.known(pair_of(group, method.groups[partner.column]));
        require(pair < method.n_pairs && n_terms < end, "a pair is not listed");
        method.terms[n_terms++] = {pair, partner.edge, {}};
      });
      own->n_terms = Word(n_terms - own->first_term);
    });
  });
}
