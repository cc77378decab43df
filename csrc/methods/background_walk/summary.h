// Reduces a background to the per-leaf groups and tables that the background walk reads.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/background_keys.h"
#include "common/lane_set.h"
#include "methods/background_walk/walk.h"

// Takes all of the background's rows down the trees together, to tally one leaf at a time.
class BackgroundPath {
 public:
  BackgroundPath(const BackgroundWalk& method, const BackgroundKeys<const Word>& keys)
      : method(method),
        keys(keys),
        n_tiles((keys.n_rows + kLanes - 1) / kLanes),
        agreeing((1 + 2 * Size(method.walk.depth)) * n_tiles, all_if(true)) {}

  void pass(const Fork& fork) {
    const Word* const own = keys.column(fork.test.column).data;
    const LaneSet* const on_path = &agreeing[fork.test.earlier() * n_tiles];
    LaneSet* const edges = &agreeing[(1 + 2 * Size(fork.level)) * n_tiles];
    for (Size tile = 0; tile < n_tiles; ++tile) {
      const Words lanes = load_lanes<Words>(own + tile * kLanes);
      const LaneSet first = to_lanes(passes(method.walk, fork.test, lanes));
      edges[tile] = on_path[tile] & first;
      edges[n_tiles + tile] = on_path[tile] & ~first;
    }
  }

  // Gives each row's pattern at a leaf of the latest fork, as [word][row].
  void find_patterns(const Leaf& leaf, std::vector<Word>& patterns) const {
    const Word* const edges = method.path_edges + leaf.first_edge;
    patterns.resize(pattern_words(leaf) * keys.padded);
    for (Word first = 0; first < leaf.n_features; first += 32) {
      for (Size tile = 0; tile < n_tiles; ++tile) {
        Words strays{};
        for (Word i = first; i < std::min(first + 32, leaf.n_features); ++i) {
          const LaneSet straying = ~agreeing[edges[i] * n_tiles + tile];
          strays = strays | zero_outside(straying, splat(1u << i % 32));
        }
        memcpy(&patterns[first / 32 * keys.padded + tile * kLanes], &strays, sizeof strays);
      }
    }
  }

 private:
  const BackgroundWalk& method;
  const BackgroundKeys<const Word>& keys;
  const Size n_tiles;
  std::vector<LaneSet> agreeing;  // [edge][tile], as in a Tile
};

// Adds up the rows that have each pattern. `weights` is by row, or null if each counts once.
class Tally {
 public:
  Tally(const BackgroundKeys<const Word>& keys, const double* weights)
      : n_rows(keys.n_rows), stride(keys.padded), weights(weights) {
    while (Size(1) << slot_bits < 4 * n_rows) ++slot_bits;
    numbers.assign(Size(1) << slot_bits, kEmpty);
  }

  void count(const Leaf& leaf, const std::vector<Word>& patterns) {
    n_features = leaf.n_features, n_words = pattern_words(leaf);
    distinct.clear(), words.clear();
    if (n_features <= slot_bits) {
      count(patterns.data(), [&](Size row) { return patterns[row]; });
    } else {
      count(patterns.data(), [&](Size row) { return slot_of(&patterns[row]); });
    }
    for (const Distinct& each : distinct) numbers[each.slot] = kEmpty;
  }

  // Appends the leaf's groups, as Leaf describes them, and returns how many there are.
  Word write(std::vector<Word>& groups) {
    cursors.assign(n_features + 1, 0);
    for (const Distinct& each : distinct) ++cursors[each.strays];
    Word n_groups = 0;
    for (Word strays = 0; strays <= n_features; ++strays) {
      const Size size = cursors[strays];
      if (!size) continue;
      groups.insert(groups.end(), {strays, Word(size)});
      cursors[strays] = groups.size();
      groups.resize(groups.size() + size * (1 + n_words));
      ++n_groups;
    }
    for (const Distinct& each : distinct) {
      Size& at = cursors[each.strays];
      groups[at++] = bit_cast<Word>(float(each.weight));
      for (Word word = 0; word < n_words; ++word) groups[at++] = words[each.first_word + word];
    }
    return n_groups;
  }

 private:
  static constexpr Word kEmpty = ~0u;
  struct Distinct {
    Size first_word;
    Word slot, strays;
    double weight;
  };

  template <class SlotOf>
  void count(const Word* patterns, SlotOf slot_of_row) {
    for (Word row = 0; row < n_rows; ++row) {
      const Word slot = slot_of_row(row);
      if (numbers[slot] == kEmpty) {
        numbers[slot] = Word(distinct.size());
        distinct.push_back({words.size(), slot, 0, 0});
        for (Word word = 0; word < n_words; ++word) {
          distinct.back().strays += count_bits(words.emplace_back(patterns[word * stride + row]));
        }
      }
      distinct[numbers[slot]].weight += weights ? weights[row] : 1;
    }
  }

  // A pattern that is too long to be its own slot is hashed, to the first that is free or has it.
  Word slot_of(const Word* pattern) const {
    const auto is_in = [&](Size slot) {
      const Word* const known = &words[distinct[numbers[slot]].first_word];
      Word differing = 0;
      for (Word word = 0; word < n_words; ++word) differing |= pattern[word * stride] ^ known[word];
      return !differing;
    };
    Size hash = 0;
    for (Word word = 0; word < n_words; ++word) {
      hash = (hash ^ pattern[word * stride]) * 0x9e3779b97f4a7c15;
    }
    Size slot = hash >> (64 - slot_bits);
    while (numbers[slot] != kEmpty && !is_in(slot)) slot = (slot + 1) & (numbers.size() - 1);
    return Word(slot);
  }

  const Size n_rows, stride;
  const double* const weights;
  Word slot_bits = 14;        // which the cache holds
  std::vector<Word> numbers;  // by slot, a place in `distinct`

  // These are of the leaf at hand.
  Word n_features, n_words;
  std::vector<Distinct> distinct;
  std::vector<Word> words;
  std::vector<Size> cursors;  // by the number of strays
};

// Fills in a leaf's table by playing its game once for every possible pattern.
inline void tabulate(const BackgroundWalk& method, const Leaf& leaf, float* tables) {
  const Word n_patterns = 1u << leaf.n_features;
  for (Word first = 0; first < n_patterns; first += kLanes) {
    PerRow<Word> bits;
    std::iota(bits.at, bits.at + kLanes, first);
    const Patterns patterns{bit_cast<Words>(bits) & splat(n_patterns - 1), {}};
    LeafGame<true>(method, leaf, patterns).for_each_term([&](Word i, const Floats& values) {
      memcpy(tables + leaf.table + i * n_patterns + first, &values,
             sizeof(float) * std::min<Word>(kLanes, n_patterns));
    });
  }
}

// Returns the groups of one chunk's leaves, and fills in their tables and their place among
// those groups. Chunks can be summarized at the same time.
inline std::vector<Word> summarize_chunk(BackgroundWalk method, Span<const Word> all_keys,
                                         Size n_rows, Span<const double> weights, Word index) {
  require(index < method.walk.n_chunks, "no such chunk");
  if (weights.data) weights.require_size(n_rows);
  const Chunk& chunk = method.walk.chunks[index];
  const BackgroundKeys keys(all_keys, n_rows);
  BackgroundPath path(method, keys);
  Tally tally(keys, weights.data);
  std::vector<Word> patterns, groups;
  for (Word at = chunk.begin; at < chunk.end; ++at) {
    const Fork& fork = method.forks[at];
    path.pass(fork);
    for (Word i = fork.first_leaf; i < fork.end_leaf; ++i) {
      Leaf& leaf = const_cast<Leaf&>(method.leaves[i]);
      path.find_patterns(leaf, patterns);
      tally.count(leaf, patterns);
      leaf.first_group = Word(groups.size());
      leaf.n_groups = tally.write(groups);
      method.groups = groups.data();
      if (leaf.table != kNoTable) tabulate(method, leaf, const_cast<float*>(method.tables));
    }
  }
  return groups;
}
