// Chooses which leaves share a table.
//
// A grid is a set of leaves, with the axes that their conditions cut into cells. Take this tree,
// whose leaves are A to D:
//
//                 age < 30                          hours < 40    hours >= 40
//                /        \              age < 30       A             B
//        hours < 40      age < 50        30 to 50       C             C
//          /    \         /    \         age >= 50      D             D
//         A      B       C      D
//
// A alone is a grid of 2 x 2 cells, since all that matters to it is whether a row is under 30, and
// whether it works under 40 hours. B has the same cells, so joining the two costs nothing. C and D
// cut age into three. All four leaves then fit the grid on the right. Each of its six cells gets
// an entry, which holds what the four leaves together give to age and to hours for a row in that
// cell. A leaf of another tree with the same cuts would join for free, and one with a cut at 20
// hours would make it nine entries.
//
// So each tree is cut into grids from the leaves up, and then grids of any trees are merged.
#pragma once

#include <numeric>

#include "common/span.h"
#include "methods/tables/axes.h"

// A set of columns in one word. Two columns may share a bit, so it can only undercount.
using ColumnBits = Size;
inline ColumnBits bit_of(Word column) { return ColumnBits(1) << column % 64; }

// What a path asks of a row: a condition for each of its columns, in the order of the columns.
struct PathConditions {
  Word count = 0;
  Word at[kMostAxes];  // among all the conditions
};

struct TabledLeaf {
  PathConditions path;
  Word edge;  // twice its split's number among all those that are planned, plus its side
  Word next;  // the next leaf of its grid
  double value;
};

struct Grid {
  ColumnBits columns = 0;
  Word n_axes = 0, n_entries = 1;
  Word n_leaves = 0, first_leaf = 0, last_leaf = 0;
  Axis axes[kMostAxes];  // in the order of their columns

  Span<const Axis> used_axes() const { return {axes, n_axes}; }
};

class Grids {
 public:
  explicit Grids(const TableSource& source) : axes(source) {}

  void reserve(Size n_splits) {
    conditions.reserve(2 * n_splits);
    leaves.reserve(2 * n_splits);
    all.reserve(n_splits / 2);
  }

  // Leaves that fit no patch are left out.
  void cut_tree(const OrderedTree& tree, Word first_split) {
    close(cut({tree, first_split}, 0, 0, PathConditions{}));
  }

  // Drops the grids with the most entries for each leaf, until the rest are within `budget`.
  void keep_within(Size budget) {
    Size total = total_entries();
    if (total <= budget) return;
    std::stable_sort(all.begin(), all.end(), [](const Grid& a, const Grid& b) {
      return Size(a.n_entries) * b.n_leaves < Size(b.n_entries) * a.n_leaves;
    });
    while (total > budget) {
      total -= all.back().n_entries;
      all.pop_back();
    }
  }

  // Joins grids, of any trees, while they fit a patch and all are within `budget` entries.
  void merge(Size budget) {
    std::vector<Grid> merged;
    merged.reserve(all.size());
    Size total = total_entries();
    for (const Word index : order_by_columns()) {
      const Grid& grid = all[index];
      Grid* const match = best_match(merged, grid);
      Grid joined;
      if (match && join(*match, grid, kMostEntries, joined)) {
        const Size new_total = total + joined.n_entries - match->n_entries - grid.n_entries;
        if (new_total <= budget) {
          total = new_total;
          *match = with_leaves(joined, *match, grid);
          continue;
        }
      }
      merged.push_back(grid);
    }
    all.swap(merged);
  }

  template <class Visitor>
  void for_each_leaf(const Grid& grid, Visitor&& visit) const {
    Word leaf = grid.first_leaf;
    for (Word i = 0; i < grid.n_leaves; ++i) {
      visit(leaves[leaf]);
      leaf = leaves[leaf].next;
    }
  }

  Axes axes;
  std::vector<Condition> conditions;
  std::vector<Grid> all;

 private:
  static constexpr int kMostDepth = 64;
  static constexpr Size kMergeWindow = 64;  // the grids that a search tries, which keeps it linear
  static constexpr Word kMostRunsToMerge = 1024;

  struct NumberedTree {
    const OrderedTree& tree;
    Word first_split;
  };

  // Returns a grid of some of the subtree's leaves that may still take more, and closes the rest.
  Grid cut(const NumberedTree& owner, Word index, int depth, const PathConditions& path) {
    const OrderedSplit& split = owner.tree.splits[index];
    const Word column = split.test.column;
    if (depth == kMostDepth || axes.n_keys(column) > kMostTableKeys) return {};
    Word place = 0;
    while (place < path.count && column_of(path.at[place]) < column) ++place;
    const bool is_repeat = place < path.count && column_of(path.at[place]) == column;
    if (!is_repeat && path.count == kMostAxes) return {};

    PathConditions onward = path;
    if (!is_repeat) {
      std::copy(path.at + place, path.at + path.count, onward.at + place + 1);
      ++onward.count;
    }
    Condition own = axes.condition_of(split.test);
    const auto cut_side = [&](int side) {
      own.share = split.share_of(side);
      onward.at[place] = Word(conditions.size());
      conditions.push_back(is_repeat ? axes.both(conditions[path.at[place]], own) : own);
      if (!split.is_leaf(side)) return cut(owner, index + split.step_to(side), depth + 1, onward);
      const Word edge = 2 * (owner.first_split + index) + side;
      return grid_of({onward, edge, 0, owner.tree.value_of(split, side)});
    };
    const Grid first = cut_side(0);
    own.starts_inside = !own.starts_inside;
    const Grid second = cut_side(1);

    if (!first.n_leaves) return second;
    if (!second.n_leaves) return first;
    Grid joined;
    if (join(first, second, kMostEntries, joined)) return with_leaves(joined, first, second);
    const bool second_is_fuller = second.n_entries > first.n_entries;
    close(second_is_fuller ? second : first);
    return second_is_fuller ? first : second;
  }

  Word column_of(Word condition) const { return conditions[condition].axis.column; }

  // A leaf that is zero needs no table, and so gets an empty grid.
  Grid grid_of(const TabledLeaf& leaf) {
    Grid grid;
    if (leaf.value == 0) return grid;
    grid.n_axes = leaf.path.count;
    for (Word i = 0; i < grid.n_axes; ++i) {
      grid.axes[i] = conditions[leaf.path.at[i]].axis;
      grid.columns |= bit_of(grid.axes[i].column);
      grid.n_entries *= grid.axes[i].n_cells;
    }
    grid.n_leaves = 1;
    grid.first_leaf = grid.last_leaf = Word(leaves.size());
    leaves.push_back(leaf);
    return grid;
  }

  void close(const Grid& grid) {
    if (grid.n_leaves) all.push_back(grid);
  }

  // Gives `joined` the axes of both, unless it would have too many, or over `most_entries`.
  bool join(const Grid& a, const Grid& b, Word most_entries, Grid& joined) {
    // Refining is the costly part, so first see if even the finer of each two axes would fit.
    const Axis* coarser[kMostAxes];  // null where only one of the grids has the column
    Word n_axes = 0, n_entries = 1;
    for (Word i = 0, j = 0; i < a.n_axes || j < b.n_axes; ++n_axes) {
      if (n_axes == kMostAxes) return false;
      const Word column_a = i < a.n_axes ? a.axes[i].column : ~0u;
      const Word column_b = j < b.n_axes ? b.axes[j].column : ~0u;
      const Axis* finer = column_a <= column_b ? &a.axes[i++] : &b.axes[j++];
      const Axis* other = column_a == column_b ? &b.axes[j++] : nullptr;
      if (other && other->n_cells > finer->n_cells) std::swap(finer, other);
      n_entries *= finer->n_cells;
      if (n_entries > most_entries) return false;
      joined.axes[n_axes] = *finer;
      coarser[n_axes] = other;
    }
    const Size size_before = axes.size();
    for (Word i = 0; i < n_axes; ++i) {
      if (!coarser[i]) continue;
      const Axis refined = axes.refine(joined.axes[i], *coarser[i]);
      if (refined.n_cells == joined.axes[i].n_cells) continue;
      n_entries = n_entries / joined.axes[i].n_cells * refined.n_cells;
      joined.axes[i] = refined;
      if (n_entries > most_entries) {
        axes.forget_since(size_before);
        return false;
      }
    }
    joined.columns = a.columns | b.columns;
    joined.n_axes = n_axes;
    joined.n_entries = n_entries;
    return true;
  }

  const Grid& with_leaves(Grid& joined, const Grid& a, const Grid& b) {
    leaves[a.last_leaf].next = b.first_leaf;
    joined.first_leaf = a.first_leaf;
    joined.last_leaf = b.last_leaf;
    joined.n_leaves = a.n_leaves + b.n_leaves;
    return joined;
  }

  // Of the latest candidates, the one that joining `grid` would make grow least, if any can.
  Grid* best_match(std::vector<Grid>& candidates, const Grid& grid) {
    if (count_runs(grid) > kMostRunsToMerge) return nullptr;
    Grid* best = nullptr;
    double least_growth = kMostEntries + 1;
    const Size size_before = axes.size();
    const Size oldest = candidates.size() - std::min<Size>(candidates.size(), kMergeWindow);
    for (Size i = candidates.size(); i-- > oldest && least_growth > 1;) {
      Grid& candidate = candidates[i];
      // Each new column at least doubles the entries.
      const Size fewest_entries =
          std::max(Size(candidate.n_entries) << count_bits(grid.columns & ~candidate.columns),
                   Size(grid.n_entries) << count_bits(candidate.columns & ~grid.columns));
      const Word most_entries =
          Word(std::min<double>(kMostEntries, candidate.n_entries * least_growth - 0.5));
      Grid joined;
      if (fewest_entries > most_entries || !join(candidate, grid, most_entries, joined)) continue;
      axes.forget_since(size_before);
      best = &candidate;
      least_growth = double(joined.n_entries) / candidate.n_entries;
    }
    return best;
  }

  static Word count_runs(const Grid& grid) {
    Word n_runs = 0;
    for (const Axis& axis : grid.used_axes()) n_runs += axis.n_runs;
    return n_runs;
  }

  // An order that brings grids with like columns together.
  std::vector<Word> order_by_columns() const {
    std::vector<Word> order(all.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](Word i, Word j) {
      const Span<const Axis> a = all[i].used_axes(), b = all[j].used_axes();
      return std::lexicographical_compare(
          a.begin(), a.end(), b.begin(), b.end(),
          [](const Axis& x, const Axis& y) { return x.column < y.column; });
    });
    return order;
  }

  Size total_entries() const {
    Size total = 0;
    for (const Grid& grid : all) total += grid.n_entries;
    return total;
  }

  std::vector<TabledLeaf> leaves;
};
