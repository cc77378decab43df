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
    for (Word tree = 0; tree < model.n_trees; ++tree) add_tree(tree);
    for (Word i = per_point; i < n_doubles(); ++i) cells[i] += cells[i - per_point];
    apply_link(model, {}, cells, method.n_points * kWide);
    for (Word result = 0; result < model.n_results; ++result) write(result);
  }

 private:
  static constexpr int kWide = kLanes / kDoubleLanes;  // the Doubles that hold a thread's rows

  INLINE Word n_doubles() const { return method.n_points * kWide * model.n_registers; }
  INLINE Doubles& at(Word point, int part, Word target) const {
    return cells[(point * kWide + part) * model.n_registers + target];
  }

  INLINE void add_tree(Word tree) const {
    const Word target = model.tree_registers[tree];
    Word n_pending = 0;
    Branch way{method.all_points, 0, 0, to_lanes(to_mask(all_rows()))};
    for (Word next = model.roots[tree];; next = model.nodes[way.node].next[way.side]) {
      if (next) {
        way = pass(next, way, n_pending);
        continue;
      }
      add_leaf(way, target);
      if (!n_pending) return;
      way = pending[--n_pending];
    }
  }

  // Returns one side that something takes, and leaves the other pending if something takes that.
  INLINE Branch pass(Word node, const Branch& above, Word& n_pending) const {
    const Test test = model.nodes[node].test;
    Branch first{above.points, node, 0, above.rows}, second{above.points, node, 1, above.rows};
    bool has_first, has_second;
    if (method.is_varied[test.column]) {
      const PointSet go_first = method.go_first[node];
      Word firsts = 0, seconds = 0;
      EACH(i, 4) {
        firsts |= first.points.words[i] &= go_first.words[i];
        seconds |= second.points.words[i] &= ~go_first.words[i];
      }
      has_first = firsts, has_second = seconds;
    } else {
      const Word go_first = to_lanes(passes(method.walk, test, widen(tile.keys[test.column])));
      has_first = first.rows &= go_first, has_second = second.rows &= ~go_first;
    }
    if (has_first && has_second) pending[n_pending++] = second;
    return has_first ? first : second;
  }

  INLINE void add_leaf(const Branch& way, Word target) const {
    const Doubles value = doubles(model.nodes[way.node].values[way.side]);
    Doubles amounts[kWide];
    EACH(part, kWide) amounts[part] = only_in(way.rows, part, value);
    Word carry = 0;
    EACH(i, 4) {
      const Word points = way.points.words[i];
      Word changes = (points ^ (points << 1 | carry)) & method.all_points.words[i];
      for (carry = points >> 31; changes; changes &= changes - 1) {
        const Word bit = lowest_bit(changes);
        const double sign = 2 * double(points >> bit & 1) - 1;
        EACH(part, kWide) add_without_waiting(at(32 * i + bit, part, target), sign * amounts[part]);
      }
    }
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
  const Interleaved<Doubles> cells;  // [point][part][register]
  const Interleaved<Branch> pending;
};
