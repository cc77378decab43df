// The end of a call: slot sums to output columns.
#pragma once

#include "common/records.h"

// One output column before scaling.
template <class BySlot>
INLINE Floats column_sum(const Assembly& assembly, Word column, const BySlot& sums) {
  Floats total{}, joined{};
  const Size end = assembly.column_starts[column + 1];
  for (Size i = assembly.column_starts[column]; i < end; ++i) {
    const Addend addend = assembly.addends[i];
    joined = joined + sums[addend.slot];
    if (addend.factor == 0) continue;
    total = multiply_add(splat(addend.factor), joined, total), joined = Floats{};
  }
  return total;
}
