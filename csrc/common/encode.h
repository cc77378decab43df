// The start of a call: input values to keys.
#pragma once

#include "common/records.h"

// Null for a cell that a sparse row does not store.
INLINE const char* find_cell(const Rows& rows, Size row, const KeyColumn& column) {
#ifdef __CUDACC__
  if (rows.row_starts) {
    const Word end = rows.row_starts[row + 1] - rows.row_starts[0];
    Word low = rows.row_starts[row] - rows.row_starts[0];
    for (Word high = end; low < high;) {
      const Word middle = low + (high - low) / 2;
      rows.columns[middle] < column.feature ? low = middle + 1 : high = middle;
    }
    const bool is_stored = low < end && rows.columns[low] == column.feature;
    return is_stored ? rows.data + low * rows.column_stride : nullptr;
  }
#endif
  const long long index = rows.only_used_features ? column.position : column.feature;
  return rows.data + (long long)row * rows.row_stride + index * rows.column_stride;
}

INLINE double value_at(const Rows& rows, Size row, const KeyColumn& column) {
  const char* cell = find_cell(rows, row, column);
#ifdef __CUDACC__
  if (!cell) return rows.absent;
#endif
  if (rows.is_double) return *reinterpret_cast<const double*>(cell);
  const float narrow = *reinterpret_cast<const float*>(cell);
#ifdef __CUDACC__
  // CuPy compiles with flush-to-zero, under which a plain cast would lose the tiniest values.
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(narrow));
  return wide;
#else
  return narrow;
#endif
}

// Rows past the end repeat the last one, which pads the last tile with a real row.
INLINE Size row_within(const Rows& rows, Size row) {
  return row < rows.count ? row : rows.count - 1;
}

// The keys of Count rows from `first_row` on. They are searched in step, so that their loads
// overlap.
template <int Count>
INLINE void encode(const Encoding& encoding, const Rows& rows, Size first_row, Word key_column,
                   Word* keys) {
  const KeyColumn column = encoding.columns[key_column];
  const double* thresholds = encoding.thresholds + column.first_threshold;
  double value[Count];
  EACH(i, Count) {
    value[i] = value_at(rows, row_within(rows, first_row + i), column);
  }
  Word rank[Count] = {};
  for (Word candidates = column.n_thresholds + 1; candidates > 1; candidates -= candidates / 2) {
    const Word step = candidates / 2;
    EACH(i, Count) rank[i] += step * (thresholds[rank[i] + step - 1] < value[i]);
  }
  EACH(i, Count) {
    const bool present = (value[i] < column.gap_low) | (value[i] > column.gap_high);
    keys[i] = present ? rank[i] : column.missing_key;
  }
}
