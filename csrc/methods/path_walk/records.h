// What _layout/_path_walk.py lays out.
#pragma once

#include "common/records.h"

template <int Width>
struct Split {
  Test test;
  float share;                        // the first child's share of the cover, at most 1/2
  float earlier_share;                // the product of the shares taken above on the same feature
  float first[Width], second[Width];  // leaf values
};

struct Point {
  float t, weight;
  float stray_pull;  // -1 / (1 - t)
};

// The numbers of points in a pass for which the walk is compiled: for one output, and for
// kMostWidth outputs that share a walk.
#define NARROW_POINTS 1, 2, 3, 4, 6, 7, 8
#define WIDE_POINTS 2, 4

// One walk of one tree, over some of its quadrature points.
struct Pass {
  Word first_split, end_split;
  Word first_partner, end_partner;
  Word first_point;
};

// Another feature on the path to a split. Each split's partners, in post-order, end with slot 0.
struct Partner {
  Word slot;
  Word edge;    // the last edge on that feature
  float share;  // the product of the shares taken on that feature
};

struct PathWalk {
  Walk walk;
  const Pass* passes;
  const void* splits;  // Split<width>
  const Point* points;
  const Partner* partners;
  Word n_points;  // in a pass
  Word width, has_pairs;
};
