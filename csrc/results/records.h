// What _engines/_reductions.py hands to the code that reduces a block of values.
#pragma once

#include "common/lanes.h"

struct TopJob {
  const void* values;  // [row][width]
  int* top_places;     // [row][k]
  void* top_values;
  Size n_rows;
  Word width, k, is_double;
  int sign;  // of the values that count, or 0 to rank all by size
};

// Rows are cut into strips with totals of their own, so no two threads add to the same one.
struct TotalsJob {
  const void* values;     // [row][width]
  const Word* segments;   // by row, or null for one segment
  const double* weights;  // by row, or null if each counts once
  double* totals;         // [strip][segment][the values, their sizes, their squares][width]
  Size n_rows;
  Word width, n_segments, n_strips, is_double;

  INLINE Size first_row(Size strip) const { return n_rows * strip / n_strips; }
  INLINE Word segment_of(Size row) const { return segments ? segments[row] : 0; }
  INLINE double weight_of(Size row) const { return weights ? weights[row] : 1; }
  INLINE double* totals_of(Size strip, Word segment) const;
};

INLINE double* TotalsJob::totals_of(Size strip, Word segment) const {
  return totals + (strip * n_segments + segment) * 3 * width;
}
