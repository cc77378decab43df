// Partial dependences at each row's own values, with the rows as their own background. Friedman's
// H is made from their variances.
//
// Let a_f(x) be 1 if row x agrees with a leaf's path on feature f, and 0 if it strays. Let N be the
// weight of the rows that reach the leaf, N_f that of the rows that stray on f at most, and N_fg
// the same for two features. Apart from constants, a leaf of value v then adds
//
//   v N_f a_f                                  to the partial dependence on f, and
//   v (N_fg a_f a_g - N_f a_f - N_g a_g)       to the interaction of f and g.
//
// So the background comes down to a few coefficients. count.h finds them, and gathers them from
// the leaves at the splits, which have far fewer pairs. steps.h adds them up for some rows, and
// when_last.h gives the dependences on all features but one. Every sum is float64, since gathering
// makes terms that cancel.
#pragma once

#include "layout/records.h"

inline constexpr int kMostDependenceRows = 4096;  // that go down a tree together

// Of 1 or 0 for a row that agrees with an edge, of the same for a partner's edge, and of their
// product. To agree with an edge, a row must also agree with those above it on the same feature.
struct Coefficients {
  double own, partner, both;
};

// What a split adds to one pair's interaction. Its own edge is the one to the split's first child.
struct PairTerm {
  Word pair;
  Word partner_edge;  // the last edge above the split on the pair's other feature
  Coefficients coefficients;
};

struct CountedSplit {
  Word edge;  // that leads to it, or 0 for the root
  Word n_terms;
  Size first_term;
  double weights[2];  // of the rows that agree with the edge to each child
  double alone;       // the coefficient of its first edge in its group's partial dependence

  INLINE Word first_edge() const { return (edge + 1) / 2 * 2 + 1; }
};

struct Dependences {
  const OrderedTree* trees;
  const double* scales;  // by output
  const Word* sets;
  const Word* groups;     // by key column
  const Byte* is_paired;  // by key column
  const Word* pairs;      // [pair][the lower group, the higher]
  // Where each tree's records start, and where the last one's end.
  const long long* first_splits;
  const long long* first_terms;
  CountedSplit* splits;
  PairTerm* terms;
  Word n_trees, n_outputs, n_columns, n_groups, n_pairs, key_shift;
};
