// Chains on a CPU.
#pragma once

#include <algorithm>
#include <memory>

#include "common/span.h"
#include "common/tile.h"
#include "methods/chains/chain.h"

#if VECTOR_BYTES
#include "methods/chains/cpu_forks.h"
using JumpWalk = JumpsByFork;
#else
#include "methods/chains/walk.h"
using JumpWalk = JumpsByLeaf;
#endif

inline void play_tile(const Chains& shared_method, Span<const Chunk> chunks, const Tile& tile,
                      const Rows& rows, Size first_row) {
  const Chains method = shared_method;  // a local, which no store can alias
  const std::unique_ptr<ArenaLine[]> memory(new ArenaLine[method.memory_bytes / sizeof(ArenaLine)]);
  Arena arena{memory.get()};
  JumpWalk walk(method, arena);
  for (const Chunk& chunk : chunks) {
    Floats* const sums = &tile.sums[chunk.first_slot];
    std::fill_n(sums, chunk.n_slots, Floats{});
    for (int lane = 0; lane < kLanes && first_row + lane < rows.count; ++lane) {
      play_chains(method, chunk, rows, first_row + lane,
                  reinterpret_cast<Word*>(tile.keys.first) + lane, walk, arena,
                  reinterpret_cast<float*>(sums) + lane);
    }
  }
}
