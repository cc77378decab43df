// Drafts of patches: which leaves share a table. Trees are cut into drafts, and drafts are merged.
#pragma once

#include <bitset>
#include <numeric>

#include "methods/tables/axes.h"

// A set of columns in one word. Two columns may share a bit, so it can only undercount.
using Sketch = Size;
inline Sketch sketch_of(Word column) { return Sketch(1) << column % 64; }
inline int count_bits(Sketch sketch) { return int(std::bitset<64>(sketch).count()); }

struct TabledLeaf {
  Word edge, next;  // the next leaf of its draft
  Word n_conditions;
  Word conditions[kMostAxes];  // in the order of their columns
};

struct Draft {
  Sketch sketch = 0;
  Word n_axes = 0, n_entries = 1;
  Word n_leaves = 0, first_leaf = 0, last_leaf = 0;
  Axis axes[kMostAxes];  // in the order of their columns
};

class Drafts {
 public:
  explicit Drafts(const TableSource& source) : axes(source), source(source) {}

  // Leaves that fit no patch are left out.
  void cut_trees(Word first_split, Word end_split) {
    for (Word root = first_split; root < end_split; root += Word(source.sizes[root])) {
      close(cut(root, 0, TabledLeaf{}));
    }
  }

  // Drops the drafts with the most entries for each leaf, until the rest are within `budget`.
  void keep_within(Size budget) {
    if (total_entries() <= budget) return;
    std::stable_sort(all.begin(), all.end(), [](const Draft& a, const Draft& b) {
      return Size(a.n_entries) * b.n_leaves < Size(b.n_entries) * a.n_leaves;
    });
    for (Size total = total_entries(); total > budget; all.pop_back()) {
      total -= all.back().n_entries;
    }
  }

  // Joins drafts, of any trees, while they fit a patch and all are within `budget` entries.
  void merge(Size budget) {
    std::vector<Draft> merged;
    merged.reserve(all.size());
    Size total = total_entries();
    for (const Word index : by_columns()) {
      const Draft& draft = all[index];
      Draft* host = best_host(merged, draft);
      Draft joined;
      if (host && join(*host, draft, kMostEntries, joined) &&
          total + joined.n_entries <= budget + host->n_entries + draft.n_entries) {
        total = total + joined.n_entries - host->n_entries - draft.n_entries;
        *host = with_leaves(joined, *host, draft);
      } else {
        merged.push_back(draft);
      }
    }
    all.swap(merged);
  }

  template <class Visitor>
  void for_each_leaf(const Draft& draft, Visitor&& visit) const {
    for (Word i = 0, leaf = draft.first_leaf; i < draft.n_leaves; ++i, leaf = leaves[leaf].next) {
      visit(leaves[leaf]);
    }
  }

  Axes axes;
  std::vector<Condition> conditions;
  std::vector<Draft> all;

 private:
  static constexpr int kMostDepth = 64;
  static constexpr Size kMergeWindow = 64;
  static constexpr Word kMostRunsToMerge = 1024;

  // Returns a draft of some of the subtree's leaves that may still take more, and closes the rest.
  Draft cut(Word split, int depth, const TabledLeaf& path) {
    const Test& test = source.tests[split];
    if (depth == kMostDepth || axes.n_keys(test.column) > kMostTableKeys) return {};
    Word place = 0;
    while (place < path.n_conditions && column_at(path, place) < test.column) ++place;
    const bool is_repeat = place < path.n_conditions && column_at(path, place) == test.column;
    if (!is_repeat && path.n_conditions == kMostAxes) return {};

    TabledLeaf onward = path;
    if (!is_repeat) {
      std::copy(path.conditions + place, path.conditions + onward.n_conditions++,
                onward.conditions + place + 1);
    }
    Condition own = axes.condition_of(test);
    const bool is_leaf[] = {test.first_is_leaf(), test.second_is_leaf()};
    const Word children[] = {split + 1,
                             split + 1 + (is_leaf[0] ? 0 : Word(source.sizes[split + 1]))};
    Draft drafts[2];
    for (int side = 0; side < 2; ++side, own.starts_inside = !own.starts_inside) {
      onward.edge = 2 * split + side;
      own.share = source.shares[onward.edge];
      onward.conditions[place] = Word(conditions.size());
      conditions.push_back(is_repeat ? axes.both(conditions[path.conditions[place]], own) : own);
      drafts[side] = is_leaf[side] ? draft_of(onward) : cut(children[side], depth + 1, onward);
    }
    if (!drafts[0].n_leaves || !drafts[1].n_leaves) return drafts[!drafts[0].n_leaves];
    Draft joined;
    if (join(drafts[0], drafts[1], kMostEntries, joined)) {
      return with_leaves(joined, drafts[0], drafts[1]);
    }
    const int fuller = drafts[1].n_entries > drafts[0].n_entries;
    close(drafts[fuller]);
    return drafts[!fuller];
  }

  Word column_at(const TabledLeaf& path, Word place) const {
    return conditions[path.conditions[place]].axis.column;
  }

  Draft draft_of(const TabledLeaf& leaf) {
    Draft draft;
    if (source.values[leaf.edge] == 0) return draft;
    for (; draft.n_axes < leaf.n_conditions; ++draft.n_axes) {
      const Axis& axis = draft.axes[draft.n_axes] = conditions[leaf.conditions[draft.n_axes]].axis;
      draft.sketch |= sketch_of(axis.column);
      draft.n_entries *= axis.n_cells;
    }
    draft.n_leaves = 1;
    draft.first_leaf = draft.last_leaf = Word(leaves.size());
    leaves.push_back(leaf);
    return draft;
  }

  void close(const Draft& draft) {
    if (draft.n_leaves) all.push_back(draft);
  }

  // Gives `joined` the axes of both, unless it would have too many, or over `most_entries`.
  bool join(const Draft& a, const Draft& b, Word most_entries, Draft& joined) {
    // Refining is the costly part, so first see if even the finer of each two axes would fit.
    const Axis* shared[kMostAxes];
    Word n_axes = 0, n_entries = 1;
    for (Word i = 0, j = 0; i < a.n_axes || j < b.n_axes; ++n_axes) {
      if (n_axes == kMostAxes) return false;
      const Word column_a = i < a.n_axes ? a.axes[i].column : ~0u;
      const Word column_b = j < b.n_axes ? b.axes[j].column : ~0u;
      const Axis *finer = column_a <= column_b ? &a.axes[i++] : &b.axes[j++], *other = nullptr;
      if (column_a == column_b) other = &b.axes[j++];
      if (other && other->n_cells > finer->n_cells) std::swap(finer, other);
      if ((n_entries *= finer->n_cells) > most_entries) return false;
      joined.axes[n_axes] = *finer;
      shared[n_axes] = other;
    }
    const Size size_before = axes.size();
    for (Word i = 0; i < n_axes; ++i) {
      if (!shared[i]) continue;
      const Axis refined = axes.refine(joined.axes[i], *shared[i]);
      n_entries = n_entries / joined.axes[i].n_cells * refined.n_cells;
      joined.axes[i] = refined;
      if (n_entries > most_entries) return axes.forget_since(size_before), false;
    }
    joined.sketch = a.sketch | b.sketch, joined.n_axes = n_axes, joined.n_entries = n_entries;
    return true;
  }

  Draft with_leaves(Draft joined, const Draft& a, const Draft& b) {
    leaves[a.last_leaf].next = b.first_leaf;
    joined.first_leaf = a.first_leaf, joined.last_leaf = b.last_leaf;
    joined.n_leaves = a.n_leaves + b.n_leaves;
    return joined;
  }

  // Of the latest drafts, the one that `guest` would make grow least.
  Draft* best_host(std::vector<Draft>& hosts, const Draft& guest) {
    if (count_runs(guest) > kMostRunsToMerge) return nullptr;
    Draft *best = nullptr, trial;
    double least_growth = kMostEntries + 1;
    const Size size_before = axes.size();
    for (Size i = hosts.size(); i-- > hosts.size() - std::min<Size>(hosts.size(), kMergeWindow);) {
      Draft& host = hosts[i];
      // Each new column at least doubles the entries.
      const Size at_least =
          std::max(Size(host.n_entries) << count_bits(guest.sketch & ~host.sketch),
                   Size(guest.n_entries) << count_bits(host.sketch & ~guest.sketch));
      const Word most = Word(std::min<double>(kMostEntries, host.n_entries * least_growth - 0.5));
      if (at_least > most || !join(host, guest, most, trial)) continue;
      axes.forget_since(size_before);
      best = &host, least_growth = double(trial.n_entries) / host.n_entries;
      if (least_growth == 1) break;
    }
    return best;
  }

  static Word count_runs(const Draft& draft) {
    Word n_runs = 0;
    for (Word i = 0; i < draft.n_axes; ++i) n_runs += draft.axes[i].n_runs;
    return n_runs;
  }

  // An order that brings drafts with like columns together.
  std::vector<Word> by_columns() const {
    std::vector<Word> order(all.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](Word i, Word j) {
      const Draft &a = all[i], &b = all[j];
      return std::lexicographical_compare(
          a.axes, a.axes + a.n_axes, b.axes, b.axes + b.n_axes,
          [](const Axis& x, const Axis& y) { return x.column < y.column; });
    });
    return order;
  }

  Size total_entries() const {
    Size total = 0;
    for (const Draft& draft : all) total += draft.n_entries;
    return total;
  }

  const TableSource& source;
  std::vector<TabledLeaf> leaves;
};
