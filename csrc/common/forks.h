// The part that the walks of leaves share: the splits only note which rows agree with each edge.
#pragma once

#include "common/stream.h"

// Calls visit(index) for each leaf of a chunk, while tile.agreeing holds the leaf's path.
template <class Visitor>
INLINE void for_each_leaf(const Walk& walk, const Fork* records, const Tile& tile,
                          const Chunk& chunk, Visitor&& visit) {
  Stream<Fork, Fork> forks;
  forks.open(records, chunk.begin, chunk.end);
  while (forks.position() < chunk.end) {
    forks.reserve(1, [](const Fork& fork) { return fork; });
    const Fork fork = forks.pop();
    tile.remember(tile.decide(walk, fork.test), fork.level);
    for (Word index = fork.first_leaf; index < fork.end_leaf; ++index) visit(index);
  }
}
