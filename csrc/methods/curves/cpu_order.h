// Chooses which rows share a tile. A tile visits every leaf that any of its rows reaches, so rows
// that go the same way through the first trees take half the time of rows that are picked blindly.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/span.h"
#include "cpu/workspace.h"
#include "methods/curves/records.h"

// Writes a bit for each of the first splits that each of a tile's rows meets, tree after tree.
inline void record_turns(const Curves& method, const Tile& tile, Size* turns) {
  const WholeModel& model = method.model;
  Word at[kLanes] = {}, n_entered[kLanes] = {};
  for (Size step = 0; step < 8 * sizeof *turns; ++step) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!at[lane] && n_entered[lane] < model.n_trees) at[lane] = model.roots[n_entered[lane]++];
      const Node& node = model.nodes[at[lane]];
      const Word key = key_in_lane(tile.keys[node.test.column], lane);
      const bool side = !node.test.sends_first(method.walk.sets, method.walk.key_shift, key);
      turns[lane] = turns[lane] << 1 | side;
      at[lane] = node.next[side];
    }
  }
}

inline void order_by_turns(const Curves& method, const Encoding& encoding, const Rows& rows,
                           Span<Word> order) {
  order.require_size(rows.count);
  Workspace workspace(encoding, method.walk);
  std::vector<Size> turns(rows.count + kLanes);
  for (Size row = 0; row < rows.count; row += kLanes) {
    workspace.load(rows, row);
    record_turns(method, workspace.tile(nullptr), &turns[row]);
  }
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](Word a, Word b) { return turns[a] < turns[b]; });
}
