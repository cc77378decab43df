// What _layout/_descent.py lays out.
#pragma once

#include "common/records.h"

// The kinds of worth that a paused split keeps: see Descender.
inline constexpr int kKindsAlone = 2, kKindsWithPairs = 5;

// The larger subtree is on side 0, and the flags of the test's shape follow that order. The test's
// earlier edge is given as the level that it leads to.
struct LinkedSplit {
  Test test;
  Word children[2];  // a split's index, or the bits of a leaf's value
  Word parent;
  Word is_flipped;  // whether the rows that pass the test go to side 1

  INLINE bool is_leaf(Word side) const { return test.shape & kFirstIsLeaf << side; }
};

// A feature above a split that forms a wanted pair with the split's own.
struct PartnerAbove {
  Word slot;
  Word level;  // that the last edge on it leads to
};

// A chunk is a run of roots. Its slots are its terms, each repeated for every target.
struct Descent {
  Walk walk;
  const LinkedSplit* splits;
  const Word* roots;
  const Word* first_partners;  // by split, or null if there are no pairs
  const PartnerAbove* partners;
  const float* coalition_weights;  // [row's strays + 2][background row's strays + 2]
  Word weights_per_row, stray_bits;

  const Word* background;       // keys, as [column][lane], padded to whole tiles
  const Word* background_rows;  // by lane
  Word n_background, padded_background;

  // Each lane has one weight for all of the rows that are explained. Or, if this is null,
  // each of those brings its own, as [raw output][target][background row], from this column on.
  const float* weights;
  Word first_weight, n_weights;
  Word n_targets;
  const Word* chunk_outputs;  // the raw output of each chunk's trees
};
