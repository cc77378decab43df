// The two ends of a call: input values to keys, and slot sums to output columns.
#pragma once

#include "program.h"

INLINE double value_at(const Rows& rows, Size row, const KeyColumn& column) {
  const long long index = rows.only_used_features ? column.position : column.feature;
  const char* cell = rows.data + (long long)row * rows.row_stride + index * rows.column_stride;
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

// The keys of Count rows from `first_row` on. They are searched in step, so that their loads
// overlap. Rows past the end repeat the last one, which pads the last tile with a real row.
template <int Count>
INLINE void encode(const Program& program, const Rows& rows, Size first_row, Word key_column,
                   Word* keys) {
  const KeyColumn column = program.key_columns[key_column];
  const double* edges = program.edges + column.first_edge;
  double value[Count];
  EACH(i, Count) {
    value[i] = value_at(rows, first_row + i < rows.count ? first_row + i : rows.count - 1, column);
  }
  if (program.n_logits && key_column == program.n_key_columns - 1) {
    EACH(i, Count) keys[i] = bit_cast<Word>(float(value[i]));
    return;
  }
  Word rank[Count] = {};
  for (Word candidates = column.n_edges + 1; candidates > 1; candidates -= candidates / 2) {
    const Word step = candidates / 2;
    EACH(i, Count) rank[i] += step * (edges[rank[i] + step - 1] < value[i]);
  }
  EACH(i, Count) {
    const bool present = (value[i] < column.gap_low) | (value[i] > column.gap_high);
    keys[i] = (present ? rank[i] : column.n_edges + 1) << program.key_shift;
  }
}

// One output column before scaling. A slot's sums are `stride` apart.
INLINE Floats column_sum(const Program& program, Word column, const Floats* sums, Size stride) {
  Floats total{};
  const Size end = program.column_starts[column + 1];
  for (Size i = program.column_starts[column]; i < end; ++i) {
    const Addend addend = program.addends[i];
    total = multiply_add(splat(addend.factor), sums[addend.slot * stride], total);
  }
  return total;
}
