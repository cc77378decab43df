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

#include "tile.h"

// Walks for `Points` quadrature points and `Width` outputs at once.
template <int Points, int Width, bool Pairs>
class Walk {
 public:
  INLINE Walk(const Program& program, const Tile& tile) : program(program), tile(tile) {}

  INLINE void run(const Chunk& chunk) {
    for (Word i = chunk.begin; i < chunk.end; ++i) walk_tree(program.passes[i]);
  }

 private:
  using Node = Split<Width>;
  struct Reach {
    Floats at[Points];  // quadrature weights included
  };
  struct Value {
    Floats at[Width][Points];
  };

  // A split as the tile's rows see it.
  struct Visit {
    Node split;
    Floats surprise;
    float sway[Points];  // the chance that the feature is known, given that the descent got here
    float gain[Points];

    INLINE Floats chance_of_first(int k) const {
      return multiply_add(surprise, splat(sway[k]), splat(split.share));
    }
  };

  const Program& program;
  const Tile& tile;
  Stream<Node> splits;
  Stream<Partner> partners;
  float t[Points], stray_pull[Points];

  // ---- One split ----

  // 1 / (the chance that a row which agrees gets past a feature's splits with this share).
  INLINE float inverse_chance(float share, int k) const {
    return reciprocal(scalar_multiply_add(t[k], 1 - share, share));
  }

  INLINE Visit resume(const Node& split, const Floats& surprise) const {
    Visit visit{split, surprise, {}, {}};
    EACH(k, Points) {
      const float inverse = inverse_chance(split.earlier_share, k);
      visit.sway[k] = t[k] * inverse;
      visit.gain[k] = split.earlier_share * inverse * inverse;
    }
    return visit;
  }

  INLINE Visit arrive(const Node& split, const Decision& decision) const {
    const Floats surprise =
        select(decision.goes_first, splat(1 - split.share), splat(-split.share));
    return resume(split, zero_outside(decision.on_path, surprise));
  }

  INLINE Visit enter(const Node& split, Word level) const {
    const Decision decision = tile.decide(program, split.test);
    tile.remember(decision, level);
    return arrive(split, decision);
  }

  static INLINE Reach first_reach(const Visit& visit, const Reach& reach) {
    Reach child;
    EACH(k, Points) child.at[k] = reach.at[k] * visit.chance_of_first(k);
    return child;
  }

  static INLINE Reach second_reach(const Visit& visit, const Reach& reach) {
    Reach child;
    EACH(k, Points) child.at[k] = reach.at[k] - reach.at[k] * visit.chance_of_first(k);
    return child;
  }

  static INLINE Value leaf(const float (&values)[Width]) {
    Value value;
    EACH(v, Width) EACH(k, Points) value.at[v][k] = splat(values[v]);
    return value;
  }

  // Credits the split's feature, and returns the split's own expected value.
  INLINE Value join(const Visit& visit, const Reach& reach, const Value& first,
                    const Value& second) {
    Value joined, integrand;
    EACH(v, Width) {
      Floats integral;
      EACH(k, Points) {
        const Floats gap = first.at[v][k] - second.at[v][k];
        const Floats weight = splat(visit.gain[k]) * reach.at[k];
        integrand.at[v][k] = weight * gap;
        integral = k ? multiply_add(weight, gap, integral) : integrand.at[v][k];
        joined.at[v][k] = multiply_add(visit.chance_of_first(k), gap, second.at[v][k]);
      }
      tile.credit(visit.split.test.column * Width + v, visit.surprise, integral);
    }
    if constexpr (Pairs) credit_partners(visit.surprise, integrand);
    return joined;
  }

  // The same between two leaves, where the gap depends on neither t nor the row. Half of all
  // splits are of this kind.
  INLINE Value join_leaves(const Node& split, const Reach& reach) {
    const Visit visit = arrive(split, tile.decide(program, split.test));
    Floats weight = splat(visit.gain[0]) * reach.at[0];
    EACH(k, Points) if (k) weight = multiply_add(splat(visit.gain[k]), reach.at[k], weight);
    Value joined, integrand;
    EACH(v, Width) {
      const float gap = split.first[v] - split.second[v];
      const float mean = scalar_multiply_add(split.share, gap, split.second[v]);
      const Floats shift = visit.surprise * splat(gap);
      EACH(k, Points) {
        joined.at[v][k] = multiply_add(shift, splat(visit.sway[k]), splat(mean));
        integrand.at[v][k] = splat(visit.gain[k] * gap) * reach.at[k];
      }
      tile.credit(split.test.column * Width + v, shift, weight);
    }
    if constexpr (Pairs) credit_partners(visit.surprise, integrand);
    return joined;
  }

  // A pair's credit is the same integral with one more factor: the pull of the other feature on
  // the chance of arriving. For a row that strayed from the path on that feature, the pull is
  // the same whatever the feature.
  INLINE void credit_partners(const Floats& surprise, const Value& integrand) {
    Floats strayed[Width];
    EACH(v, Width) strayed[v] = weighted_sum(integrand.at[v], stray_pull);
    for (Partner partner = partners.pop(); partner.slot; partner = partners.pop()) {
      float pull[Points];
      EACH(k, Points) pull[k] = (1 - partner.share) * inverse_chance(partner.share, k);
      const Mask agrees = to_mask(tile.agreeing[partner.edge]);
      EACH(v, Width) {
        const Floats integral = select(agrees, weighted_sum(integrand.at[v], pull), strayed[v]);
        tile.credit(partner.slot * Width + v, surprise, integral);
      }
    }
  }

  static INLINE Floats weighted_sum(const Floats (&terms)[Points], const float (&factors)[Points]) {
    Floats sum = terms[0] * splat(factors[0]);
    EACH(k, Points) if (k) sum = multiply_add(terms[k], splat(factors[k]), sum);
    return sum;
  }

  // ---- The lowest levels: recursion that the compiler unrolls into registers ----

  template <int Height>
  INLINE Value walk_subtree(const Node& split, Word level, const Reach& reach) {
    if constexpr (Height > 1) {
      if (split.test.height > 1) {
        const Visit visit = enter(split, level);
        const Value first =
            split.test.first_is_leaf
                ? leaf(split.first)
                : walk_subtree<Height - 1>(splits.pop(), level + 1, first_reach(visit, reach));
        const Value second =
            split.test.second_is_leaf
                ? leaf(split.second)
                : walk_subtree<Height - 1>(splits.pop(), level + 1, second_reach(visit, reach));
        return join(visit, reach, first, second);
      }
    }
    return join_leaves(split, reach);
  }

  // ---- The levels above: the same recursion on an explicit stack, so any depth will do ----

  // What a split keeps while its children are walked. Its bookmark is its position, doubled,
  // plus 1 while its second child is still to come.
  struct Frame {
    static constexpr int kSize = 1 + Points + Width * Points;
    Interleaved<Floats> memory;
    INLINE Floats& surprise() const { return memory[0]; }
    INLINE Floats& reach(int k) const { return memory[1 + k]; }
    INLINE Floats& first(int v, int k) const { return memory[1 + Points + v * Points + k]; }
  };

  INLINE Frame frame_at(Word level) const { return {tile.scratch + level * Frame::kSize}; }
  INLINE const Node* all_splits() const { return static_cast<const Node*>(program.splits); }

  INLINE void walk_tree(const Pass& pass) {
    splits.seek(all_splits() + pass.first_split);
    if constexpr (Pairs) partners.seek(program.partners + pass.first_partner);
    Reach reach;
    EACH(k, Points) {
      const Point point = program.points[pass.first_point + k];
      t[k] = point.t;
      stray_pull[k] = point.stray_pull;
      reach.at[k] = splat(point.weight);
    }
    Word level = 0;
    for (;;) {
      const Word position = splits.next - all_splits();
      const Node split = splits.pop();
      if (split.test.height > INLINE_HEIGHT) {
        descend(split, position, level++, reach);
      } else if (!climb(walk_subtree<INLINE_HEIGHT>(split, level, reach), level, reach)) {
        return;
      }
    }
  }

  // Pauses at a split, and leaves in `reach` that of its next child to be walked.
  INLINE void descend(const Node& split, Word position, Word level, Reach& reach) {
    const Visit visit = enter(split, level);
    const Frame frame = frame_at(level);
    tile.bookmarks[level] = 2 * position + !(split.test.first_is_leaf | split.test.second_is_leaf);
    frame.surprise() = visit.surprise;
    EACH(k, Points) frame.reach(k) = reach.at[k];
    reach = split.test.first_is_leaf ? second_reach(visit, reach) : first_reach(visit, reach);
  }

  // Hands a finished subtree's value up. Stops at a split whose second child is still to come,
  // with `level` and `reach` set for that child, or returns false at the top of the tree.
  INLINE bool climb(Value value, Word& level, Reach& reach) {
    for (; level; --level) {
      const Frame frame = frame_at(level - 1);
      const Word bookmark = tile.bookmarks[level - 1];
      EACH(k, Points) reach.at[k] = frame.reach(k);
      const Visit visit = resume(read(all_splits() + bookmark / 2), frame.surprise());
      if (bookmark % 2) {
        tile.bookmarks[level - 1] = bookmark - 1;
        EACH(v, Width) EACH(k, Points) frame.first(v, k) = value.at[v][k];
        reach = second_reach(visit, reach);
        return true;
      }
      if (visit.split.test.first_is_leaf) {
        value = join(visit, reach, leaf(visit.split.first), value);
      } else if (visit.split.test.second_is_leaf) {
        value = join(visit, reach, value, leaf(visit.split.second));
      } else {
        Value first;
        EACH(v, Width) EACH(k, Points) first.at[v][k] = frame.first(v, k);
        value = join(visit, reach, first, value);
      }
    }
    return false;
  }
};
