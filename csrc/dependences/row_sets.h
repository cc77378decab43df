// Takes a block of rows down a tree together, as sets of bits.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "common/lane_set.h"
#include "common/tile.h"
#include "cpu/background_keys.h"
#include "dependences/records.h"

using RowBits = Size;  // some of 64 neighbouring rows
inline constexpr Size kBitRows = 64, kMostWords = kMostDependenceRows / kBitRows;

// For each edge of a path, the rows that agree with it, and those that have strayed on few features
// so far. `Levels` is how many numbers of strays are followed, from none up.
template <int Levels>
class RowSets {
 public:
  struct Edge {
    RowBits agreeing[kMostWords];
    RowBits within[std::max(Levels, 1)][kMostWords];  // at most 0, 1, ... strays
  };

  RowSets(const Dependences& method, const BackgroundKeys<const Word>& keys, Size first_row = 0)
      : first_row(first_row),
        n_rows(std::min<Size>(keys.n_rows - first_row, kMostDependenceRows)),
        n_words((n_rows + kBitRows - 1) / kBitRows),
        walk{nullptr, method.sets, 0, method.key_shift, 0, 0},
        keys(keys),
        edges(1) {
    Edge& root = edges[0];
    std::fill_n(root.agreeing, n_words, ~RowBits(0));
    root.agreeing[n_words - 1] >>= n_words * kBitRows - n_rows;
    for (RowBits* within : root.within) std::copy_n(root.agreeing, n_words, within);
  }

  void start(const OrderedTree& tree) {
    edges.resize(std::max<Size>(edges.size(), 1 + 2 * Size(tree.depth)));
  }

  // Fills in the edges to the split's children.
  void pass(const Test test, const CountedSplit& split) {
    const Word* const column = keys.column(test.column).data + first_row;
    const Edge &above = edges[split.edge], &earlier = edges[test.earlier()];
    Edge* const children = &edges[split.first_edge()];
    for (Size word = 0, end = n_words; word < end; ++word) {
      const RowBits goes_first = sent_first(test, column + word * kBitRows);
      const RowBits on_path = earlier.agreeing[word];
      const RowBits sides[] = {on_path & goes_first, on_path & ~goes_first};
      EACH(side, 2) children[side].agreeing[word] = sides[side];
      RowBits fewer = 0;
      EACH(level, Levels) {
        const RowBits within = above.within[level][word];
        EACH(side, 2) children[side].within[level][word] = fewer | (within & ~sides[!side]);
        fewer = within;
      }
    }
  }

  // Counts the rows of a set, which rows_in(word) gives a word at a time.
  template <class RowsIn>
  INLINE Size count(RowsIn&& rows_in) const {
    Size total = 0;
    for (Size word = 0; word < n_words; ++word) total += count_bits(rows_in(word));
    return total;
  }

  // Lists the rows of such a set. They are listed in rounds of one from each word, since a loop
  // over one word's rows would end where no CPU can guess.
  template <class RowsIn>
  INLINE Span<const Short> list(RowsIn&& rows_in) {
    RowBits left[kMostWords + 1];
    Word starts[kMostWords + 1];
    Size n_left = 0, count = 0;
    for (Size word = 0, end = n_words; word < end; ++word) {
      starts[n_left] = Word(word * kBitRows);
      const RowBits bits = left[n_left] = rows_in(word);
      n_left += bits != 0;
    }
    while (const Size end = std::exchange(n_left, 0)) {
      for (Size i = 0; i < end; ++i) {
        const RowBits bits = left[i], others = bits & (bits - 1);
        const Word start = starts[i];
        listed[count++] = Short(start + lowest_bit(bits));
        left[n_left] = others, starts[n_left] = start;
        n_left += others != 0;
      }
    }
    return {listed, count};
  }

  const Edge& operator[](Word edge) const { return edges[edge]; }

  const Size first_row, n_rows, n_words;  // of the block

 private:
  INLINE RowBits sent_first(const Test& test, const Word* own_keys) const {
    RowBits rows = 0;
    EACH(i, int(kBitRows) / kLanes) {
      const Mask mask = passes(walk, test, load_lanes<Words>(own_keys + i * kLanes));
      rows |= RowBits(to_lanes(mask) >> !VECTOR_BYTES) << i * kLanes;  // scalars leave out bit 0
    }
    return rows;
  }

  const Walk walk;
  const BackgroundKeys<const Word>& keys;
  std::vector<Edge> edges;
  Short listed[kMostDependenceRows];
};
