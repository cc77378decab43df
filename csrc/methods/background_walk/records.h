// What _layout/_background_walk.py lays out.
#pragma once

#include "common/records.h"

// A leaf's path has n_features distinct features. A row's pattern has a bit for each of them,
// set if the row strays from the path at any split on that feature.
struct alignas(16) Leaf {
  float value;
  Word first_edge, n_features;  // in path_edges: the last edge on each feature
  Word first_term, n_terms;
  // The background's patterns, in groups with equally many bits set. A group is that number,
  // its size, and then for each pattern a weight and its words.
  Word first_group, n_groups;
  Word table;  // where every term's value for every pattern starts, or kNoTable
};
inline constexpr Word kNoTable = 0xffffffff;

// One feature's credit (first == second) or one pair's, by position on the path.
struct LeafTerm {
  Word slot, first, second;
};

// Where a tree's records start in each array.
struct TreeStart {
  Word fork, leaf, edge, term;
};

struct BackgroundWalk {
  Walk walk;
  const Fork* forks;
  const Leaf* leaves;
  const Word* path_edges;
  const LeafTerm* leaf_terms;
  const Word* groups;
  const float* tables;
  const float* coalition_weights;  // [background's strays][row's strays + 2]
  Word weights_per_row;
};
