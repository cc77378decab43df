// What _layout/_leaf_walk.py lays out.
#pragma once

#include "common/records.h"

inline constexpr int kLeafPoints = 8;  // the most quadrature points that a leaf takes at once
// A leaf with more features than those points can integrate is listed again, with the other points.
inline constexpr int kLeafPasses = 2;

struct alignas(16) LeafRule {
  float t[kLeafPoints];
  float stray_pull[kLeafPoints];  // -1 / (1 - t)
  float weight[kLeafPoints];
  Word n_points;  // which is 0 for a pass that is not needed
};

// What a leaf's path asks of one feature.
struct alignas(8) LeafFeature {
  float share;  // the product of the shares taken on it
  Short slot;
  Byte edge;  // the last edge on it
  Byte rule;  // the leaf's
};

struct alignas(16) WeighedLeaf {
  // By point, the leaf's value times the point's weight, times the chance of reaching the leaf for
  // a row that agrees with all of its path.
  float worth[kLeafPoints];
  Word first_feature, n_features, rule, n_points;
};

struct LeafWalk {
  Walk walk;
  const Fork* forks;
  const WeighedLeaf* leaves;
  const LeafFeature* features;
  const LeafRule* rules;  // [features on a path][pass]
  Word n_leaves, n_features;
};
