// Adds up a strip of rows by segment, on a CPU. cuda/results.cu does the same a column to a thread.
#pragma once

#include "results/records.h"

template <class Number>
void add_strip(const TotalsJob& job, Size strip) {
  for (Size row = job.first_row(strip); row < job.first_row(strip + 1); ++row) {
    const Number* values = static_cast<const Number*>(job.values) + row * job.width;
    double* totals = job.totals_of(strip, job.segment_of(row));
    const double weight = job.weight_of(row);
    for (Size i = 0, width = job.width; i < width; ++i) {
      const double weighed = weight * values[i];
      totals[i] += weighed;
      totals[width + i] += fabs(weighed);
      totals[2 * width + i] += weighed * values[i];
    }
  }
}
