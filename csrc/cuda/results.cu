// The kernels that reduce a finished block of values where it was made.
#define VECTOR_BYTES 0
#define LANE_PARTS 1

#include "results/top.h"

INLINE Size thread_number() { return Size(blockIdx.x) * blockDim.x + threadIdx.x; }

extern "C" __global__ void find_top(const TopJob job) {
  if (thread_number() < job.n_rows) select_top(job, thread_number());
}

// No other thread touches these totals, so the order is fixed. An atomic add is used because,
// unlike a load and a store, it does not make the thread wait for global memory.
extern "C" __global__ void add_totals(const TotalsJob job) {
  const Size strip = thread_number() / job.width, column = thread_number() % job.width;
  if (strip >= job.n_strips) return;
  const Size end = job.first_row(strip + 1);
  double sum = 0, size = 0, square = 0;
  for (Size row = job.first_row(strip); row < end; ++row) {
    const Size cell = row * job.width + column;
    const double value = job.is_double ? static_cast<const double*>(job.values)[cell]
                                       : static_cast<const float*>(job.values)[cell];
    const double weighed = job.weight_of(row) * value;
    sum += weighed, size += fabs(weighed), square += weighed * value;
    if (row + 1 < end && job.segment_of(row + 1) == job.segment_of(row)) continue;
    double* totals = job.totals_of(strip, job.segment_of(row)) + column;
    atomicAdd(totals, sum), atomicAdd(totals + job.width, size);
    atomicAdd(totals + 2 * Size(job.width), square);
    sum = size = square = 0;
  }
}
