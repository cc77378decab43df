// Evaluates counted dependences at a block of rows, and reduces them to means and variances.
#pragma once

#include "dependences/steps.h"
#include "dependences/when_last.h"

// Adds the sums of the trees from `begin` to `end`.
inline void add_dependences(const Dependences& method, Size begin, Size end,
                            Span<const Word> all_keys, Size n_rows, Span<double> block) {
  require(end <= method.n_trees, "no such tree");
  require(n_rows && n_rows <= kMostDependenceRows, "a block has too many rows, or none");
  const BackgroundKeys keys(all_keys, n_rows);
  WhenLast when_last(method, keys);
  StepSums steps(method, keys);
  for (Size index = begin; index < end; ++index) {
    const OrderedTree& tree = method.trees[index];
    const CountedSplit* const splits = method.splits + method.first_splits[index];
    const DependenceSums sums(block, tree.output, method.n_groups, method.n_pairs, n_rows);
    when_last.add(tree, splits, sums);
    steps.add(tree, splits, sums);
    const bool is_last = index + 1 == end || (&tree)[1].output != tree.output;
    if (is_last) steps.finish(sums);
  }
}

// Adds up term(row) in a fixed order, as several sums that need not wait for each other.
template <class Term>
INLINE double sum_over_rows(Size n_rows, Term&& term) {
  double sums[4] = {};
  Size row = 0;
  for (; row + 4 <= n_rows; row += 4)
    EACH(i, 4) sums[i] += term(row + i);
  for (; row < n_rows; ++row) sums[0] += term(row);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Fills `moments`, as [output][effect][mean, variance, size], for rows whose `shares` add up to 1.
// Rounding errors are relative to the size. The effects are the prediction, each group's
// interaction with all the others, each pair's partial dependence, and each pair's interaction.
inline void find_effect_moments(Span<double> block, Span<const double> shares, Size n_groups,
                                Span<const long long> pairs, Span<double> moments) {
  const Size n_rows = shares.size, n_pairs = pairs.size / 2;
  const Size n_outputs = moments.size / (3 * (1 + n_groups + 2 * n_pairs));
  for (const long long group : pairs) require(Size(group) < n_groups, "no such group");
  Writer<double> writer(moments, 0, moments.size);
  const auto measure = [&](auto effect, double size = 0) {
    const double mean = sum_over_rows(n_rows, [&](Size row) { return shares[row] * effect(row); });
    writer.add(mean);
    writer.add(sum_over_rows(n_rows, [&](Size row) {
      const double deviation = effect(row) - mean;
      return shares[row] * deviation * deviation;
    }));
    writer.add(fabs(mean) + size);
  };
  for (Size output = 0; output < n_outputs; ++output) {
    const DependenceSums sums(block, output, n_groups, n_pairs, n_rows);
    measure([&](Size row) { return sums.predictions[row]; });
    for (Size at = 0; at < n_groups * n_rows; at += n_rows) {
      measure([&](Size row) { return sums.when_last[at + row] - sums.alone[at + row]; });
    }
    for (Size pair = 0; pair < n_pairs; ++pair) {
      const double* const first = sums.alone + pairs[2 * pair] * n_rows;
      const double* const second = sums.alone + pairs[2 * pair + 1] * n_rows;
      const double* const together = sums.interactions + pair * n_rows;
      measure([&](Size row) { return first[row] + second[row] + together[row]; });
    }
    for (Size pair = 0; pair < n_pairs; ++pair) {
      measure([&](Size row) { return sums.interactions[pair * n_rows + row]; }, sums.sizes[pair]);
    }
  }
}
