// The memory behind a Tile, on a CPU.
#pragma once

#include <algorithm>
#include <memory>

#include "common/encode.h"
#include "common/tile.h"

class Workspace {
 public:
  Workspace(const Encoding& encoding, const Walk& walk)
      : encoding(encoding),
        keys(new StoredKeys[encoding.n_columns]),
        scratch(new Floats[walk.scratch_size]),
        agreeing(new RowSet[1 + 2 * walk.depth]),
        paused(new PausedStep[walk.depth]),
        awaits_second(new bool[walk.depth]) {}

  void load(const Rows& rows, Size first_row) {
    constexpr int kStep = std::min(kLanes, 8);  // as many searches as there are registers for
    const int n_rows = std::min<Size>(kLanes, rows.count - first_row);
    for (Word column = 0; column < encoding.n_columns; ++column) {
      PerRow<Word> encoded{};
      for (int i = 0; i < n_rows; i += kStep) {
        encode<kStep>(encoding, rows, first_row + i, column, encoded.at + i);
      }
      keys[column] = bit_cast<Words>(encoded) << splat(encoding.key_shift);
    }
  }

  Tile tile(Floats* sums) const {
    return {{keys.get()},    {sums},       {agreeing.get()},
            {scratch.get()}, paused.get(), {awaits_second.get()}};
  }

 private:
  const Encoding& encoding;
  std::unique_ptr<StoredKeys[]> keys;
  std::unique_ptr<Floats[]> scratch;
  std::unique_ptr<RowSet[]> agreeing;
  std::unique_ptr<PausedStep[]> paused;
  std::unique_ptr<bool[]> awaits_second;
};
