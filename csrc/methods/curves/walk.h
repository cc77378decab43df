// Curves: each row's prediction at every point of a grid, which gives some of its features.
//
// A row goes its own way at a split on any other feature, and the points part at a split on those.
// So it reaches a few leaves of a tree, each with runs of points. A leaf is added where a run
// starts and taken off where it ends. Running sums then give the raw output at every point.
#pragma once

#include "common/lane_set.h"
#include "common/tile.h"
#include "methods/curves/records.h"
#include "model/link.h"

INLINE bool has_any(const PointSet& set) { return set.low | set.high; }

// Removes a set's lowest point and returns it, or kMostGridPoints if there is none.
INLINE Word take_lowest(PointSet& set) {
  const Size is_in_high = !set.low;
  const Word point = lowest_bit(set.low) + Word(is_in_high) * lowest_bit(set.high);
  set = {set.low & (set.low - 1), set.high & (set.high - is_in_high)};
  return point;
}

class CurveWalker {
 public:
  INLINE CurveWalker(const Curves& method, const Tile& tile)
      : method(method),
        model(method.model),
        tile(tile),
        cells(view_as<Doubles>(tile.scratch)),
        pending(view_as<Branch>(cells + n_doubles())) {}

  INLINE void run() const {
    const Word per_point = kWide * model.n_registers;
    for (Word i = 0; i < per_point; ++i) cells[i] = doubles(model.bases[i % model.n_registers]);
    for (Word i = per_point; i < n_doubles(); ++i) cells[i] = Doubles{};
    for (Word tree = 0; tree < model.n_trees; ++tree) {
      add_tree(tree);
      wait_for_tile();  // or a GPU's threads drift into different trees, and run one by one
    }
    for (Word i = per_point; i < n_doubles(); ++i) cells[i] += cells[i - per_point];
    apply_link(model, {}, cells, method.n_points * kWide);
    for (Word result = 0; result < model.n_results; ++result) write(result);
  }

 private:
  static constexpr int kWide = kLanes / kDoubleLanes;  // the Doubles that hold a thread's rows

  INLINE Word n_doubles() const { return (method.n_points + 1) * kWide * model.n_registers; }
  INLINE Doubles& at(Word point, int part, Word target) const {
    return cells[(point * kWide + part) * model.n_registers + target];
  }

  INLINE void add_tree(Word tree) const {
    Branch way{method.all_points, 0, 0, to_lanes(to_mask(all_rows())), 0};
    for (Word next = model.roots[tree], n_pending = 0;; next = next_after(way)) {
      for (; next; next = next_after(way)) way = pass(next, way, n_pending);
      add_leaf(way, model.tree_registers[tree]);
      if (!n_pending) return;
      way = pending[--n_pending];
    }
  }

  INLINE Word next_after(const Branch& way) const { return model.nodes[way.node].next[way.side]; }

  // Returns one side that something takes, and leaves the other pending if something takes that.
  INLINE Branch pass(Word node, const Branch& above, Word& n_pending) const {
    const Test test = model.nodes[node].test;
    Branch first{above.points, node, 0, above.rows, 0}, second = first;
    second.side = 1;
    bool has_first, has_second;
    if (method.is_varied[test.column]) {
      const PointSet all = above.points, go_first = method.go_first[node];
      first.points = {all.low & go_first.low, all.high & go_first.high};
      second.points = {all.low & ~go_first.low, all.high & ~go_first.high};
      has_first = has_any(first.points), has_second = has_any(second.points);
    } else {
      const Word go_first = to_lanes(passes(method.walk, test, widen(tile.keys[test.column])));
      has_first = first.rows &= go_first, has_second = second.rows &= ~go_first;
      if (!kIsGpu && test.height() == 1) return {above.points, node, 0, first.rows, second.rows};
    }
    if (!kIsGpu || (has_first && has_second)) pending[n_pending] = second;  // a CPU has no branch
    n_pending += has_first & has_second;
    return has_first ? first : second;
  }

  INLINE void add_leaf(const Branch& way, Word target) const {
    const double* const values = model.nodes[way.node].values;
    Doubles amounts[kWide];
    EACH(part, kWide) {
      amounts[part] = only_in(way.rows, part, doubles(values[way.side]));
      if (!kIsGpu) amounts[part] += only_in(way.sibling_rows, part, doubles(values[1]));
    }
    const PointSet own = way.points;
    PointSet ends{own.low ^ own.low << 1, own.high ^ (own.high << 1 | own.low >> 63)};
    do {
      const Word first = take_lowest(ends), end = take_lowest(ends);
      EACH(part, kWide) {
        add_without_waiting(at(first, part, target), amounts[part]);
        if (!kIsGpu || end < method.n_points) {
          add_without_waiting(at(end, part, target), -amounts[part]);
        }
      }
    } while (has_any(ends));
  }

  // Zero in the lanes of this part that are not in the set.
  static INLINE Doubles only_in(Word rows, int part, Doubles x) {
#if VECTOR_BYTES
    const Longs bits = (Longs{} + 1) << (lane_numbers() + part * kDoubleLanes);
    return (bits & (long long)rows) != 0 ? x : Doubles{};
#else
    return to_mask(RowSet(rows)).part[part] ? x : 0;
#endif
  }

  INLINE void write(Word result) const {
    for (Word point = 0; point < method.n_points; ++point) {
      PerRow<float> values;
      EACH(part, kWide) {
        const Doubles own = at(point, part, model.results[result]);
        const double* const lanes = reinterpret_cast<const double*>(&own);
        EACH(lane, kDoubleLanes) values.at[part * kDoubleLanes + lane] = float(lanes[lane]);
      }
      tile.sums[result * method.n_points + point] = bit_cast<Floats>(values);
    }
  }

  const Curves& method;
  const WholeModel& model;
  const Tile& tile;
  const Interleaved<Doubles> cells;  // [point, and one past the last][part][register]
  const Interleaved<Branch> pending;
};
