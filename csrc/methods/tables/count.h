// Counts a background's rows into the patches' entries. Finding a row's entry is itself a lookup.
#pragma once

#include "common/parallel.h"
#include "common/span.h"
#include "methods/tables/cpu.h"

// Adds to counts[e] the block's rows that fall in entry e of the patch. Each counts once, or by
// its weight.
inline void count_block(const LookupTables& tables, const Patch& patch, const KeyBlock& keys,
                        const double* weights, double* counts) {
  Offsets offsets;
  keys.find_entries(tables, patch, offsets);
  const auto entry_of = [&](int row) { return offsets.of_row[row] / Offsets::kPerEntry; };
  double* const own = counts + patch.first_entry;
  if (weights) {
    for (int row = 0; row < keys.n_rows; ++row) own[entry_of(row)] += weights[row];
    return;
  }
  Word tally[kMostEntries] = {};  // integers add up several times as fast
  for (int row = 0; row < keys.n_rows; ++row) ++tally[entry_of(row)];
  const Word n_entries = (&patch)[1].first_entry - patch.first_entry;
  for (Word entry = 0; entry < n_entries; ++entry) own[entry] += tally[entry];
}

// Each entry takes its rows in order, so its count does not depend on the number of threads.
inline void count_rows(const LookupTables& tables, const Encoding& encoding, const Rows& rows,
                       const double* weights, Span<double> counts, int n_threads) {
  const Word n_patches = tables.chunks[tables.n_chunks - 1].end;
  counts.require_size(tables.patches[n_patches].first_entry);
  std::vector<KeyBlock> blocks;
  const auto rows_in = [&](Size block) {
    return int(std::min<Size>(kMostBlockRows, rows.count - block * kMostBlockRows));
  };
  while (blocks.size() * kMostBlockRows < rows.count) {
    blocks.emplace_back(encoding, padded(rows_in(blocks.size())));
  }
  in_parallel(blocks.size(), n_threads, [&](Size block) {
    blocks[block].load(rows, block * kMostBlockRows, rows_in(block));
  });
  const auto count = [&](Size begin, Size end) {
    for (Size block = 0; block < blocks.size(); ++block) {
      const double* own_weights = weights ? weights + block * kMostBlockRows : nullptr;
      for (Size patch = begin; patch < end; ++patch) {
        count_block(tables, tables.patches[patch], blocks[block], own_weights, counts.data);
      }
    }
  };
  constexpr Size kRowsPerNode = 8;  // that take as long as visiting a node does
  in_parallel_runs(
      n_patches, n_threads, [&](Size) { return (kMostEntries + rows.count) / kRowsPerNode; },
      count);
}
