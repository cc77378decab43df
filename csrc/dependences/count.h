// Counts rows into the coefficients of records.h.
#pragma once

#include "dependences/layout.h"
#include "dependences/row_sets.h"

INLINE void operator+=(Coefficients& sum, const Coefficients& more) {
  sum.own += more.own, sum.partner += more.partner, sum.both += more.both;
}

// Counts one block of rows in one tree after another.
class RowCounter {
 public:
  // A row weighs `weight`, times its entry in `weights` if that is not null.
  RowCounter(const Dependences& method, const BackgroundKeys<const Word>& keys, Size first_row,
             double weight, const double* weights)
      : method(method), weight(weight), weights(weights), sets(method, keys, first_row) {}

  void count(const OrderedTree& tree, CountedSplit* splits) {
    const Size n_edges = 1 + 2 * Size(tree.depth);
    n_places = tree.most_features;
    edge_weights.resize(n_edges);
    gathered.resize(std::max<Size>(gathered.size(), n_edges * n_places));
    sets.start(tree);
    edge_weights[0] = weight_agreeing(0);
    path.descend(
        tree, [&](const OrderedSplit& split) { enter(tree, split, splits[&split - tree.splits]); },
        [&](const OrderedSplit& split) { leave(split.test, splits[&split - tree.splits]); });
  }

 private:
  // A feature of the leaf at hand, with the weight of the rows that stray on it alone.
  struct Stray {
    Word place, edge;
    double weight;
    bool has_company;  // whether any row strays on it and on just one other feature
  };

  // rows_in(word) gives a set of rows, a word at a time.
  template <class RowsIn>
  INLINE double weight_of(RowsIn&& rows_in) {
    if (weights) {
      double sum = 0;
      for (const Short row : sets.list(rows_in)) sum += weights[sets.first_row + row];
      return weight * sum;
    }
    return weight * double(int(sets.count(rows_in)));
  }

  double weight_agreeing(Word edge) {
    const RowBits* const agreeing = sets[edge].agreeing;
    return weight_of([&](Size word) { return agreeing[word]; });
  }

  void enter(const OrderedTree& tree, const OrderedSplit& split, CountedSplit& counted) {
    const Word edge = counted.first_edge();
    sets.pass(split.test, counted);
    edge_weights[edge] = weight_agreeing(edge);
    edge_weights[edge + 1] = edge_weights[split.test.earlier()] - edge_weights[edge];
    for (const int side : {0, 1}) {
      counted.weights[side] += edge_weights[edge + side];
      if (!split.is_leaf(side)) continue;
      path.take(side);
      count_at_leaf(sets[edge + side], tree.value_of(split, side) * method.scales[tree.output]);
    }
  }

  void count_at_leaf(const RowSets<3>::Edge& leaf, double value) {
    const Size n_words = sets.n_words;
    RowBits once[kMostWords], twice[kMostWords], any_within_one = 0, any = 0;
    for (Size word = 0; word < n_words; ++word) {
      once[word] = leaf.within[1][word] & ~leaf.within[0][word];
      twice[word] = leaf.within[2][word] & ~leaf.within[1][word];
      any_within_one |= leaf.within[1][word], any |= leaf.within[2][word];
    }
    if (!any) return;
    const double reached = weight_of([&](Size word) { return leaf.within[0][word]; });
    strays.clear();
    for (const Path::Feature& feature : path.features()) {
      const Word place = Word(&feature - path.features().data);
      const RowBits* const agreeing = sets[feature.edge].agreeing;
      double alone = 0;
      if (any_within_one) {
        alone = weight_of([&](Size word) { return once[word] & ~agreeing[word]; });
        gathered_at(feature.edge, place).own += value * (reached + alone);
      }
      if (!method.is_paired[feature.column]) continue;

      RowBits with_another[kMostWords], any_with_another = 0;
      for (Size word = 0; word < n_words; ++word) {
        any_with_another |= with_another[word] = twice[word] & ~agreeing[word];
      }
      if (!(any_within_one | any_with_another)) continue;
      for (const Stray& other : strays) {
        const RowBits* const others = sets[other.edge].agreeing;
        const double both =
            any_with_another && other.has_company
                ? weight_of([&](Size word) { return with_another[word] & ~others[word]; })
                : 0;
        const double either = reached + alone + other.weight + both;
        gather(feature.edge, place, other.edge, other.place,
               {-value * (reached + alone), -value * (reached + other.weight), value * either});
      }
      strays.push_back({place, feature.edge, alone, any_with_another != 0});
    }
  }

  // A pair's coefficients wait at the lower of its two edges, under the place of the other.
  INLINE void gather(Word edge, Word place, Word partner_edge, Word partner_place,
                     const Coefficients& amounts) {
    const bool is_lower = edge > partner_edge;  // which no branch could predict
    const Word places[] = {place, partner_place};
    const double singles[] = {amounts.partner, amounts.own};
    gathered_at(std::max(edge, partner_edge), places[is_lower]) +=
        {singles[is_lower], singles[!is_lower], amounts.both};
  }

  // The rows that agree with a split's second edge are those that agree with the earlier edge on
  // its feature, less those that agree with its first. So the split keeps the difference of its two
  // edges' coefficients, and passes the second's up to the earlier edge.
  void leave(const Test& test, CountedSplit& split) {
    const Word edge = split.first_edge(), earlier = test.earlier();
    const Word place = Word(&path.own_feature() - path.features().data);
    const auto take = [&](int side, Word at) {
      return std::exchange(gathered_at(edge + side, at), {});
    };
    const double second_alone = take(1, place).own;
    split.alone += take(0, place).own - second_alone;
    if (earlier) gathered_at(earlier, place).own += second_alone;

    PairTerm* term = method.terms + split.first_term;
    for_each_paired(method, path, [&](Word partner_place, const Path::Feature& partner) {
      const Coefficients first = take(0, partner_place), second = take(1, partner_place);
      const Coefficients passed{second.own, first.partner + second.partner, second.both};
      if (earlier) gather(earlier, place, partner.edge, partner_place, passed);
      // If there is no earlier edge, then every row agrees with it.
      const double of_partner = earlier ? 0 : passed.partner + passed.both;
      term++->coefficients += {first.own - second.own, of_partner, first.both - second.both};
    });
  }

  INLINE Coefficients& gathered_at(Word edge, Word place) {
    return gathered[edge * n_places + place];
  }

  const Dependences& method;
  const double weight;
  const double* const weights;

  RowSets<3> sets;
  Path path;
  Size n_places;
  std::vector<double> edge_weights;    // of the block's rows that agree
  std::vector<Coefficients> gathered;  // [edge][place on the path], and all zero between trees
  std::vector<Stray> strays;
};

// Counts some rows in the trees from `begin` to `end`. Other trees can be counted at the same time.
inline void count_dependences(const Dependences& method, Size begin, Size end,
                              Span<const Word> all_keys, Size n_rows, double weight,
                              Span<const double> weights) {
  require(end <= method.n_trees, "no such tree");
  if (weights.data) weights.require_size(n_rows);
  const BackgroundKeys keys(all_keys, n_rows);
  for (Size row = 0; row < n_rows; row += kMostDependenceRows) {
    RowCounter counter(method, keys, row, weight, weights.data);
    for (Size index = begin; index < end; ++index) {
      counter.count(method.trees[index], method.splits + method.first_splits[index]);
    }
  }
}
