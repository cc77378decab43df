// A whole model in one piece, for the methods that need its prediction and not only sums of leaves.
// _layout/_whole_model.py lays it out.
#pragma once

#include "methods/prediction/records.h"

// What a step of a link does to a register x, with its numbers a and b.
inline constexpr Word kAffine = 0;    // a x + b
inline constexpr Word kClip = 1;      // to the range from a to b
inline constexpr Word kSnap = 2;      // what is within b of a becomes a
inline constexpr Word kPolyline = 3;  // through `count` corners, from the `other`-th on
inline constexpr Word kExp = 4, kExpit = 5, kLog = 6, kLogit = 7, kSoftplus = 8;
inline constexpr Word kSquare = 9, kSignedSquare = 10;
inline constexpr Word kAdd = 11;         // adds a times the `other` register
inline constexpr Word kLogSoftmax = 12;  // of `count` registers
inline constexpr Word kSoftmax = 13;     // likewise
inline constexpr Word kNormalize = 14;   // likewise; if all are zero, each becomes a
inline constexpr Word kPick = 15;        // what the row's label says: see Pick

struct LinkStep {
  Word kind, target, count, other;
  double a, b;
};

struct Corner {
  double x, y;
};

// Each raw output of each term has a register, which starts as its base. Trees add to those, and
// the link's steps then leave the results in some of them.
struct WholeModel {
  const Node* nodes;
  const Word* roots;
  const Word* tree_registers;
  const double* bases;
  const LinkStep* steps;
  const Corner* corners;
  const Word* results;
  Word n_trees, n_registers, n_steps, n_results;
};
