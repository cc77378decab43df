// The background walk: exact interventional values from per-leaf summaries of the background.
//
// Mix a row with a background row, feature by feature. The mixture can reach a leaf only if no
// feature strays from the leaf's path in both rows. It then needs the row's value wherever the
// background row strays, which earns those features credit, and the background row's value
// wherever the row strays, which costs those features credit. The amount depends only on how
// many features there are of each kind. So all that matters about a row is its pattern of strays.
#pragma once

#include "common/forks.h"
#include "methods/background_walk/records.h"

// The tile's patterns at one leaf. The first 32 features stay in registers.
struct Patterns {
  Words first_word;
  Interleaved<Floats> spilled;

  INLINE Words word(Word index) const {
    return index ? bit_cast<Words>(spilled[index - 1]) : first_word;
  }
  INLINE Mask strays_at(Word position) const {
    return has_bit(word(position / 32), splat(position % 32));
  }
};

INLINE Word pattern_words(const Leaf& leaf) { return (leaf.n_features + 31) / 32; }

INLINE Words pattern_word(const BackgroundWalk& method, const Tile& tile, const Leaf& leaf,
                          Word index) {
  const Word* edges = method.path_edges + leaf.first_edge + 32 * index;
  const Word count = leaf.n_features - 32 * index < 32 ? leaf.n_features - 32 * index : 32;
  Words strays = splat(~0u >> (32 - count));
  for (Word i = 0; i < count; ++i) {
    strays = strays - zero_outside(tile.agreeing[edges[i]], splat(1u << i));
  }
  return strays;
}

// Calls visit(leaf, patterns) for each leaf of a chunk.
template <class Visitor>
INLINE void for_each_leaf(const BackgroundWalk& method, const Tile& tile, const Chunk& chunk,
                          Visitor&& visit) {
  for_each_leaf(method.walk, method.forks, tile, chunk, [&](Word index) {
    const Leaf leaf = method.leaves[index];
    const Patterns patterns{pattern_word(method, tile, leaf, 0), tile.scratch};
    for (Word word = 1; word < pattern_words(leaf); ++word) {
      patterns.spilled[word - 1] = bit_cast<Floats>(pattern_word(method, tile, leaf, word));
    }
    visit(leaf, patterns);
  });
}

// Works out a leaf's terms, per unit of leaf value, against each of the background's patterns.
// Patterns are nearly always one word long, which makes the innermost loop much shorter.
template <bool OneWord>
class LeafGame {
 public:
  INLINE LeafGame(const BackgroundWalk& method, const Leaf& leaf, const Patterns& patterns)
      : method(method), leaf(leaf), patterns(patterns) {
    for (Word i = 0; i < leaf.n_features; ++i) {
      n_strays = n_strays + select(patterns.strays_at(i), splat(1u), Words{});
    }
    one_strays = mass(kNone, kNone, 1);
    if (leaf.n_terms > leaf.n_features) both_stray = mass(kNone, kNone, 2);
  }

  // Calls visit(index among the leaf's terms, values) for each term.
  template <class Visitor>
  INLINE void for_each_term(Visitor&& visit) const {
    for (Word first = 0; first < leaf.n_features; first += kFeaturesAtOnce) {
      Floats gains[kFeaturesAtOnce] = {};
      add_gains(first, gains);
      EACH(i, kFeaturesAtOnce) {
        if (first + i >= leaf.n_features) break;
        visit(first + i, select(patterns.strays_at(first + i), -one_strays, gains[i]));
      }
    }
    for (Word i = leaf.n_features; i < leaf.n_terms; ++i) {
      visit(i, interaction(method.leaf_terms[leaf.first_term + i]));
    }
  }

 private:
  static constexpr Word kNone = ~0u;
  static constexpr int kFeaturesAtOnce = 4;  // as many as there are registers for

  // What the features from `first` on earn where the background strays, in one pass for them all.
  INLINE void add_gains(Word first, Floats* gains) const {
    for_each_group([&](Word background_strays, const Word* entry, const Word* end) {
      if (!background_strays) return;
      const Floats coalition = coalition_weight(background_strays - 1, 0);
      NO_UNROLL for (; entry < end; entry += 1 + n_words()) {
        const Word strays = entry[1 + (OneWord ? 0 : first / 32)] >> first % 32;
        const Floats amount = select(fits(entry + 1, kNone, kNone), coalition, Floats{});
        EACH(i, kFeaturesAtOnce) {
          const float weight = bit_cast<float>(entry[0] & -(strays >> i & 1));
          gains[i] = multiply_add(amount, splat(weight), gains[i]);
        }
      }
    });
  }

  INLINE Floats interaction(const LeafTerm& term) const {
    const Mask second_strays = patterns.strays_at(term.second);
    const Floats if_first_strays = select(second_strays, both_stray, -mass(term.second, kNone, 1));
    const Floats otherwise =
        select(second_strays, -mass(term.first, kNone, 1), mass(term.first, term.second, 0));
    return select(patterns.strays_at(term.first), if_first_strays, otherwise);
  }

  // The weight of the background rows that can mix with the row to reach the leaf, and that
  // stray at positions a and b. Those, and `own` of the row's strays, are the features being
  // credited, so they do not count toward the size of the coalition.
  INLINE Floats mass(Word a, Word b, Word own) const {
    const Word credited = (a != kNone) + (b != kNone);
    Floats total{};
    for_each_group([&](Word background_strays, const Word* entry, const Word* end) {
      if (background_strays < credited) return;
      Floats weight{};
      NO_UNROLL for (; entry < end; entry += 1 + n_words()) {
        weight = select(fits(entry + 1, a, b), weight + splat(bit_cast<float>(entry[0])), weight);
      }
      total = multiply_add(weight, coalition_weight(background_strays - credited, own), total);
    });
    return total;
  }

  // Calls visit(the strays in each of its patterns, first entry, end) for each group.
  template <class Visitor>
  INLINE void for_each_group(Visitor&& visit) const {
    const Word* next = method.groups + leaf.first_group;
    for (Word group = 0; group < leaf.n_groups; ++group) {
      const Word* const header = next;
      next += 2 + Size(header[1]) * (1 + n_words());
      visit(header[0], header + 2, next);
    }
  }

  // Whether a background's pattern strays at a and b, and nowhere else that the row does.
  INLINE Mask fits(const Word* background, Word a, Word b) const {
    const auto word_fits = [&](Word word) {
      const Words required = splat(bit_in_word(a, word) | bit_in_word(b, word));
      return ((patterns.word(word) | required) & splat(background[word])) == required;
    };
    Mask all = word_fits(0);
    for (Word word = 1; word < n_words(); ++word) all = all & word_fits(word);
    return all;
  }

  INLINE Word n_words() const { return OneWord ? 1 : pattern_words(leaf); }

  static INLINE Word bit_in_word(Word position, Word word) {
    return position / 32 == word ? 1u << position % 32 : 0;
  }

  INLINE Floats coalition_weight(Word size, Word own) const {
    const float* weights = method.coalition_weights + Size(size) * method.weights_per_row;
    return look_up(weights + 2 - own, leaf.n_features < 32 ? 5 : 32, n_strays);
  }

  const BackgroundWalk& method;
  const Leaf& leaf;
  const Patterns& patterns;
  Words n_strays{};
  Floats one_strays{}, both_stray{};
};

INLINE void walk_background(const BackgroundWalk& method, const Tile& tile, const Chunk& chunk) {
  for_each_leaf(method, tile, chunk, [&](const Leaf& leaf, const Patterns& patterns) {
    const LeafTerm* terms = method.leaf_terms + leaf.first_term;
    const auto credit = [&](Word i, const Floats& values) {
      tile.credit(terms[i].slot, splat(leaf.value) * values);
    };
    if (leaf.table != kNoTable) {
      const float* table = method.tables + leaf.table;
      for (Word i = 0; i < leaf.n_terms; ++i, table += 1 << leaf.n_features) {
        credit(i, look_up(table, leaf.n_features, patterns.first_word));
      }
    } else if (leaf.n_features <= 32) {
      LeafGame<true>(method, leaf, patterns).for_each_term(credit);
    } else {
      LeafGame<false>(method, leaf, patterns).for_each_term(credit);
    }
  });
}
