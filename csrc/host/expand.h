// Writes a wide result from its distinct columns. The others are zeros or mirror images.
#pragma once

#include "common/span.h"
#include "host/pieces.h"
#include "host/records.h"

// `cells` lists the columns of `wide` that are not zero, in rising order.
template <class Number>
void expand(ThreadPool& pool, const Number* narrow, Size n_distinct, Span<const ExpandedCell> cells,
            Number* wide, Size n_rows, Size width) {
  // A strip is put together in the nearest cache, whatever rows it has parts of.
  static constexpr Size kStrip = 8192 / sizeof(Number), kTask = 16 * kStrip;
  if (pool.is_within_output(wide + n_rows * width)) pool.map_up_to(wide + n_rows * width);
  // Every strip but the first starts at a cache line.
  const Size size = n_rows * width, lead = uintptr_t(wide) % 64 / sizeof(Number);
  pool.share((lead + size + kTask - 1) / kTask, [&](Size task) {
    Size begin = std::max(task * kTask, lead) - lead, row = begin / width;
    const Size task_end = std::min((task + 1) * kTask - lead, size);
    const auto first_from = [&](Size column) {
      return std::partition_point(cells.begin(), cells.end(),
                                  [&](ExpandedCell cell) { return cell.place < column; });
    };
    const ExpandedCell* cell = first_from(begin % width);
    for (Size end; begin < task_end; begin = end) {
      end = std::min(((begin + lead) / kStrip + 1) * kStrip - lead, task_end);
      alignas(64) Number strip[kStrip] = {};
      for (; row * width < end; ++row, cell = cells.begin()) {
        const bool is_cut = (row + 1) * width > end;
        const ExpandedCell* const last = is_cut ? first_from(end - row * width) : cells.end();
        const Number* const from = narrow + row * n_distinct;
        const Size shift = row * width - begin;  // which wraps around if the row began earlier
        UNROLL for (; cell < last; ++cell) strip[shift + cell->place] = from[cell->source];
        if (is_cut) break;
      }
      const Size n_bytes = (end - begin) * sizeof(Number);
      stream(reinterpret_cast<char*>(wide + begin), reinterpret_cast<char*>(strip), n_bytes);
    }
    finish_streams();
  });
}
