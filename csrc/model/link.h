// Takes raw outputs through a model's links, as _forest/_links.py and _models/_output.py do.
#pragma once

#include "model/exponential.h"
#include "model/records.h"

// A loss starts from one register times a scale, plus a shift. All three depend on the label.
struct Pick {
  Word source;
  double scale, shift;
};

// One of the float64 numbers that a row brings besides its features.
INLINE double number_at(const Rows& rows, Size row, long long column) {
  const char* cell = rows.data + (long long)row * rows.row_stride + column * rows.column_stride;
  return *reinterpret_cast<const double*>(cell);
}

// `first` is the column from which on each row brings a Pick, or 0 if there is no loss.
INLINE Pick pick_of(const Rows& rows, Size row, Word first) {
  if (!first) return {};
  return {Word(number_at(rows, row, first)), number_at(rows, row, first + 1),
          number_at(rows, row, first + 2)};
}

// Flat outside its corners.
INLINE double along_polyline(const Corner* corners, Word count, double x) {
  if (x <= corners[0].x) return corners[0].y;
  if (x >= corners[count - 1].x) return corners[count - 1].y;
  for (Word n_segments = count - 1; n_segments > 1; n_segments -= n_segments / 2) {
    corners += n_segments / 2 * (corners[n_segments / 2].x <= x);
  }
  const Corner from = corners[0], to = corners[1];
  return from.y + (x - from.x) / (to.x - from.x) * (to.y - from.y);
}

INLINE Doubles larger(Doubles a, Doubles b) { return a < b ? b : a; }

INLINE void log_softmax(Interleaved<Doubles> x, Word count) {
  Doubles largest = x[0], total{};
  for (Word i = 1; i < count; ++i) largest = larger(largest, x[i]);
  for (Word i = 0; i < count; ++i) total += exponential(x[i] - largest);
  const Doubles log_total = logarithm(total);
  for (Word i = 0; i < count; ++i) x[i] = x[i] - largest - log_total;
}

INLINE void softmax(Interleaved<Doubles> x, Word count) {
  Doubles largest = x[0], total{};
  for (Word i = 1; i < count; ++i) largest = larger(largest, x[i]);
  for (Word i = 0; i < count; ++i) total += x[i] = exponential(x[i] - largest);
  const Doubles share = 1 / total;
  for (Word i = 0; i < count; ++i) x[i] *= share;
}

INLINE void normalize(Interleaved<Doubles> x, Word count, double if_all_zero) {
  Doubles total{};
  for (Word i = 0; i < count; ++i) total += x[i];
  for (Word i = 0; i < count; ++i) x[i] = total > 0 ? x[i] / total : doubles(if_all_zero);
}

// `cells` lies as [cell][register].
INLINE void apply_step(const WholeModel& model, const LinkStep step, const Pick& pick,
                       Interleaved<Doubles> cells, Word n_cells) {
  const auto for_each_cell = [&](auto change) {
    NO_UNROLL for (Word cell = 0; cell < n_cells; ++cell) change(cells + cell * model.n_registers);
  };
  const auto map = [&](auto curve) {
    for_each_cell([&](Interleaved<Doubles> x) { x[step.target] = curve(x[step.target]); });
  };
  const Doubles a = doubles(step.a), b = doubles(step.b);
  switch (step.kind) {
    case kAffine: return map([&](Doubles x) { return a * x + b; });
    case kClip: return map([&](Doubles x) { return x < a ? a : x > b ? b : x; });
    case kSnap: return map([&](Doubles x) { return larger(x - a, a - x) < b ? a : x; });
    case kPolyline:
      return map([&](Doubles x) {
        const Corner* const corners = model.corners + step.other;
        return by_lane(x, [&](double own) { return along_polyline(corners, step.count, own); });
      });
    case kExp: return map([](Doubles x) { return exponential(x); });
    case kExpit: return map([](Doubles x) { return 1 / (1 + exponential(-x)); });
    case kLog: return map([](Doubles x) { return logarithm(x); });
    case kLogit: return map([](Doubles x) { return logarithm(x / (1 - x)); });
    case kSoftplus:
      return map([](Doubles x) {
        const Doubles small = exponential(-larger(x, -x));
        return larger(x, Doubles{}) + logarithm_of_one_plus(small);
      });
    case kSquare: return map([](Doubles x) { return x * x; });
    case kSignedSquare: return map([](Doubles x) { return x * larger(x, -x); });
    case kAdd:
      return for_each_cell([&](Interleaved<Doubles> x) { x[step.target] += a * x[step.other]; });
    case kLogSoftmax:
      return for_each_cell([&](auto x) { log_softmax(x + step.target, step.count); });
    case kSoftmax: return for_each_cell([&](auto x) { softmax(x + step.target, step.count); });
    case kNormalize:
      return for_each_cell([&](auto x) { normalize(x + step.target, step.count, step.a); });
    case kPick:
      return for_each_cell([&](Interleaved<Doubles> x) {
        x[step.target] = x[pick.source] * pick.scale + pick.shift;
      });
  }
}

INLINE void apply_link(const WholeModel& model, const Pick& pick, Interleaved<Doubles> cells,
                       Word n_cells) {
  for (Word i = 0; i < model.n_steps; ++i) apply_step(model, model.steps[i], pick, cells, n_cells);
}
