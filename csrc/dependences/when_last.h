// The prediction, and what each group adds to it when it is the last to be known. That is the
// prediction less the partial dependence on all other groups.
//
// If M_f is the weight of the rows that agree with a leaf's path on f, then the leaf gives f
// v (a_f - M_f), for a row that agrees with it on every other feature. Few rows do.
#pragma once

#include "common/doubles.h"
#include "dependences/row_sets.h"
#include "dependences/sums.h"
#include "layout/path.h"

// For each set of a vector's lanes, 1 in those and 0 in the others.
struct alignas(sizeof(Doubles)) Indicators {
  static constexpr Word kCount = 1 << kDoubleLanes;
  double lanes[kCount][kDoubleLanes] = {};

  constexpr Indicators() {
    for (Word bits = 0; bits < kCount; ++bits) {
      for (int lane = 0; lane < kDoubleLanes; ++lane) lanes[bits][lane] = bits >> lane & 1;
    }
  }
};
inline constexpr Indicators kIndicators;

INLINE void add_where(RowBits rows, double amount, double* sums) {
  EACH(i, int(kBitRows) / kDoubleLanes) {
    const double* const ones = kIndicators.lanes[(rows >> i * kDoubleLanes) % Indicators::kCount];
    double* const own = sums + i * kDoubleLanes;
    const Doubles sum = load_doubles(own) + doubles(amount) * load_doubles(ones);
    memcpy(own, &sum, sizeof sum);
  }
}

// Adds trees' parts to those sums of a block's rows.
class WhenLast {
 public:
  WhenLast(const Dependences& method, const BackgroundKeys<const Word>& keys)
      : method(method), n_rows(keys.n_rows), sets(method, keys) {}

  void add(const OrderedTree& tree, const CountedSplit* splits, const DependenceSums& sums) {
    sets.start(tree);
    edge_weights.resize(1 + 2 * Size(tree.depth));
    path.descend(tree, [&](const OrderedSplit& split) {
      const CountedSplit& counted = splits[&split - tree.splits];
      sets.pass(split.test, counted);
      for (const int side : {0, 1}) {
        const Word edge = counted.first_edge() + side;
        edge_weights[edge] = counted.weights[side];
        if (!split.is_leaf(side)) continue;
        path.take(side);
        const double value = tree.value_of(split, side) * method.scales[tree.output];
        add_leaf(sets[edge], value, sums.predictions, sums.when_last);
      }
    });
  }

 private:
  void add_leaf(const RowSets<2>::Edge& leaf, double value, double* predictions, double* credits) {
    const RowBits* const near = leaf.within[1];
    if (std::all_of(near, near + sets.n_words, [](RowBits bits) { return !bits; })) return;
    const auto credits_of = [&](const Path::Feature& feature) {
      return credits + method.groups[feature.column] * n_rows;
    };
    with_rows([&](Size word) { return leaf.within[0][word]; },
              [&](auto add) {
                add(predictions, value);
                for (const Path::Feature& feature : path.features()) {
                  add(credits_of(feature), value * (1 - edge_weights[feature.edge]));
                }
              });
    for (const Path::Feature& feature : path.features()) {
      const RowBits* const agreeing = sets[feature.edge].agreeing;
      with_rows([&](Size word) { return near[word] & ~agreeing[word]; },
                [&](auto add) { add(credits_of(feature), -value * edge_weights[feature.edge]); });
    }
  }

  // Calls use(add), where add(sums, amount) adds to the sums of the rows in a set. Those are listed
  // if they are few. Otherwise the other rows get zeros, which comes to the same.
  template <class RowsIn, class Use>
  INLINE void with_rows(RowsIn&& rows_in, Use&& use) {
    const Size count = sets.count(rows_in);
    if (!count) return;
    if (count * kDoubleLanes * kListingCost < n_rows) {
      use([rows = sets.list(rows_in)](double* sums, double amount) {
        for (const Short row : rows) sums[row] += amount;
      });
      return;
    }
    use([&](double* sums, double amount) {
      const Size n_whole = n_rows / kBitRows;
      for (Size word = 0; word < n_whole; ++word) {
        add_where(rows_in(word), amount, sums + word * kBitRows);
      }
      for (Size row = n_whole * kBitRows; row < n_rows; ++row) {
        sums[row] += amount * double(rows_in(n_whole) >> row % kBitRows & 1);
      }
    });
  }

  static constexpr Size kListingCost = 3;  // of a row, in additions of whole vectors

  const Dependences& method;
  const Size n_rows;
  RowSets<2> sets;
  Path path;
  std::vector<double> edge_weights;  // of the background's rows that agree
};
