// Puts the background's rows that are alike in neighbouring lanes.
//
// A tile has to visit whatever any of its lanes does. A CPU's tiles are small enough that it pays
// to choose their rows. The order is the same for every engine.
#pragma once

#include <algorithm>
#include <bitset>
#include <numeric>
#include <vector>

#include "cpu/background_keys.h"
#include "methods/descent/records.h"

inline constexpr Word kSampledTrees = 16, kTestsPerTree = 32;
using Answers = std::bitset<kSampledTrees * kTestsPerTree>;  // of one row, to those tests

// The tests nearest to the roots of evenly spaced trees.
inline std::vector<Test> sample_tests(const Descent& method) {
  std::vector<Test> tests;
  const Size n_trees = method.walk.chunks[method.walk.n_chunks - 1].end;
  for (Size tree = 0; tree < n_trees; tree += (n_trees + kSampledTrees - 1) / kSampledTrees) {
    std::vector<Word> queue{method.roots[tree]};
    for (Size next = 0; next < std::min<Size>(queue.size(), kTestsPerTree); ++next) {
      const LinkedSplit& split = method.splits[queue[next]];
      tests.push_back(split.test);
      for (const Word side : {0, 1}) {
        if (!split.is_leaf(side)) queue.push_back(split.children[side]);
      }
    }
  }
  return tests;
}

// Orders `rows` in groups, each of the row that is least like the last group, and its neighbours.
inline void group_alike(Span<Word> rows, const std::vector<Answers>& answers) {
  constexpr Size kGroupRows = 16;
  const auto sort_from = [&](Size first, Word row) {
    std::vector<Size> ranked;
    for (const Word other : rows.slice(first, rows.size)) {
      ranked.push_back(Size((answers[row] ^ answers[other]).count()) << 32 | other);
    }
    std::sort(ranked.begin(), ranked.end());
    std::copy(ranked.begin(), ranked.end(), rows.data + first);
  };
  sort_from(0, rows[0]);
  for (Size first = 0; first + kGroupRows < rows.size; first += kGroupRows) {
    sort_from(first, rows[rows.size - 1]);
  }
}

// Rearranges the method's `background`, and fills its `background_rows`, which is `order`.
inline void arrange_background(const Descent& method, Span<Word> all_keys, Span<Word> order) {
  const BackgroundKeys keys(all_keys, order.size);
  const std::vector<Test> tests = sample_tests(method);
  for (Size first = 0; first < keys.n_rows; first += kBackgroundTile) {
    const Span<Word> tile = order.slice(first, std::min(first + kBackgroundTile, keys.n_rows));
    std::vector<Answers> answers(tile.size);
    for (Size i = 0; i < tests.size(); ++i) {
      const Word* const own = &keys.column(tests[i].column)[first];
      for (Word row = 0; row < tile.size; ++row) {
        answers[row][i] = tests[i].sends_first(method.walk.sets, method.walk.key_shift, own[row]);
      }
    }
    std::iota(tile.begin(), tile.end(), 0);
    group_alike(tile, answers);
    for (Size column = 0; column < keys.n_columns(); ++column) {
      Word *const lanes = &keys.column(column)[first], unordered[kBackgroundTile];
      std::copy_n(lanes, kBackgroundTile, unordered);
      for (Size lane = 0; lane < tile.size; ++lane) lanes[lane] = unordered[tile[lane]];
    }
    for (Word& row : tile) row += Word(first);
  }
}
