// The descent of small trees on a CPU.
//
// A small tree has so few ways down that many pairs share them. So a tile of background rows goes
// down together, in the lanes, and turns back only where none of them has a mixture left.
#pragma once

#include <algorithm>

#include "common/lane_set.h"
#include "methods/descent/descent.h"

inline constexpr Word kMostLaneDepth = 31;  // which bounds the recursion, and fits look_up

template <bool Pairs>
class DescentLanes {
 public:
  explicit DescentLanes(const Descent& method) : method(method) {
    std::fill_n(path, kMostLaneDepth, Agreement{all_if(true), true});
  }

  void run(const DescentJob& job, Word first, Word count, float* all_terms) {
    keys = job.keys;
    for (Word tile = 0; tile < count; tile += kLanes) {
      others = method.background + first + tile;
      terms = reinterpret_cast<Floats*>(all_terms + tile);
      PerRow<Word> lanes;
      for (int lane = 0; lane < kLanes; ++lane) lanes.at[lane] = tile + lane;
      const LaneSet in_use = to_lanes(bit_cast<Words>(lanes) < splat(count));
      for (Word tree = job.chunk.begin; tree < job.chunk.end; ++tree) {
        Worth<Pairs, Floats> worth;
        visit(method.roots[tree], in_use, Words{}, 0, worth);
      }
    }
  }

 private:
  // Who has followed the path at every split on one feature.
  struct Agreement {
    LaneSet lanes;
    bool row;
  };

  // The row has to give a feature where a lane strays from the path, and the lane where it does.
  void visit(Word at, LaneSet mixing, const Words& n_from_row, Word n_from_other,
             Worth<Pairs, Floats>& total) {
    const LinkedSplit split = method.splits[at];
    const Test& test = split.test;
    const Walk& walk = method.walk;
    const Words lanes = load_lanes<Words>(others + Size(test.column) * method.padded_background);
    const LaneSet go_first = to_lanes(passes(walk, test, lanes));
    const Word row_side =
        !test.sends_first(walk.sets, walk.key_shift, keys[Size(test.column) * kTileRows]);
    const Agreement earlier = path[split.place];

    // Along the row's own way, the lanes that go the other way stray.
    const LaneSet along = earlier.lanes & (go_first ^ all_if(row_side));
    const LaneSet parting = earlier.lanes & ~along;
    Worth<Pairs, Floats> own{}, other{};
    if (const LaneSet left = mixing & (along | all_if(earlier.row))) {
      path[split.place] = {along, earlier.row};
      take(split, row_side, left, n_from_row + zero_outside(parting, splat(1u)), n_from_other, own);
    }
    // Only those lanes lead the other way.
    if (const LaneSet left = mixing & parting) {
      path[split.place] = {parting, false};
      take(split, !row_side, left, n_from_row, n_from_other + earlier.row, other);
    }
    path[split.place] = earlier;
    EACH(kind, kKinds<Pairs>) total.to[kind] = own.to[kind] + other.to[kind];
    if (!earlier.row) return;  // the feature has been credited above

    const auto earned = [&](int by_row, int by_other) {
      return zero_outside(parting, own.to[by_row]) - other.to[by_other];
    };
    credit(test.column, earned(kRow, kOther));
    if constexpr (Pairs) {
      const Floats with_row = earned(kRowAndRow, kRowAndOther);
      const Floats with_other = -earned(kRowAndOther, kOtherAndOther);
      for (Word i = method.first_partners[at]; i < method.first_partners[at + 1]; ++i) {
        const PartnerAbove partner = method.partners[i];
        const Agreement above = path[partner.place];
        const LaneSet strayed = ~above.lanes;
        credit(partner.slot, above.row ? zero_outside(strayed, with_row) : with_other);
      }
    }
  }

  INLINE void take(const LinkedSplit& split, Word side, LaneSet mixing, const Words& n_from_row,
                   Word n_from_other, Worth<Pairs, Floats>& worth) {
    const Word child = side ? split.children[1] : split.children[0];
    if (!split.is_leaf(side)) return visit(child, mixing, n_from_row, n_from_other, worth);
    const Floats reached = zero_outside(mixing, splat(bit_cast<float>(child)));
    worth = leaf_worth<Pairs>([&](Word of_row, Word of_other) {
      const Word first = (n_from_other + 2 - of_other) * method.weights_per_row + 2 - of_row;
      return reached * look_up(method.coalition_weights + first, 5, n_from_row);
    });
  }

  INLINE void credit(Word term, const Floats& amount) {
    Floats& sum = terms[Size(term) * (kBackgroundTile / kLanes)];
    sum = sum + amount;
  }

  const Descent method;
  const Word *keys, *others;
  Floats* terms;
  Agreement path[kMostLaneDepth];  // by place
};
