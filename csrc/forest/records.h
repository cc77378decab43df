// The Forest of _forest/_trees.py, which says what each member means.
#pragma once

#include "common/lanes.h"

inline constexpr int kLeaf = -1;
// LightGBM takes anything this close to zero for zero. It is 1e-35 rounded to a float.
inline constexpr double kZeroBand = 1.0000000180025095e-35;

struct Forest {
  const long long* tree_start;
  const int* left;
  const int* right;
  const int* feature;
  const double* threshold;
  const Byte* missing_left;
  const Byte* zero_is_missing;
  const Byte* is_categorical;
  const int* category_start;
  const long long* categories;
  const double* cover;
  const double* value;
  double missing_value;
  Word n_trees, n_features, leaf_width, float32_input, truncates_negatives;

  INLINE bool is_leaf(Word node) const { return left[node] == kLeaf; }
  INLINE Word n_nodes(Size tree) const { return Word(tree_start[tree + 1] - tree_start[tree]); }
  INLINE const double* values_of(Word leaf) const { return value + Size(leaf) * leaf_width; }
  INLINE double share_of(Word child, Word sibling) const;
};

// A child's share of its parent's cover, which is one half where no training row arrived.
INLINE double Forest::share_of(Word child, Word sibling) const {
  const double both = cover[child] + cover[sibling];
  return both > 0 ? cover[child] / both : 0.5;
}
