// The path-dependent walk: exact SHAP values and interactions by Gauss-Legendre quadrature.
//
// Picture a random descent in which each feature is known with probability t. Where a feature is
// known the descent follows the row, and elsewhere it follows the cover. A split's credit is
//
//   surprise * integral over t of gain(t) reach(t) (first(t) - second(t))
//
// where `reach` is the chance of arriving, `first` and `second` are the children's expected
// values, and `surprise` is how far the row's choice departs from the cover's. The integrand is
// a polynomial, so a few points make the integral exact. docs/how-it-works.md has the details.
#pragma once

#include "common/short_vector.h"
#include "common/stream.h"
#include "common/tile.h"
#include "methods/path_walk/records.h"

// Walks for `Points` quadrature points and `Width` outputs at once, with the lowest `InlineHeight`
// levels of each tree in registers.
template <int Points, int Width, bool Pairs, int InlineHeight>
class PathWalker {
 public:
  INLINE PathWalker(const PathWalk& method, const Tile& tile) : method(method), tile(tile) {}

  INLINE void run(const Chunk& chunk) {
    for (Word i = chunk.begin; i < chunk.end; ++i) walk_tree(method.passes[i]);
  }

 private:
  // ---- What is the same for every row ----

  using PerPoint = typename ShortVector<Points>::Type;

  struct Step {
    Split<Width> split;
    PerPoint sway;  // the chance that the feature is known, given that the descent got here
    PerPoint gain;
  };

  struct PartnerStep {
    PerPoint pull;  // of the partner's feature on `reach`, for rows that agree with its path
    Word slot, edge;
  };

#ifdef __CUDACC__
  static_assert(sizeof(Step) + Pairs * sizeof(PartnerStep) == STEP_BYTES, "as Python counted");
#endif

  // 1 / (the chance that a row which agrees gets past a feature's splits with this share).
  INLINE PerPoint inverse_chance(float share) const { return reciprocal(share + (1 - share) * t); }

  INLINE Step prepare(const Split<Width>& split) const {
    const PerPoint inverse = inverse_chance(split.earlier_share);
    return {split, t * inverse, split.earlier_share * inverse * inverse};
  }

  INLINE PartnerStep prepare(const Partner& partner) const {
    return {(1 - partner.share) * inverse_chance(partner.share), partner.slot, partner.edge};
  }

  // ---- One split, for the tile's rows ----

  struct Reach {
    Floats at[Points];  // quadrature weights included
  };
  struct Value {
    Floats at[Width][Points];
  };
  struct Visit {
    Floats surprise;
    Floats chance_of_first[Points];
  };

  static INLINE Floats surprise_of(const Step& step, const Decision& decision) {
    const float share = step.split.share;
    const Floats surprise = select(decision.goes_first, splat(1 - share), splat(-share));
    return zero_outside(decision.on_path, surprise);
  }

  static INLINE Visit visit_with(const Step& step, const Floats& surprise) {
    Visit visit;
    visit.surprise = surprise;
    EACH(k, Points) {
      visit.chance_of_first[k] =
          multiply_add(surprise, splat(step.sway[k]), splat(step.split.share));
    }
    return visit;
  }

  INLINE Visit enter(const Step& step, Word level) const {
    const Decision decision = tile.decide(method.walk, step.split.test);
    const Visit visit = visit_with(step, surprise_of(step, decision));
    tile.remember(decision, level);
    return visit;
  }

  static INLINE Reach first_reach(const Visit& visit, const Reach& reach) {
    Reach child;
    EACH(k, Points) child.at[k] = reach.at[k] * visit.chance_of_first[k];
    return child;
  }

  static INLINE Reach second_reach(const Visit& visit, const Reach& reach) {
    Reach child;
    EACH(k, Points) {
      child.at[k] = multiply_add(-reach.at[k], visit.chance_of_first[k], reach.at[k]);
    }
    return child;
  }

  static INLINE Value leaf(const float (&values)[Width]) {
    Value value;
    EACH(v, Width)
      EACH(k, Points) value.at[v][k] = splat(values[v]);
    return value;
  }

  static INLINE void fill_in_leaf(const Step& step, Value& first, Value& second) {
    if (!step.split.test.has_leaf()) return;
    if (step.split.test.first_is_leaf()) {
      first = leaf(step.split.first);
    } else {
      second = leaf(step.split.second);
    }
  }

  // Credits the split's feature, and returns the split's own expected value.
  INLINE Value join(const Step& step, const Visit& visit, const Reach& reach, const Value& first,
                    const Value& second) {
    const Word slot = step.split.test.column * Width;
    const PerPoint gain = step.gain;
    Value joined, reached_gap;
    EACH(v, Width) {
      EACH(k, Points) {
        const Floats gap = first.at[v][k] - second.at[v][k];
        reached_gap.at[v][k] = reach.at[k] * gap;
        joined.at[v][k] = multiply_add(visit.chance_of_first[k], gap, second.at[v][k]);
      }
      tile.credit(slot + v, visit.surprise * weighted_sum(reached_gap.at[v], gain));
    }
    if constexpr (Pairs) credit_partners(visit.surprise, gain, reached_gap);
    return joined;
  }

  // The same between two leaves, where the gap depends on neither t nor the row. Half of all
  // splits are of this kind.
  INLINE Value join_leaves(const Step& step, const Reach& reach) {
    const Split<Width>& split = step.split;
    const Floats weight = weighted_sum(reach.at, step.gain);
    const Floats surprise = surprise_of(step, tile.decide(method.walk, split.test));
    Value joined, reached_gap;
    EACH(v, Width) {
      const float gap = split.first[v] - split.second[v];
      const float mean = split.second[v] + split.share * gap;
      const Floats shift = surprise * splat(gap);
      EACH(k, Points) {
        reached_gap.at[v][k] = reach.at[k] * splat(gap);
        joined.at[v][k] = multiply_add(shift, splat(step.sway[k]), splat(mean));
      }
      tile.credit(split.test.column * Width + v, shift * weight);
    }
    if constexpr (Pairs) credit_partners(surprise, step.gain, reached_gap);
    return joined;
  }

  // A pair's credit is the same integral with one more factor: the pull of the other feature.
  // For a row that strayed from the path on that feature, the pull is the same whatever it is.
  INLINE void credit_partners(const Floats& surprise, const PerPoint& gain, Value integrand) {
    Floats strayed[Width];
    EACH(v, Width) {
      EACH(k, Points) integrand.at[v][k] = integrand.at[v][k] * splat(gain[k]);
      strayed[v] = weighted_sum(integrand.at[v], stray_pull);
    }
    for (;;) {
      partners.reserve(1, [&](const Partner& partner) { return prepare(partner); });
      const PartnerStep partner = partners.pop();
      if (!partner.slot) return;
      const Mask agrees = to_mask(tile.agreeing[partner.edge]);
      EACH(v, Width) {
        const Floats agreed = weighted_sum(integrand.at[v], partner.pull);
        tile.credit(partner.slot * Width + v, surprise * select(agrees, agreed, strayed[v]));
      }
    }
  }

  // ---- The lowest levels: recursion that the compiler unrolls into registers ----

  template <int Height>
  INLINE Value walk_subtree(const Step& step, Word level, const Reach& reach) {
    if constexpr (Height > 1) {
      const Test test = step.split.test;
      if (test.height() > 1) {
        const Visit visit = enter(step, level);
        if (Height == 2 && kIsGpu) return walk_two_levels(step, test, visit, reach);
        const Value first =
            test.first_is_leaf()
                ? leaf(step.split.first)
                : walk_subtree<Height - 1>(steps.pop(), level + 1, first_reach(visit, reach));
        const Value second =
            test.second_is_leaf()
                ? leaf(step.split.second)
                : walk_subtree<Height - 1>(steps.pop(), level + 1, second_reach(visit, reach));
        return join(step, visit, reach, first, second);
      }
    }
    return join_leaves(step, reach);
  }

  // The commonest subtree, with no branch between its children, so that a GPU can overlap them.
  INLINE Value walk_two_levels(const Step& step, const Test& test, const Visit& visit,
                               const Reach& reach) {
    if (!test.has_leaf()) {
      const Value first = join_leaves(steps.pop(), first_reach(visit, reach));
      const Value second = join_leaves(steps.pop(), second_reach(visit, reach));
      return join(step, visit, reach, first, second);
    }
    const Reach onward =
        test.first_is_leaf() ? second_reach(visit, reach) : first_reach(visit, reach);
    Value first = join_leaves(steps.pop(), onward), second = first;
    fill_in_leaf(step, first, second);
    return join(step, visit, reach, first, second);
  }

  // ---- The levels above: the same recursion on an explicit stack, so any depth will do ----

  // What a split keeps while its children are walked.
  struct Frame {
    static constexpr int kSize = 1 + Points + Width * Points;
    Interleaved<Floats> memory;
    INLINE Floats& surprise() const { return memory[0]; }
    INLINE Floats& reach(int k) const { return memory[1 + k]; }
    INLINE Floats& first(int v, int k) const { return memory[1 + Points + v * Points + k]; }
  };

  // No two splits on a path have the same height, and most splits are low. So a few frames in a
  // GPU's shared memory, one for each of the next heights, take most of the stack's traffic.
  INLINE Frame frame_of(const Step& step, Word level) const {
#if NEAR_FRAMES
    __shared__ Floats near[BLOCK_WARPS][NEAR_FRAMES][Frame::kSize][kTileThreads];
    const Word index = step.split.test.height() - InlineHeight - 1;
    if (!FAR_FRAMES || index < NEAR_FRAMES) return {&near[threadIdx.y][index][0][threadIdx.x]};
#endif
    return {tile.scratch + level * Frame::kSize};
  }

  INLINE void walk_tree(const Pass pass) {
    steps.open(static_cast<const Split<Width>*>(method.splits), pass.first_split, pass.end_split);
    if constexpr (Pairs) partners.open(method.partners, pass.first_partner, pass.end_partner);
    Reach reach;
    EACH(k, int(sizeof t / sizeof(float))) {
      const Point point = method.points[pass.first_point + (k < Points ? k : 0)];
      t[k] = point.t;
      stray_pull[k] = point.stray_pull;
      if (k < Points) reach.at[k] = splat(point.weight);
    }
    for (Word level = 0;;) {
      const int most_inlined = (1 << InlineHeight) - 1;
      steps.reserve(most_inlined, [&](const Split<Width>& split) {
        tile.prefetch_keys(split.test);
        return prepare(split);
      });
      const Step& step = steps.pop();
      if (step.split.test.height() > InlineHeight) {
        descend(step, level++, reach);
      } else if (!climb(walk_subtree<InlineHeight>(step, level, reach), level, reach)) {
        return;
      }
    }
  }

  // Pauses at a split, and leaves in `reach` that of its next child to be walked.
  INLINE void descend(const Step& step, Word level, Reach& reach) {
    const Test test = step.split.test;
    const Visit visit = enter(step, level);
    const Frame frame = frame_of(step, level);
    copy_for_tile(tile.paused[level], step);
    tile.awaits_second[level] = !test.has_leaf();
    frame.surprise() = visit.surprise;
    EACH(k, Points) frame.reach(k) = reach.at[k];
    reach = test.first_is_leaf() ? second_reach(visit, reach) : first_reach(visit, reach);
  }

  // Hands a finished subtree's value up. Stops at a split whose second child is still to come,
  // with `level` and `reach` set for that child, or returns false at the top of the tree.
  INLINE bool climb(Value value, Word& level, Reach& reach) {
    for (; level; --level) {
      const Step& step = *reinterpret_cast<const Step*>(&tile.paused[level - 1]);
      const Frame frame = frame_of(step, level - 1);
      const Visit visit = visit_with(step, frame.surprise());
      EACH(k, Points) reach.at[k] = frame.reach(k);
      if (tile.awaits_second[level - 1]) {
        tile.awaits_second[level - 1] = false;
        EACH(v, Width)
          EACH(k, Points) frame.first(v, k) = value.at[v][k];
        reach = second_reach(visit, reach);
        return true;
      }
      Value first = value;
      if (!step.split.test.has_leaf()) {
        EACH(v, Width)
          EACH(k, Points) first.at[v][k] = frame.first(v, k);
      }
      fill_in_leaf(step, first, value);
      value = join(step, visit, reach, first, value);
    }
    return false;
  }

  const PathWalk& method;
  const Tile& tile;
  Stream<Split<Width>, Step> steps;
  Stream<Partner, PartnerStep> partners;
  PerPoint t{}, stray_pull{};
};
