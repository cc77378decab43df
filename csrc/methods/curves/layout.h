// Works out where the points of a grid go at each split.
#pragma once

#include "common/span.h"
#include "methods/curves/records.h"

// `keys` are the points', as [key column][kMostGridPoints].
inline void send_points(const Walk& walk, Span<const Node> nodes, Span<const Byte> is_varied,
                        Span<const Word> keys, Word n_points, Span<PointSet> go_first) {
  keys.require_size(is_varied.size * kMostGridPoints);
  go_first.require_size(nodes.size);
  for (Size at = 0; at < nodes.size; ++at) {
    const Test test = nodes[at].test;
    if (!is_varied.slice(test.column, test.column + 1)[0]) continue;
    const Span<const Word> own = keys.slice(test.column * Size(kMostGridPoints), keys.size);
    PointSet set{};
    for (Word point = 0; point < n_points; ++point) {
      const Size passes = test.sends_first(walk.sets, walk.key_shift, own[point]);
      (point < 64 ? set.low : set.high) |= passes << point % 64;
    }
    go_first[at] = set;
  }
}
