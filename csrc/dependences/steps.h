// Adds up the terms of records.h for a block of rows, without taking each row through each term.
//
// Rows with the same keys in a group's columns form a class. With the classes in order, the rows
// that agree with an edge are a few runs of them, and mostly just one. So a term of one group steps
// up or down at a few classes, and a term of two groups at a few corners of their table. Running
// sums give the whole table, in which each row then looks up its cell.
#pragma once

#include <numeric>

#include "common/numbering.h"
#include "dependences/row_sets.h"
#include "dependences/sums.h"

// The classes of a block's rows in each group, numbered in the order of their keys.
class Classes {
 public:
  Classes(const Dependences& method, const BackgroundKeys<const Word>& keys)
      : counts(method.n_groups, 1), n_rows(keys.n_rows), of_rows(method.n_groups * n_rows) {
    for (Word column = 0; column < method.n_columns; ++column) {
      divide(method.groups[column], keys.column(column).data);
    }
    most = *std::max_element(counts.begin(), counts.end());
    const Size padded = BackgroundKeys<const Word>({}, most).padded;
    own_keys.resize(method.n_columns * padded);
    for (Word column = 0; column < method.n_columns; ++column) {
      const Word* const of_column = keys.column(column).data;
      const Short* const classes = of(method.groups[column]);
      for (Size row = 0; row < n_rows; ++row)
        own_keys[column * padded + classes[row]] = of_column[row];
    }
  }

  // Each row's class.
  const Short* of(Word group) const { return &of_rows[group * n_rows]; }

  // The keys of each class, as if the classes were rows. A group with few is padded with zeros.
  BackgroundKeys<const Word> keys() const { return {{own_keys.data(), own_keys.size()}, most}; }

  std::vector<Word> counts;  // by group

 private:
  // Divides the group's classes by the keys of one more column.
  void divide(Word group, const Word* keys) {
    Short* const classes = &of_rows[group * n_rows];
    Numbering numbers;
    for (Size row = 0; row < n_rows; ++row) {
      classes[row] = Short(numbers(Size(classes[row]) << 32 | keys[row]));
    }
    std::vector<Size> sorted = numbers.keys;
    std::sort(sorted.begin(), sorted.end());
    std::vector<Short> ranks(sorted.size());
    for (Size rank = 0; rank < sorted.size(); ++rank)
      ranks[numbers.known(sorted[rank])] = Short(rank);
    for (Size row = 0; row < n_rows; ++row) classes[row] = ranks[classes[row]];
    counts[group] = Word(sorted.size());
  }

  const Size n_rows;
  Size most;  // classes in any group
  std::vector<Short> of_rows;
  std::vector<Word> own_keys;
};

// Adds trees' parts to the partial dependences and the interactions of a block's rows.
class StepSums {
 public:
  StepSums(const Dependences& method, const BackgroundKeys<const Word>& keys)
      : method(method),
        n_rows(keys.n_rows),
        most_waiting(kLeastCornersOfPair +
                     std::min(kMostCorners / (1 + method.n_pairs), n_rows * n_rows)),
        classes(method, keys),
        class_keys(classes.keys()),
        sets(method, class_keys),
        rises(method.n_groups * class_keys.n_rows),
        corners(method.n_pairs) {}

  // Most of what the tree adds to the sums waits for `finish`.
  void add(const OrderedTree& tree, const CountedSplit* splits, const DependenceSums& sums) {
    sets.start(tree);
    steps.resize(std::max<Size>(steps.size(), 1 + 2 * Size(tree.depth)));
    for (Word index = 0; index < tree.n_splits; ++index) {
      const CountedSplit& split = splits[index];
      const Test& test = tree.splits[index].test;
      const Word edge = split.first_edge(), group = method.groups[test.column];
      sets.pass(test, split);
      find_steps(edge, group);
      if (!test.second_is_leaf()) find_steps(edge + 1, group);
      double* const own_rises = &rises[group * class_keys.n_rows];
      double rise = -split.alone;
      for (const Short step : steps[edge]) own_rises[step] += rise = -rise;
      for (const PairTerm& term :
           Span<const PairTerm>{method.terms + split.first_term, split.n_terms}) {
        const Coefficients& of = term.coefficients;
        const double size = fabs(of.own) + fabs(of.partner) + fabs(of.both);
        if (!size) continue;
        sums.sizes[term.pair] += size;
        add_term(term, edge, group, sums.interactions + term.pair * n_rows);
      }
    }
  }

  // Adds all that is waiting.
  void finish(const DependenceSums& sums) {
    for (Word group = 0; group < method.n_groups; ++group) {
      double* const curve = &rises[group * class_keys.n_rows];
      std::partial_sum(curve, curve + classes.counts[group], curve);
      const Short* const own = classes.of(group);
      for (Size row = 0; row < n_rows; ++row) sums.alone[group * n_rows + row] += curve[own[row]];
      std::fill_n(curve, classes.counts[group], 0.0);
    }
    for (Word pair = 0; pair < method.n_pairs; ++pair) {
      add_corners(pair, sums.interactions + pair * n_rows);
    }
  }

 private:
  // What is added to each cell from these two classes on. The first is of the pair's lower group.
  struct Corner {
    Short classes[2];
    double rise;
  };
  // The more corners wait, the fewer passes their tables take. So the pairs share a budget, and
  // each takes no more of it than a table can have cells.
  static constexpr Size kMostCorners = 1 << 21, kLeastCornersOfPair = 64;

  // Lists the classes at which a run of those that agree with the edge starts or has ended.
  void find_steps(Word edge, Word group) {
    steps[edge].clear();
    const Word count = classes.counts[group];
    RowBits before = 0;
    for (Word first = 0; first < count; first += kBitRows) {
      const RowBits bits = sets[edge].agreeing[first / kBitRows];
      RowBits changes = bits ^ (bits << 1 | before);
      if (count - first < kBitRows) changes &= (RowBits(1) << (count - first)) - 1;
      for (; changes; changes &= changes - 1)
        steps[edge].push_back(Short(first + lowest_bit(changes)));
      before = bits >> (kBitRows - 1);
    }
  }

  void add_term(const PairTerm& term, Word edge, Word group, double* sums) {
    const Coefficients of = term.coefficients;
    const Word* const groups = method.pairs + 2 * Size(term.pair);
    const bool is_higher = group == groups[1];
    const std::vector<Short>&own_steps = steps[edge], &partner_steps = steps[term.partner_edge];
    if (RARELY(own_steps.size() * partner_steps.size() > n_rows)) {  // as two sets of labels may be
      const auto agrees = [&](Word edge, Word group, Size row) {
        const Word own = classes.of(group)[row];
        return double(sets[edge].agreeing[own / kBitRows] >> own % kBitRows & 1);
      };
      for (Size row = 0; row < n_rows; ++row) {
        const double partner = agrees(term.partner_edge, groups[!is_higher], row);
        sums[row] += agrees(edge, group, row) * (of.own + partner * of.both) + partner * of.partner;
      }
      return;
    }
    std::vector<Corner>& waiting = corners[term.pair];
    // Steps go up and down in turn.
    const auto add_along_partner = [&](Short own, double rise) {
      for (const Short partner : partner_steps) {
        waiting.push_back({{is_higher ? partner : own, is_higher ? own : partner}, rise});
        rise = -rise;
      }
    };
    if (of.partner) add_along_partner(0, of.partner);
    if (of.own || of.both) {
      double sign = 1;
      for (const Short own : own_steps) {
        waiting.push_back({{Short(own * !is_higher), Short(own * is_higher)}, sign * of.own});
        add_along_partner(own, sign * of.both);
        sign = -sign;
      }
    }
    if (waiting.size() > most_waiting) add_corners(term.pair, sums);
  }

  void add_corners(Word pair, double* sums) {
    std::vector<Corner>& waiting = corners[pair];
    if (waiting.empty()) return;
    // A class at which no corner lies shares the line of the table before it.
    const Word* const groups = method.pairs + 2 * Size(pair);
    for (const int axis : {0, 1}) {
      std::vector<Word>& own = lines[axis];
      own.assign(classes.counts[groups[axis]], 0);
      for (const Corner& corner : waiting) own[corner.classes[axis]] = 1;
      std::partial_sum(own.begin(), own.end(), own.begin());
    }
    const Size width = lines[1].back() + 1;
    table.assign((lines[0].back() + 1) * width, 0.0);
    for (Word& line : lines[0]) line *= Word(width);
    const auto cell = [&](Short a, Short b) -> double& { return table[lines[0][a] + lines[1][b]]; };
    for (const Corner& corner : waiting) cell(corner.classes[0], corner.classes[1]) += corner.rise;
    waiting.clear();
    for (Size start = width; start < table.size(); start += width) {
      double sum = 0;
      for (Size at = start; at < start + width; ++at)
        table[at] = table[at - width] + (sum += table[at]);
    }
    const Short *const first = classes.of(groups[0]), *const second = classes.of(groups[1]);
    for (Size row = 0; row < n_rows; ++row) sums[row] += cell(first[row], second[row]);
  }

  const Dependences& method;
  const Size n_rows, most_waiting;
  const Classes classes;
  const BackgroundKeys<const Word> class_keys;
  RowSets<0> sets;                           // of classes
  std::vector<std::vector<Short>> steps;     // by edge
  std::vector<double> rises;                 // [group][class]
  std::vector<std::vector<Corner>> corners;  // by pair
  std::vector<Word> lines[2];                // by class, its place along each axis of the table
  std::vector<double> table;
};
