// The descent on a CPU.
#pragma once

#include <algorithm>
#include <memory>

#include "common/span.h"
#include "methods/descent/cpu_lanes.h"
#include "methods/descent/cpu_queues.h"

// Takes each of a tile's rows in turn through a chunk, whose splits are then still in the cache.
template <class Runner>
void descend_tile_with(const Descent& method, Span<const Chunk> chunks, const Tile& tile,
                       const Rows& rows, Size first_row) {
  const auto runner = std::make_unique<Runner>(method);
  const std::unique_ptr<Floats[]> terms(
      new Floats[Size(method.walk.scratch_size) * (kBackgroundTile / kLanes)]);
  for (const Chunk& chunk : chunks) {
    const Word index = Word(&chunk - method.walk.chunks);
    Floats* const sums = &tile.sums[chunk.first_slot];
    std::fill_n(sums, chunk.n_slots, Floats{});
    for (int lane = 0; lane < kLanes && first_row + lane < rows.count; ++lane) {
      const DescentJob job{method, reinterpret_cast<Word*>(tile.keys.first) + lane, chunk};
      descend(method, index, rows, first_row + lane, {terms.get()},
              reinterpret_cast<float*>(sums) + lane, [&](Word first, Word count) {
                runner->run(job, first, count, reinterpret_cast<float*>(terms.get()));
              });
    }
  }
}

template <bool Pairs>
void descend_tile(const Descent& method, Span<const Chunk> chunks, const Tile& tile,
                  const Rows& rows, Size first_row) {
  const auto run = method.walk.depth <= kMostLaneDepth ? descend_tile_with<DescentLanes<Pairs>>
                                                       : descend_tile_with<DescentQueues<Pairs>>;
  run(method, chunks, tile, rows, first_row);
}
