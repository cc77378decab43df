// The descent: exact interventional values of one row, with background rows in the lanes.
//
// Mix the row with a background row, feature by feature. A mixture can follow a path as long as
// no feature strays from it in both rows, so the descent turns back where no lane is left, and sees
// a small part of a deep tree. To reach a leaf, the mixture needs the row's value wherever the
// background row strays, which earns those features credit, and the background row's value
// wherever the row strays, which costs those features credit. The amount depends only on how many
// features there are of each kind. So leaves are summed on the way back up, and each feature is
// credited once, at the edge where it first strays.
#pragma once

#include "common/lane_set.h"
#include "common/tile.h"
#include "methods/descent/records.h"

// An edge of the path, as the row and the lanes meet it. To agree is to have taken this edge, and
// each of those above it on the same feature.
struct alignas(4) Edge {
  LaneSet mixing;  // the lanes in which some mixture gets this far
  LaneSet agreeing;
  bool row_agrees;
  Byte side;
};

// All lanes take the same branch, which costs a GPU little. A CPU would guess it wrongly, and does
// better to work out the zeros.
INLINE bool may_skip(bool is_all_zero) { return kIsGpu && is_all_zero; }

struct DescentMemory {
  Interleaved<Edge> path;     // by the level that the edge leads to
  Interleaved<Floats> terms;  // each lane's sums
  Interleaved<Floats> paused;
};

// `key_of` gives the row's key in a key column.
template <bool Pairs, class KeyOf>
class Descender {
 public:
  INLINE Descender(const Descent& method, const DescentMemory& memory, KeyOf key_of,
                   Word first_lane)
      : method(method),
        memory(memory),
        key_of(key_of),
        lanes(in_register(method.background + first_lane)) {}

  // Adds one tree's values to the terms. Entry 0 of the path holds the lanes that are in use.
  INLINE void run(Word root) {
    arrive_at(root);
    for (;;) {
      if (any_lane(edge.mixing)) {
        count_strays(1);
        if (!split.is_leaf(edge.side)) {
          go_down();
          continue;
        }
        leave_edge(leaf_worth());
      }
      while (edge.side == 1) {
        if (level == 0) return;
        go_up();
      }
      take_edge(1, lanes_that_stray(), row_strays());  // what left side 0 went this way
    }
  }

 private:
  // What some leaves are worth to a feature, or to a pair, by which of the rows strays on each.
  enum { kLane, kRow, kLaneAndLane, kLaneAndRow, kRowAndRow };
  static constexpr int kKinds = Pairs ? kKindsWithPairs : kKindsAlone;
  struct Worth {
    Floats to[kKinds];
  };

  INLINE void read_split(Word index) {
    split = method.splits[at = index];
    earlier = memory.path[split.test.earlier()];
  }

  INLINE void arrive_at(Word index) {
    read_split(index);
    PREFETCH(method.splits + split.children[0] * !split.is_leaf(0));
    PREFETCH(method.splits + split.children[1] * !split.is_leaf(1));
    const Test& test = split.test;
    const Walk& walk = method.walk;
    const Words keys = load_lanes<Words>(lanes + Size(test.column) * method.padded_background);
    const LaneSet passing = to_lanes(passes(walk, test, keys));
    const bool row_passes = test.sends_first(walk.sets, walk.key_shift, key_of(test.column));
    take_edge(0, earlier.agreeing & (passing ^ all_if(split.is_flipped)),
              earlier.row_agrees & (row_passes != bool(split.is_flipped)));
    worth = {};
  }

  INLINE void take_edge(Byte side, LaneSet agreeing, bool row_agrees) {
    const LaneSet mixing = memory.path[level].mixing & (agreeing | all_if(row_agrees));
    edge = {mixing, agreeing, row_agrees, side};
  }

  // Side 1 has at most half of a subtree, so few sums are ever paused, however deep the tree is.
  INLINE void go_down() {
    if (edge.side == 1) EACH(kind, kKinds) memory.paused[n_paused++] = worth.to[kind];
    memory.path[++level] = edge;
    arrive_at(edge.side ? split.children[1] : split.children[0]);
  }

  INLINE void go_up() {
    const Worth below = worth;
    edge = memory.path[level--];
    read_split(split.parent);
    worth = {};
    if (edge.side == 1) {
      n_paused -= kKinds;
      EACH(kind, kKinds) worth.to[kind] = memory.paused[n_paused + kind];
    }
    leave_edge(below);
  }

  // Who strays on the split's feature for the first time.
  INLINE LaneSet lanes_that_stray() const { return earlier.agreeing & ~edge.agreeing; }
  INLINE bool row_strays() const { return earlier.row_agrees & !edge.row_agrees; }

  INLINE void count_strays(int step) {
    n_row_strays += step * row_strays();
    if (may_skip(!edge.row_agrees)) return;  // no lane that strays here goes on
    const Words ones = zero_outside(lanes_that_stray(), splat(1u));
    n_lane_strays = step > 0 ? n_lane_strays + ones : n_lane_strays - ones;
  }

  INLINE Worth leaf_worth() const {
    const float value = bit_cast<float>(edge.side ? split.children[1] : split.children[0]);
    const Floats reached = zero_outside(edge.mixing, splat(value));
    // The features that are being credited do not count toward the size of the coalition.
    const auto crediting = [&](Word of_lane, Word of_row) {
      const Word first = (n_row_strays + 2 - of_row) * method.weights_per_row + 2 - of_lane;
      if (kIsGpu) return reached * gather(method.coalition_weights, n_lane_strays + splat(first));
      return reached * look_up(method.coalition_weights + first, method.stray_bits, n_lane_strays);
    };
    if constexpr (Pairs) {
      return {
          {crediting(1, 0), crediting(0, 1), crediting(2, 0), crediting(1, 1), crediting(0, 2)}};
    } else {
      return {{crediting(1, 0), crediting(0, 1)}};
    }
  }

  INLINE void leave_edge(const Worth& below) {
    EACH(kind, kKinds) worth.to[kind] = worth.to[kind] + below.to[kind];
    if (may_skip(!earlier.row_agrees)) return;  // the feature has been credited above
    count_strays(-1);
    const auto own_share = [&](int if_lane_strays, int if_row_strays) {
      if (may_skip(row_strays())) return -below.to[if_row_strays];
      const Floats earned = zero_outside(lanes_that_stray(), below.to[if_lane_strays]);
      if (kIsGpu) return earned;
      return multiply_add(splat(-float(row_strays())), below.to[if_row_strays], earned);
    };
    credit(split.test.column, own_share(kLane, kRow));
    if constexpr (Pairs) {
      // A pair is credited where the second of its features strays.
      const Floats with_lane = own_share(kLaneAndLane, kLaneAndRow);
      const Floats with_row = -own_share(kLaneAndRow, kRowAndRow);
      const Word end = earlier.row_agrees ? method.first_partners[at + 1] : 0;
      for (Word i = method.first_partners[at]; i < end; ++i) {
        const PartnerAbove partner = method.partners[i];
        const Edge above = memory.path[partner.level];
        const LaneSet strayed = ~above.agreeing;
        credit(partner.slot, above.row_agrees ? zero_outside(strayed, with_lane) : with_row);
      }
    }
  }

  INLINE void credit(Word term, const Floats& amount) const {
    memory.terms[term] = memory.terms[term] + amount;
  }

  const Descent& method;
  const DescentMemory& memory;
  const KeyOf key_of;
  const Word* const lanes;  // this thread's keys of the background

  Word at, level = 0, n_paused = 0;
  LinkedSplit split;
  Edge edge;     // of the split, that is being tried
  Edge earlier;  // the nearest above on the same feature
  Worth worth;   // of the leaves below the split that have been seen
  Words n_lane_strays{};
  Word n_row_strays = 0;
};

// The weight of each lane's pair with the row, for one of the row's blocks of weights.
INLINE Floats pair_weights(const Descent& method, const Rows& rows, Size row, Word block,
                           Word first_lane) {
  if (method.weights) return load_lanes<Floats>(method.weights + first_lane);
  PerRow<float> weights{};
  const long long first = method.first_weight + Size(block) * method.n_background;
  const char* cells = rows.data + (long long)row * rows.row_stride + first * rows.column_stride;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (first_lane + lane >= method.n_background) break;
    const char* cell = cells + method.background_rows[first_lane + lane] * rows.column_stride;
    weights.at[lane] = rows.is_double ? float(*reinterpret_cast<const double*>(cell))
                                      : *reinterpret_cast<const float*>(cell);
  }
  return bit_cast<Floats>(weights);
}

// Takes one row through a chunk of trees. Its sum for a slot goes to sums[slot * kTileRows].
template <bool Pairs, class KeyOf>
INLINE void descend(const Descent& method, const DescentMemory& memory, Word chunk_index,
                    const Rows& rows, Size row, KeyOf key_of, float* sums) {
  const Chunk chunk = method.walk.chunks[chunk_index];
  const Word n_targets = method.n_targets, n_terms = chunk.n_slots / n_targets;
  for (Word first = 0; first < method.n_background; first += kTileRows) {
    const Word first_lane = first + thread_in_tile() * kLanes;
    PerRow<Word> lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes.at[lane] = first_lane + lane;
    const LaneSet in_use = to_lanes(bit_cast<Words>(lanes) < splat(method.n_background));
    memory.path[0] = {in_use, all_if(true), true, 0};
    for (Word term = 0; term < n_terms; ++term) memory.terms[term] = Floats{};

    Descender<Pairs, KeyOf> descender(method, memory, key_of, first_lane);
    for (Word tree = chunk.begin; tree < chunk.end; ++tree) descender.run(method.roots[tree]);

    for (Word target = 0; target < n_targets; ++target) {
      const Word block = method.chunk_outputs[chunk_index] * n_targets + target;
      const Floats weights = pair_weights(method, rows, row, block, first_lane);
      for (Word term = 0; term < n_terms; ++term) {
        const float total = sum_over_tile(weights * memory.terms[term]);
        float& sum = sums[(Size(term) * n_targets + target) * kTileRows];
        if (thread_in_tile() == 0) sum = first ? sum + total : total;
      }
    }
  }
}
