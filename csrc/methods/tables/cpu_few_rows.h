// Table lookups for a batch that would leave most of a CPU's lanes empty. The order of the sums is
// that of cpu.h, and so are their bits.
#pragma once

#include <vector>

#include "methods/tables/cpu.h"
#include "methods/tables/entry.h"

constexpr int kFewRows = 2;

// Writes each folded slot's sum for one row, with `stride` floats from one slot to the next.
inline void read_row(const LookupTables& tables, const Encoding& encoding, const Rows& rows,
                     Size row, float* slots, Size stride) {
  std::vector<int> keys(encoding.n_columns);
  for (Word column = 0, key; column < encoding.n_columns; ++column) {
    encode<1>(encoding, rows, row, column, &key);
    keys[column] = int(key);
  }
  const RowKeys<int> row_keys{keys.data(), 1};
  const FlushToZero flush_to_zero;
  for (Word slot = 0; slot < tables.n_folded_slots; ++slot) slots[slot * stride] = 0;
  std::vector<float> unfinished(tables.n_folded_slots);  // each term's sum in the current chunk

  // Entries are all over the memory, so many are asked for before the first is used.
  constexpr Word kAhead = 64;
  const Word n_patches = tables.chunks[tables.n_chunks - 1].end;
  EntrySums sum{};
  for (Word first = 0; first < n_patches; first += kAhead) {
    const Patch* patches = tables.patches + first;
    const Word count = std::min(kAhead, n_patches - first);
    const Entry* entries[kAhead];
    for (Word i = 0; i < count; ++i) {
      PREFETCH(entries[i] = tables.entries + find_entry(tables, patches[i], row_keys));
    }
    for (Word i = 0; i < count; ++i) {
      sum = sum + EntrySums::from(entries[i]->lanes);
      const Word flushed = patches[i].flushed_lanes;
      for (int lane = 0; flushed >> lane; ++lane) {
        if (!(flushed >> lane & 1)) continue;
        const Word folded = tables.folded_slots[patches[i].slots[lane]];
        const float so_far = unfinished[folded] + sum[lane];
        const float finished = so_far * float(patches[i].last_flushes >> lane & 1);
        slots[folded * stride] += finished, unfinished[folded] = so_far - finished;
      }
      sum = sum * kept_lanes(flushed);
    }
  }
}
