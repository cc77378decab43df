// Looks up CatBoost's target statistics, which _inputs/_statistics.py describes.
#pragma once

#include <algorithm>
#include <vector>

#include "host/records.h"

constexpr int kStatisticsRows = 256;  // that share a pass through a projection's tables

inline Size element_of(const Element& element, double cell) {
  if (element.kind == kLabel) return Size((long long)cell);
  if (element.kind == kHasLabel) return cell == element.value;
  return float(cell) > element.value || (element.kind == kIsAboveOrMissing && cell != cell);
}

// For `count` rows. Both `inputs` and `ranks` have `stride` numbers from one column to the next.
inline void find_ranks(const StatisticsIndex& index, const double* inputs, Size stride, int count,
                       float* ranks) {
  std::vector<Size> elements(Size(index.n_elements) * count);
  for (Word e = 0; e < index.n_elements; ++e) {
    const Element element = index.elements[e];
    for (int row = 0; row < count; ++row) {
      const double cell = inputs[element.input * stride + row];
      elements[Size(e) * count + row] = kKeyFactor * element_of(element, cell);
    }
  }
  for (Word p = 0; p < index.n_projections; ++p) {
    const Projection projection = index.projections[p];
    Size keys[kStatisticsRows], places[kStatisticsRows];
    std::fill_n(keys, count, 0);
    for (Word member = projection.first_member; member < projection.end_member; ++member) {
      const Size* own = &elements[Size(index.members[member]) * count];
      for (int row = 0; row < count; ++row) keys[row] = kKeyFactor * (keys[row] + own[row]);
    }
    for (int row = 0; row < count; ++row) {
      Size place = index.directory[projection.first_slot + (keys[row] >> projection.shift)];
      place += index.keys[place] < keys[row];  // without a branch, as it is often so
      while (index.keys[place] < keys[row]) ++place;
      places[row] = index.keys[place] == keys[row] ? place : projection.last_key;
    }
    for (Word s = projection.first_statistic; s < projection.end_statistic; ++s) {
      const Size offset = index.rank_offsets[s];
      float* own = ranks + s * stride;
      for (int row = 0; row < count; ++row) own[row] = index.ranks[offset + places[row]];
    }
  }
}
