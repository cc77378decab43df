// The leaf walk: path-dependent values of trees whose leaves are mostly zero.
//
// One class's view of a fully grown forest is a few leaves at the ends of long paths. The path walk
// would pause at each split on the way down, and come back to it. Here a split only notes which
// rows agree with it, and each leaf that is not zero credits the features of its own path. A
// feature's credit is the integral over t of its pull, times the chance of reaching the leaf.
#pragma once

#include "common/forks.h"
#include "common/short_vector.h"
#include "methods/leaf_walk/records.h"

class LeafWalker {
 public:
  INLINE LeafWalker(const LeafWalk& method, const Tile& tile) : method(method), tile(tile) {}

  INLINE void run(const Chunk& chunk) {
    const Word first_leaf = method.forks[chunk.begin].first_leaf;
    features.open(method.features, method.leaves[first_leaf].first_feature, method.n_features);
    for_each_leaf(method.walk, method.forks, tile, chunk, [&](Word index) {
      PREFETCH(method.leaves + (index + kLeavesAhead < method.n_leaves ? index + kLeavesAhead : 0));
      const WeighedLeaf& leaf = method.leaves[index];
      const int count = leaf.n_features;
      features.reserve(count, [&](const LeafFeature& feature) { return prepare(feature); });
      credit_with<kLeafPoints>(leaf, &features.pop(count), count);
    });
  }

 private:
  static constexpr int kLeavesAhead = 4;
  using PerPoint = ShortVector<kLeafPoints>::Type;

  // What is the same for every row.
  struct Step {
    PerPoint kept;  // the share of the leaf's worth that is left to a row that strays
    PerPoint pull;  // for a row that agrees
    Word slot, edge;
  };
#if LEAF_WALK
  static_assert(sizeof(Step) + sizeof(Fork) == STEP_BYTES, "as Python counted");
#endif

  INLINE Step prepare(const LeafFeature& feature) const {
    const PerPoint t = bit_cast<PerPoint>(method.rules[feature.rule].t);
    const float share = feature.share;
    const PerPoint inverse = reciprocal(share + (1 - share) * t);
    return {share * (1 + -1 * t) * inverse, (1 - share) * inverse, feature.slot, feature.edge};
  }

  // Finds the code for the leaf's number of points, which are then all in registers.
  template <int Most>
  INLINE void credit_with(const WeighedLeaf& leaf, const Step* steps, int count) const {
    if constexpr (Most > 1) {
      if (leaf.n_points < Most) return credit_with<Most - 1>(leaf, steps, count);
    }
    credit<Most>(leaf, steps, count);
  }

  template <int Points>
  INLINE void credit(const WeighedLeaf& leaf, const Step* steps, int count) const {
    Floats worth[Points];
    EACH(k, Points) worth[k] = splat(leaf.worth[k]);
    NO_UNROLL for (const Step* step = steps; step < steps + count; ++step) {
      const Mask agrees = to_mask(tile.agreeing[step->edge]);
      const PerPoint kept = step->kept;
      EACH(k, Points) worth[k] = select(agrees, worth[k], worth[k] * splat(kept[k]));
    }
    const Floats strayed = weighted_sum(worth, method.rules[leaf.rule].stray_pull);
    NO_UNROLL for (const Step* step = steps; step < steps + count; ++step) {
      const PerPoint pull = step->pull;
      const Mask agrees = to_mask(tile.agreeing[step->edge]);
      tile.credit(step->slot, select(agrees, weighted_sum(worth, pull), strayed));
    }
  }

  // A CPU's vector stores may alias anything, so it would reload whatever is not a copy.
  const LeafWalk method;
  const Tile tile;
  Stream<LeafFeature, Step> features;
};
