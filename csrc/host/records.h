// What _inputs/_statistics.py hands to host/statistics.h.
#pragma once

#include "common/lanes.h"

// The kinds of element: a column's label, or whether it has one label, or is above a border.
inline constexpr Word kLabel = 0, kHasLabel = 1, kIsAbove = 2, kIsAboveOrMissing = 3;
// From zero, each element x takes a key to kKeyFactor * (key + kKeyFactor * x), in 64 bits.
inline constexpr Size kKeyFactor = 0x4906BA494954CB65;

struct Element {
  double value;  // the label's hash, or the border
  Word kind, input;
};

struct Projection {
  // A key's highest bits pick a slot of the directory, which points at the first stored key that
  // is not lower. The last key is the highest there is, and stands for all that training never met.
  Size first_slot, last_key;
  Word shift;
  Word first_member, end_member, first_statistic, end_statistic;
};

struct StatisticsIndex {
  const Element* elements;
  const Projection* projections;
  const Word* members;  // the projections' elements
  const Word* directory;
  const Size* keys;
  const Size* rank_offsets;  // by statistic, from a key's place to its rank's
  const Byte* ranks;
  Word n_elements, n_projections, n_statistics, n_inputs;
};

// A column of a wide result, and the distinct column that it is a copy of.
struct ExpandedCell {
  Word place, source;
};
