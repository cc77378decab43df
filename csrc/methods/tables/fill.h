// Fills in the patches' entries, in double precision.
//
// All that matters about a row at a leaf is its pattern: the set of the path's players on which it
// strays from the path. So each leaf's terms are worked out for every pattern, and then added to
// the entries whose rows have that pattern.
#pragma once

#include "methods/tables/eight.h"
#include "methods/tables/plan.h"

class PatchFiller {
 public:
  PatchFiller(const TableSource& source, const SectionPlan& plan) : source(source), plan(plan) {
    const Quadrature& rule = source.rules[kMostAxes];
    for (Word k = 0; k < rule.n_points; ++k) {
      double with_m = rule.weight[k];
      for (int m = 0; m < kMostAxes; ++m, with_m *= rule.t[k]) {
        double with_both = with_m;
        for (int n = 0; m + n < kMostAxes; ++n, with_both *= 1 - rule.t[k]) {
          weights[m + 2][n + 2] += with_both;
        }
      }
    }
  }

  // `counts` has the background's rows in each entry, or is null for path-dependent values.
  // Returns the total of the leaves that those rows reach, once for each grid.
  double fill(Word patch, const double* counts, Entry* entries) {
    const Contents& contents = plan.contents[patch];
    const Grid& grid = plan.grids.all[contents.grid];
    start_patch(grid, contents, counts);
    double reached = 0;
    plan.grids.for_each_leaf(grid, [&](const TabledLeaf& leaf) {
      find_players(leaf);
      const bool is_counted = counts && contents.is_first_of_grid;
      if (has_pairs && !is_counted && !has_terms()) return;
      const Byte* patterns = find_patterns(grid);
      if (counts) {
        count_patterns(patterns, counts);
        reached += leaf.value * pattern_counts[0];
        against_background(leaf.value);
      } else {
        against_cover(leaf.value);
      }
      const Word n_entries = grid.n_entries;
      for (Word i = 0; i < n_entries; ++i) totals[i] += by_pattern[patterns[i]];
    });
    for (Word i = 0; i < grid.n_entries; ++i) {
      double lanes[kEntryLanes];
      memcpy(lanes, &totals[i], sizeof lanes);
      std::copy_n(lanes, kEntryLanes, entries[i].lanes);
    }
    return contents.is_first_of_grid ? reached : 0;
  }

 private:
  using Terms = Eight<double>;
  static constexpr int kMostPatterns = 1 << kMostAxes;

  // What the patch and the leaf at hand have to do with one of the grid's axes.
  struct AxisState {
    Word column, player;
    // These are 1 in the lanes whose term has this player first, second, or either. Others are 0.
    Terms is_first, is_second, is_credited;
    Word condition;             // the last that a leaf had on it
    Byte strays[kMostEntries];  // by cell, whether it is outside that condition
    Byte pattern_bit;           // of the leaf's player, or 0 if the leaf has no condition here
  };

  // A player is usually one feature, read in one way. But it can have several axes.
  struct Player {
    const AxisState* axis;
    double share;
  };

  void start_patch(const Grid& grid, const Contents& contents, const double* counts) {
    std::fill_n(totals, grid.n_entries, Terms{});
    grid_axes = grid.used_axes();
    has_pairs = std::any_of(contents.terms.begin(), contents.terms.end(),
                            [](PlayerPair term) { return Word(term) != term >> 32; });
    for (Word i = 0; i < grid.n_axes; ++i) {
      AxisState& axis = axes[i];
      axis.column = grid.axes[i].column;
      axis.player = source.pairs.columns[axis.column].player;
      axis.condition = ~0u;
      double first[kEntryLanes], second[kEntryLanes], either[kEntryLanes];
      EACH(lane, kEntryLanes) {
        first[lane] = contents.terms[lane] >> 32 == axis.player;
        second[lane] = Word(contents.terms[lane]) == axis.player;
        either[lane] = std::max(first[lane], second[lane]);
      }
      axis.is_first = Terms::from(first);
      axis.is_second = Terms::from(second);
      axis.is_credited = Terms::from(either);
    }
    n_occupied = 0;
    for (Word i = 0; counts && i < grid.n_entries; ++i) {
      occupied[n_occupied] = Byte(i);
      n_occupied += counts[i] != 0;
    }
  }

  // ---- Which pattern each entry has at the leaf ----

  void find_players(const TabledLeaf& leaf) {
    n_players = 0;
    for (Word i = 0; i < grid_axes.size; ++i) axes[i].pattern_bit = 0;
    for (Word i = 0, at = 0; i < leaf.path.count; ++i) {
      const Condition& condition = plan.grids.conditions[leaf.path.at[i]];
      while (axes[at].column != condition.axis.column) ++at;
      AxisState& axis = axes[at];
      Word place = 0;
      while (place < n_players && players[place].axis->player != axis.player) ++place;
      if (place == n_players) players[n_players++] = {&axis, 1};
      players[place].share *= condition.share;
      axis.pattern_bit = Byte(1 << place);
      // Neighbouring leaves share the conditions that come from high in their tree.
      if (std::exchange(axis.condition, leaf.path.at[i]) == leaf.path.at[i]) continue;
      plan.grids.axes.overlay(grid_axes[at], condition.axis, [&](Word, Word cell, Word own_cell) {
        axis.strays[cell] = condition.starts_inside == bool(own_cell);
      });
    }
  }

  // Each axis repeats the patterns of those before it, once for each of its cells. They are copied
  // eight at a time, and whatever passes a cell's end is overwritten by the next cell.
  const Byte* find_patterns(const Grid& grid) {
    Byte *from = pattern_buffers[0], *to = pattern_buffers[1];
    memset(from, 0, sizeof(Size));
    Word size = 1;
    for (Word i = 0; i < grid.n_axes; ++i) {
      const Size bit_in_each_byte = axes[i].pattern_bit * Size(0x0101010101010101);
      const Word n_cells = grid.axes[i].n_cells;
      for (Word cell = 0; cell < n_cells; ++cell) {
        const Size strays = axes[i].strays[cell] * bit_in_each_byte;
        for (Word at = 0; at < size; at += sizeof(Size)) {
          Size eight;
          memcpy(&eight, from + at, sizeof eight);
          eight |= strays;
          memcpy(to + cell * size + at, &eight, sizeof eight);
        }
      }
      size *= n_cells;
      std::swap(from, to);
    }
    return from;
  }

  // 1 in the lanes whose term has only players of the leaf, and 0 in the others.
  Terms lanes_in_leaf() const {
    Terms has_first{}, has_second{};
    for (Word i = 0; i < n_players; ++i) {
      has_first += players[i].axis->is_first;
      has_second += players[i].axis->is_second;
    }
    return has_first * has_second;
  }

  bool has_terms() const {
    const Terms in_leaf = lanes_in_leaf();
    double count = 0;
    EACH(lane, kEntryLanes) count += in_leaf[lane];
    return count;
  }

  // ---- Path-dependent values ----

  // A term is an integral over t of a product with one factor for each player. The products over
  // the lower and the upper half of the players are few, and multiply out.
  void against_cover(double value) {
    static_assert(kMostPoints == 4);
    switch (source.rules[n_players].n_points) {
      case 1: return integrate<1>(value);
      case 2: return integrate<2>(value);
      case 3: return integrate<3>(value);
      default: return integrate<4>(value);
    }
  }

  // With the number of points known, each pattern's sum stays in registers.
  template <int Points>
  void integrate(double value) {
    const Quadrature& rule = source.rules[n_players];
    const Word middle = n_players / 2, n_lower = 1 << middle, n_upper = 1 << (n_players - middle);
    const Terms in_leaf = lanes_in_leaf();
    Terms lower[Points][1 << kMostAxes / 2], upper[Points][1 << kMostAxes / 2];
    for (int k = 0; k < Points; ++k) {
      lower[k][0] = rule.weight[k] * value * in_leaf;
      upper[k][0] = in_leaf;
      multiply_out(0, middle, rule.t[k], lower[k]);
      multiply_out(middle, n_players, rule.t[k], upper[k]);
    }
    Terms* sum = by_pattern;
    for (Word high = 0; high < n_upper; ++high) {
      Terms factors[Points];
      EACH(k, Points) factors[k] = upper[k][high];
      for (Word low = 0; low < n_lower; ++low) {
        Terms own = lower[0][low] * factors[0];
        EACH(k, Points - 1) own += lower[k + 1][low] * factors[k + 1];
        *sum++ = own;
      }
    }
  }

  // Takes products[0] times these players' factors, for each of their patterns. Let the row agree
  // with the path or not (o = 1 or 0). The factor is o - share if the term credits the player, and
  // otherwise o t + share (1 - t).
  void multiply_out(Word begin, Word end, double t, Terms* products) const {
    for (Word i = begin, bit = 1; i < end; ++i, bit *= 2) {
      const double share = players[i].share;
      const Terms yes = players[i].axis->is_credited, no = Terms::all(1) - yes;
      const Terms strays = share * ((1 - t) * no - yes);
      const Terms agrees = (1 - share) * (yes + t * no) + share * no;
      for (Word pattern = 0; pattern < bit; ++pattern) {
        products[pattern | bit] = products[pattern] * strays;
        products[pattern] = products[pattern] * agrees;
      }
    }
  }

  // ---- Values against a background ----

  void count_patterns(const Byte* patterns, const double* counts) {
    std::fill_n(pattern_counts, 1 << n_players, 0);
    for (Word i = 0; i < n_occupied; ++i) {
      pattern_counts[patterns[occupied[i]]] += counts[occupied[i]];
    }
  }

  // Of having m given players in the coalition and n others out. It is 0 if either is negative.
  double weight(int m, int n) const { return weights[m + 2][n + 2]; }

  // A row and a background row can mix to reach the leaf only if their patterns do not overlap.
  // The m players that the background row strays on then gain, and the n that the row strays on
  // lose, as methods/background_walk/walk.h explains.
  void against_background(double value) {
    const Word all = (1 << n_players) - 1;
    sum_over_patterns(&AxisState::is_first, firsts);
    if (has_pairs) sum_over_patterns(&AxisState::is_second, seconds);
    std::fill_n(by_pattern, all + 1, Terms{});
    std::fill_n(losses, all + 1, 0);
    Byte present[kMostPatterns];
    Word n_present = 0;
    for (Word pattern = 0; pattern <= all; ++pattern) {
      present[n_present] = Byte(pattern);
      n_present += pattern_counts[pattern] != 0;
    }
    const auto for_each_mixture = [&](auto&& visit) {
      for (const Word other : Span<Byte>{present, n_present}) {
        const double amount = value * pattern_counts[other];
        const Word free = all & ~other;
        Word row = 0;
        do {
          visit(row, other, amount, count_bits(other), count_bits(row));
          row = (row - free) & free;  // the next subset of `free`
        } while (row);
      }
    };
    if (has_pairs) return add_pairs(for_each_mixture);
    for_each_mixture([&](Word row, Word other, double amount, int m, int n) {
      by_pattern[row] += amount * weight(m - 1, n) * firsts[other];
      losses[row] += amount * weight(m, n - 1);
    });
    for (Word row = 0; row <= all; ++row) by_pattern[row] += -losses[row] * firsts[row];
  }

  // The same for lanes of both kinds. Each of a pair's two players can be on either side.
  template <class ForEachMixture>
  void add_pairs(ForEachMixture&& for_each_mixture) {
    Terms is_single{};
    for (Word i = 0; i < n_players; ++i) {
      is_single += players[i].axis->is_first * players[i].axis->is_second;
    }
    const Terms is_pair = Terms::all(1) - is_single;
    for_each_mixture([&](Word row, Word other, double amount, int m, int n) {
      const Terms gains = weight(m - 1, n) * is_single + weight(m - 2, n) * is_pair;
      const Terms loses = weight(m, n - 2) * is_pair - weight(m, n - 1) * is_single;
      const Terms divided = firsts[other] * seconds[row] + firsts[row] * seconds[other];
      by_pattern[row] +=
          amount * (gains * firsts[other] * seconds[other] + loses * firsts[row] * seconds[row] -
                    weight(m - 1, n - 1) * divided);
    });
  }

  // For each pattern, the sum of `lanes` over its players.
  void sum_over_patterns(Terms AxisState::* lanes, Terms* sums) const {
    sums[0] = {};
    for (Word i = 0, bit = 1; i < n_players; ++i, bit *= 2) {
      const Terms own = players[i].axis->*lanes;
      for (Word pattern = 0; pattern < bit; ++pattern) sums[pattern | bit] = sums[pattern] + own;
    }
  }

  const TableSource& source;
  const SectionPlan& plan;
  double weights[kMostAxes + 3][kMostAxes + 3] = {};

  // These are of the patch at hand.
  Span<const Axis> grid_axes;
  AxisState axes[kMostAxes] = {};
  bool has_pairs;
  Byte occupied[kMostEntries];  // the entries that have rows of the background
  Word n_occupied;
  Terms totals[kMostEntries];

  // These are of the leaf at hand.
  Player players[kMostAxes];
  Word n_players;
  Byte pattern_buffers[2][kMostEntries + sizeof(Size)] = {};
  double pattern_counts[kMostPatterns], losses[kMostPatterns];
  Terms by_pattern[kMostPatterns], firsts[kMostPatterns], seconds[kMostPatterns];
};

// `counts` is by entry, and empty for path-dependent values. Adds to `reached`, by output, the
// total of the leaves that the background's rows reach.
inline void fill_tables(const TablePlan& plan, Span<const double> counts, Span<Entry> entries,
                        Span<double> reached, int n_threads) {
  entries.require_size(plan.n_entries);
  if (counts.data) counts.require_size(plan.n_entries);
  constexpr Word kPatchesPerTask = 32;
  struct Task {
    const TablePlan::Section& section;
    Word begin, end;
    double reached;
  };
  std::vector<Task> tasks;
  for (const TablePlan::Section& section : plan.sections) {
    const Word n_patches = Word(section.plan->patches.size());
    for (Word begin = 0; begin < n_patches; begin += kPatchesPerTask) {
      tasks.push_back({section, begin, std::min(begin + kPatchesPerTask, n_patches), 0});
    }
  }
  in_parallel(tasks.size(), n_threads, [&](Size index) {
    Task& task = tasks[index];
    const SectionPlan& own = *task.section.plan;
    const auto filler = std::make_unique<PatchFiller>(plan.source, own);
    for (Word patch = task.begin; patch < task.end; ++patch) {
      const Word first = task.section.first_entry + own.patches[patch].first_entry;
      task.reached += filler->fill(patch, counts.data ? &counts[first] : nullptr, &entries[first]);
    }
  });
  for (const Task& task : tasks)
    reached.slice(task.section.output, reached.size)[0] += task.reached;
}
