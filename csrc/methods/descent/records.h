// What _layout/_descent.py lays out.
#pragma once

#include "common/records.h"

struct LinkedSplit {
  Test test;
  Word children[2];  // a split's index, or the bits of a leaf's value
  Word place;        // of its feature among the distinct ones on the path

  INLINE bool is_leaf(Word side) const { return test.shape & kFirstIsLeaf << side; }
};

// A feature above a split that forms a wanted pair with the split's own.
struct PartnerAbove {
  Word slot, place;
};

// The weights of a leaf's value that a fork keeps: see Worth.
inline constexpr int kKindsAlone = 2, kKindsWithPairs = 5;

// A chunk is a run of roots. Its slots are its terms, each repeated for every target.
struct Descent {
  Walk walk;
  const LinkedSplit* splits;
  const Word* roots;
  Word n_places;
  const Word* first_partners;  // by split, or null if there are no pairs
  const PartnerAbove* partners;
  const float* coalition_weights;  // [features from the background + 2][those from the row + 2]
  Word weights_per_row;

  const Word* background;  // keys, as [column][row], padded to whole tiles
  Word n_background, padded_background;

  // Each background row has one weight for all of the rows that are explained. Or, if this is null,
  // each of those brings its own, as [raw output][target][background row], from this column on.
  const float* weights;
  Word first_weight, n_weights;
  Word n_targets;
  const Word* chunk_outputs;  // the raw output of each chunk's trees
};
