// Turns every library's way of routing a row into comparisons of small integers.
//
// A value's key is its rank among the thresholds at which some split changes its answer. Rounding
// to float32, missing-value markers and category codes all come down to where those thresholds
// lie, so the engines know nothing of them.
#pragma once

#include <array>

#include "common/numbering.h"
#include "common/records.h"
#include "forest/survey.h"

// The largest double that the model sees as at most `bound`.
inline double largest_input(const Forest& forest, double bound) {
  if (!forest.float32_input) return bound;
  const float nearest = float(bound);
  const float low = nearest > bound ? nextafterf(nearest, -INFINITY) : nearest;
  if (low == INFINITY) return INFINITY;
  // Rounding treats infinity as the power of two after the largest float.
  const auto finite = [](double x) { return std::clamp(x, -0x1p128, 0x1p128); };
  const double middle = (finite(low) + finite(nextafterf(low, INFINITY))) / 2;
  return float(middle) == low ? middle : nextafter(middle, -double(INFINITY));
}

inline bool right_is_first(const Forest& forest, Word node) {
  return forest.cover[forest.right[node]] < forest.cover[forest.left[node]];
}

// The splits that read one feature in one way, and the ranks of their bounds.
class ColumnRanks {
 public:
  // `places` is by node. It gets a numeric split's bound's number, or another's Test::low.
  ColumnRanks(const Forest& forest, Word* places) : forest(forest), places(places) {}

  void add_split(Word node) {
    if (forest.is_categorical[node]) {
      set_splits.push_back(node);
      for (const long long code : codes_of(node)) {
        number_of(below(code));
        number_of(top_of(code));
      }
      return;
    }
    const Word number = places[node] = number_of(forest.threshold[node]);
    if (number == gap_sides.size()) gap_sides.push_back(0);
    gap_sides[number] |= forest.missing_left[node] ? kGapsLeft : kGapsRight;
  }

  void finish() {
    rank_bounds();
    choose_missing_key();
    if (set_splits.empty()) numbers = {};
  }

  // Fills this column's share of all the sets, which start empty. A set of one word also stands
  // in its test.
  void write_sets(Span<Word> sets) {
    Size at = first_set;
    for (const Word node : set_splits) {
      write_set(node, sets.slice(at, at + set_words()));
      places[node] = set_words() == 1 ? sets[at] : Word(at);
      at += set_words();
    }
    numbers = {};
  }

  Word last_key() const { return std::max(Word(thresholds.size()), missing_key); }
  Word set_words() const { return last_key() / 32 + 1; }
  Size n_sets() const { return set_splits.size(); }

  // On a circle of keys, either child's keys form an arc, with or without the missing key.
  Test test_of(Word node, Word key_shift) const {
    if (forest.is_categorical[node]) return {column, kIsCategorical, places[node], set_words()};
    const bool starts_with_gaps = (missing_key > thresholds.size()) & !!forest.missing_left[node];
    const Word starts[] = {starts_with_gaps * missing_key, ranks[places[node]] + 1};
    const int first = right_is_first(forest, node);
    return {column, 0, starts[first] << key_shift, (starts[!first] - starts[first]) << key_shift};
  }

  std::vector<double> thresholds;
  Word missing_key = 0;
  // Keys sets these, once it knows all the columns.
  Word column = 0;
  Size first_set = 0;

 private:
  static constexpr Byte kGapsLeft = 1, kGapsRight = 2;

  Word number_of(double bound) { return numbers(bit_cast<Size>(bound)); }

  Span<const long long> codes_of(Word node) const {
    const int first = forest.category_start[node];
    return {forest.categories + first, Size(forest.category_start[node + 1] - first)};
  }

  // A category takes the values above below(code), up to top_of(code).
  double below(long long code) const {
    return code == 0 && forest.truncates_negatives ? -1 : nextafter(double(code), -1.0);
  }
  static double top_of(long long code) { return nextafter(double(code + 1), 0.0); }

  void rank_bounds() {
    std::vector<std::pair<double, Word>> sorted(numbers.keys.size());
    for (Word number = 0; number < sorted.size(); ++number) {
      sorted[number] = {bit_cast<double>(numbers.keys[number]), number};
    }
    std::sort(sorted.begin(), sorted.end(), [](auto& a, auto& b) { return a.first < b.first; });
    ranks.resize(sorted.size());
    for (const auto& [bound, number] : sorted) {
      const double threshold = largest_input(forest, bound);
      if (thresholds.empty() || thresholds.back() < threshold) thresholds.push_back(threshold);
      ranks[number] = Word(thresholds.size() - 1);
    }
  }

  // A column that had no gaps in training tends to send them the way of some number. They can
  // then share its key, which saves the tables a test. Key 0 is in no set of categories.
  void choose_missing_key() {
    Word lowest = 0, highest = Word(thresholds.size());
    for (Word number = 0; number < gap_sides.size(); ++number) {
      if (gap_sides[number] & kGapsRight) lowest = std::max(lowest, ranks[number] + 1);
      if (gap_sides[number] & kGapsLeft) highest = std::min(highest, ranks[number]);
    }
    const bool is_in_a_set = std::any_of(set_splits.begin(), set_splits.end(),
                                         [&](Word node) { return forest.missing_left[node]; });
    missing_key = lowest <= highest && !is_in_a_set ? lowest : Word(thresholds.size() + 1);
  }

  void write_set(Word node, Span<Word> set) {
    const auto add = [&](Word key) { set[key / 32] |= 1u << key % 32; };
    for (const long long code : codes_of(node)) {
      const Word key = ranks[number_of(top_of(code))];
      if (ranks[number_of(below(code))] < key) add(key);  // float32 cannot hold every code
    }
    if (forest.missing_left[node]) add(missing_key);
    if (right_is_first(forest, node)) {
      for (Word& word : set) word = ~word;
    }
  }

  const Forest& forest;
  Word* const places;
  Numbering numbers;            // of the distinct bounds
  std::vector<Word> ranks;      // by bound
  std::vector<Byte> gap_sides;  // by bound, where its splits send gaps
  std::vector<Word> set_splits;
};

// A forest's key columns, and for each split the test of whether a row goes first.
class Keys {
 public:
  // The first three spans are what sort_splits_by_feature gave, and `players` is by used feature.
  Keys(const Forest& given, Span<const long long> features, Span<const long long> starts,
       Span<const Word> splits, Span<const long long> players, int n_threads)
      : forest(given),
        places(new Word[forest.tree_start[forest.n_trees]]),
        position_of(features.size ? features[features.size - 1] + 1 : 0),
        by_feature(features.size) {
    starts.require_size(features.size + 1);
    players.require_size(features.size);
    const auto splits_at = [&](Size position) {
      return splits.slice(starts[position], starts[position + 1]);
    };
    const auto for_each_feature = [&](auto&& task) {
      in_parallel_runs(
          features.size, n_threads, [&](Size position) { return splits_at(position).size; },
          [&](Size begin, Size end) {
            for (Size position = begin; position < end; ++position) task(position);
          });
    };
    for_each_feature([&](Size at) { rank_feature(splits_at(at), by_feature[at]); });

    Numbering player_numbers;
    Word last_key = 0;
    for (Word position = 0; position < features.size; ++position) {
      position_of[features[position]] = position;
      for (int way = 0; way < kWays; ++way) {
        ColumnRanks* const ranks = by_feature[position][way].get();
        if (!ranks) continue;
        add_column(*ranks, way, Word(features[position]), Word(players[position]));
        player_of_column.push_back(player_numbers(players[position]));
        last_key = std::max(last_key, ranks->last_key());
      }
    }
    key_shift = last_key < 1u << 8 ? 24 : last_key < 1u << 16 ? 16 : 0;

    if (!n_set_words) return;
    require(n_set_words <= UINT32_MAX,
            "The model's sets of categories would take more than 16 GiB. Train it with fewer "
            "categories, or fewer splits on them.");
    sets.resize(n_set_words);
    for_each_feature([&](Size at) {
      for (const auto& ranks : by_feature[at]) {
        if (ranks) ranks->write_sets({sets.data(), sets.size()});
      }
    });
  }

  Test test_of(Word node) const {
    return by_feature[position_of[forest.feature[node]]][way_of(node)]->test_of(node, key_shift);
  }

  const Forest forest;
  std::vector<KeyColumn> columns;
  std::vector<double> thresholds;
  std::vector<Word> sets;
  std::vector<Word> player_of_column;  // numbered from 0, and so below the number of columns
  Word key_shift;

 private:
  // A split reads its feature as a number or a category, with zero as a number or a gap.
  static constexpr int kWays = 4, kZeroIsMissing = 1, kAsCategory = 2;
  using Ways = std::array<std::unique_ptr<ColumnRanks>, kWays>;

  int way_of(Word node) const {
    return kZeroIsMissing * !!forest.zero_is_missing[node] +
           kAsCategory * !!forest.is_categorical[node];
  }

  void rank_feature(Span<const Word> splits, Ways& ways) const {
    constexpr Size kAhead = 16;  // a feature's splits lie too far apart for memory to foresee
    for (Size i = 0; i < splits.size; ++i) {
      const Word node = splits[i], later = splits[std::min(i + kAhead, splits.size - 1)];
      PREFETCH(&forest.threshold[later]);
      PREFETCH(&places[later]);
      auto& ranks = ways[way_of(node)];
      if (!ranks) ranks = std::make_unique<ColumnRanks>(forest, places.get());
      ranks->add_split(node);
    }
    for (auto& ranks : ways) {
      if (ranks) ranks->finish();
    }
  }

  void add_column(ColumnRanks& ranks, int way, Word feature, Word player) {
    const double low = way & kZeroIsMissing ? -kZeroBand : forest.missing_value;
    const double high = way & kZeroIsMissing ? kZeroBand : forest.missing_value;
    ranks.column = Word(columns.size());
    ranks.first_set = n_set_words;
    n_set_words += ranks.n_sets() * ranks.set_words();
    columns.push_back({isnan(low) ? INFINITY : -largest_input(forest, -low),
                       isnan(high) ? -INFINITY : largest_input(forest, high),
                       Word(thresholds.size()), Word(ranks.thresholds.size()), ranks.missing_key,
                       feature, position_of[feature], player});
    thresholds.insert(thresholds.end(), ranks.thresholds.begin(), ranks.thresholds.end());
  }

  const std::unique_ptr<Word[]> places;  // by node
  std::vector<Word> position_of;         // by feature, its place among the used ones
  std::vector<Ways> by_feature;          // by that place
  Size n_set_words = 0;
};

inline auto rank_thresholds(const Forest& forest, Span<const long long> features,
                            Span<const long long> starts, Span<const Word> splits,
                            Span<const long long> players, int n_threads) {
  auto keys = std::make_unique<Keys>(forest, features, starts, splits, players, n_threads);
  Keys& made = *keys;
  return std::tuple(std::move(keys), made.columns, std::move(made.thresholds), std::move(made.sets),
                    Size(made.key_shift));
}
