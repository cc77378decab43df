// Follows rows down a forest's own nodes, in double precision. This is what the readers are
// checked with, so it shares nothing with the keys that the engines use.
#pragma once

#include <numeric>

#include "forest/survey.h"

inline bool is_in_set(const Forest& forest, Word node, double value) {
  const double code = forest.truncates_negatives ? trunc(value) : floor(value);
  if (!(code >= 0 && code <= INT32_MAX)) return false;
  const long long* end = forest.categories + forest.category_start[node + 1];
  return std::find(forest.categories + forest.category_start[node], end, (long long)code) != end;
}

INLINE bool goes_left(const Forest& forest, Word node, double value) {
  const bool is_missing = isnan(value) | (value == forest.missing_value) |
                          (bool(forest.zero_is_missing[node]) & (fabs(value) <= kZeroBand));
  const bool is_left = RARELY(forest.is_categorical[node]) ? is_in_set(forest, node, value)
                                                           : value <= forest.threshold[node];
  // No branch could predict any of this.
  return (is_missing & bool(forest.missing_left[node])) | (!is_missing & is_left);
}

// Fills `leaves`, as [tree][row]. The values are as the model sees them, in rows of `n_columns`,
// and `column_of` has a column for every feature that is split on.
inline void find_leaves(const Forest& forest, Span<const double> values, Size n_columns,
                        Span<const Word> column_of, Span<Word> leaves, int n_threads) {
  const Size n_rows = leaves.size / std::max(forest.n_trees, 1u);
  leaves.require_size(n_rows * forest.n_trees);
  if (leaves.size) values.require_size(n_rows * n_columns);
  constexpr Size kUsualDepth = 4;
  const auto follow = [&](Size begin, Size end) {
    std::vector<Word> moving(n_rows), is_moving(n_rows);
    for (Size tree = begin; tree < end; ++tree) {
      Word* const at = leaves.data + tree * n_rows;
      const Word root = Word(forest.tree_start[tree]);
      std::fill_n(at, n_rows, root);
      std::iota(moving.begin(), moving.end(), 0);
      // The rows go down in step, so that their loads overlap.
      for (Size n_moving = forest.is_leaf(root) ? 0 : n_rows; n_moving;) {
        const Size count = std::exchange(n_moving, 0);
        for (Size i = 0; i < count; ++i) {
          const Word row = moving[i], node = at[row], column = column_of[forest.feature[node]];
          require(column < n_columns, "the input has too few columns");
          const double value = values[row * n_columns + column];
          const int left = forest.left[node], right = forest.right[node];
          at[row] = right + goes_left(forest, node, value) * (left - right);
        }
        // In the loop above, each row's loads would wait to learn where this store goes.
        for (Size i = 0; i < count; ++i) is_moving[i] = !forest.is_leaf(at[moving[i]]);
        for (Size i = 0; i < count; ++i) {
          moving[n_moving] = moving[i];
          n_moving += is_moving[i];
        }
      }
    }
  };
  in_parallel_runs(forest.n_trees, n_threads, [&](Size) { return n_rows * kUsualDepth; }, follow);
}
