// Trees in the order of the walks, from which every method is laid out.
#pragma once

#include "common/records.h"

inline constexpr int kMostWidth = 4;  // the outputs that can share a walk
inline constexpr Word kZeroLeaf = 0xffffffff;

// The first child is the one with less cover: float32 holds a share near 0 to full precision,
// but not one near 1.
struct OrderedSplit {
  Test test;
  Word leaves[2];  // on each side, the forest's node of some leaf, or kZeroLeaf
  Word size;       // the splits in the subtree
  float share;     // the first child's share of the cover

  INLINE bool is_leaf(int side) const { return test.shape & kFirstIsLeaf << side; }
  INLINE double share_of(int side) const { return side ? 1 - double(share) : share; }
  INLINE Word step_to(int side) const;
};

// How far after this split the one on that side lies, or 0 if that is a leaf. This and value_of
// use arithmetic in place of branches, which could not be predicted.
INLINE Word OrderedSplit::step_to(int side) const {
  const bool has_first = !is_leaf(0);
  return !is_leaf(side) * (1 + side * has_first * this[has_first].size);
}

// One of the forest's trees, as one output sees it, or a few that share a walk. Subtrees whose
// leaves are all the same to those outputs have become leaves.
struct OrderedTree {
  // Python says which tree and outputs are wanted.
  const double* values;  // the forest's
  Word leaf_width;
  Word source;  // the tree's number in the forest
  Word output;  // the first, by its place among those that are explained
  Word width;
  Word value_columns[kMostWidth];
  // Leaves are taken less a typical one, and divided by a power of two. That changes no
  // attribution, and keeps float32 from losing the differences between them.
  double centres[kMostWidth], scales[kMostWidth];

  // layout/splits.h fills in the rest.
  const OrderedSplit* splits;  // in pre-order
  Word n_splits, depth;
  // A split's features are the distinct ones on the path down to and including it.
  Word most_features;
  Size total_features;

  INLINE double offset_of(const OrderedSplit& split, int side, int lane) const;
  INLINE double value_of(const OrderedSplit& split, int side, int lane = 0) const;
  INLINE bool has_value(const OrderedSplit& split, int side) const;
};

// How far that side is from the typical leaf, which is zero unless the side is a leaf.
INLINE double OrderedTree::offset_of(const OrderedSplit& split, int side, int lane) const {
  const bool is_kept = split.is_leaf(side) & (split.leaves[side] != kZeroLeaf);
  const Size leaf = is_kept * split.leaves[side];
  const double choices[] = {centres[lane], values[leaf * leaf_width + value_columns[lane]]};
  return choices[is_kept] - centres[lane];
}

INLINE double OrderedTree::value_of(const OrderedSplit& split, int side, int lane) const {
  return offset_of(split, side, lane) / scales[lane];
}

INLINE bool OrderedTree::has_value(const OrderedSplit& split, int side) const {
  return offset_of(split, side, 0) != 0;
}

// A pair of players is wanted if their groups differ, and are listed or all pairs are wanted.
struct PairChoice {
  const KeyColumn* columns;
  const long long* group_of;  // by player
  const Byte* is_paired;      // by player, whether it is in any wanted pair
  const Size* listed;         // sorted, as the lower group times 2^32 plus the higher
  Word n_listed, wants_all;
};
