// Cubes on a CPU.
#pragma once

#include <algorithm>
#include <memory>

#include "common/span.h"
#include "common/tile.h"
#include "methods/cubes/cube.h"

inline void play_tile(const Cubes& shared_method, Span<const Chunk> chunks, const Tile& tile,
                      const Rows& rows, Size first_row) {
  const Cubes method = shared_method;  // a local, which no store can alias
  // Each face goes through the trees again, so it is as large as the cache allows.
  constexpr Size kFaceBytes = 1 << 19;
  const Size n_registers = method.model.n_registers, cell_bytes = n_registers * sizeof(Doubles);
  Word cell_players = method.slice_players;
  while (cell_players < method.n_players && cell_bytes << cell_players < kFaceBytes) ++cell_players;
  const std::unique_ptr<Floats[]> cells(new Floats[n_registers << cell_players]);
  const std::unique_ptr<Floats[]> totals(new Floats[Size(method.walk.scratch_size) * kSumsPerSlot]);
  const CubeMemory memory{{reinterpret_cast<Doubles*>(cells.get())},
                          cell_players,
                          {reinterpret_cast<Doubles*>(totals.get())}};
  for (const Chunk& chunk : chunks) {
    Floats* const sums = &tile.sums[chunk.first_slot];
    std::fill_n(sums, chunk.n_slots, Floats{});
    for (int lane = 0; lane < kLanes && first_row + lane < rows.count; ++lane) {
      play_cubes(method, chunk, rows, first_row + lane,
                 reinterpret_cast<Word*>(tile.keys.first) + lane, memory,
                 reinterpret_cast<float*>(sums) + lane);
    }
  }
}
