// What _layout/_curves.py lays out.
#pragma once

#include "model/records.h"

inline constexpr int kMostGridPoints = 128;

// Some of a grid's points, with a bit for each.
struct alignas(16) PointSet {
  Size low, high;
};

// One side of a split, with the rows and the points that get there.
struct alignas(16) Branch {
  PointSet points;
  Word node, side, rows;
  Word sibling_rows;  // that reach the other side, if both are leaves that get the same points
};

// There is one chunk, whose slots lie as [result][point].
struct Curves {
  Walk walk;
  WholeModel model;
  const Byte* is_varied;     // by key column, whether the grid gives it in place of the row
  const PointSet* go_first;  // by node, if it tests such a column
  PointSet all_points;
  Word n_points;
};
