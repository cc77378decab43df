// The block of sums that some rows' dependences are added to.
#pragma once

#include "common/span.h"

// One output's part of a block. Any sum may be off by a constant, which is the same for every
// block.
struct DependenceSums {
  DependenceSums(Span<double> block, Size output, Size n_groups, Size n_pairs, Size n_rows) {
    const Size size = (1 + 2 * n_groups + n_pairs) * n_rows + n_pairs;
    predictions = block.slice(output * size, (output + 1) * size).data;
    when_last = predictions + n_rows;
    alone = when_last + n_groups * n_rows;
    interactions = alone + n_groups * n_rows;
    sizes = interactions + n_pairs * n_rows;
  }

  double* predictions;   // [row]
  double* when_last;     // [group][row]: see when_last.h
  double* alone;         // [group][row], the partial dependences
  double* interactions;  // [pair][row]
  double* sizes;         // [pair], the sum of the sizes of its coefficients
};
