// The records that Python lays out and the engines read.
//
// _machine/_native.py makes its NumPy types by reading the structs and the constants of every
// records.h, so these files keep to plain declarations, with any function on one line or outside.
// A constant that Python reads is a plain number, and a list of them is a macro.
#pragma once

#include "common/lanes.h"

#ifndef HAS_CATEGORIES  // a kernel is compiled for one model, which may have none
#define HAS_CATEGORIES true
#endif

inline constexpr int kWarpThreads = 32;

// ---- From input values to keys ----

// A block of input values, in any memory order.
struct Rows {
  const char* data;
  long long row_stride, column_stride;  // in bytes
  Size count;
  Word is_double, only_used_features;
  // Or, on a GPU, a CSR matrix with sorted columns, and then `data` holds its stored values.
  const Word* row_starts;  // of which the first is the start of `data` and of `columns`
  const Word* columns;
  double absent;
};

// One way of reading one feature. A value's key is the number of thresholds below it.
struct KeyColumn {
  double gap_low, gap_high;  // values in this range count as missing, as NaN does
  Word first_threshold, n_thresholds;
  Word missing_key;  // one that every split treats as it does a gap, or else one more than any
  Word feature;      // its column in a whole table
  Word position;     // its column in a table of the used features alone
  Word player;       // who gets the credit for its splits
};

struct Encoding {
  const KeyColumn* columns;
  const double* thresholds;
  Word n_columns;
  Word key_shift;  // the walks keep keys in the high bits of a word
};

inline constexpr int kBackgroundTile = 128;  // a multiple of every engine's tile

// ---- What the walks share ----

// The parts of a Test's shape.
inline constexpr Word kMostHeight = 15, kFirstIsLeaf = 16, kSecondIsLeaf = 32, kIsCategorical = 64;
inline constexpr Word kEarlierShift = 7;

// The question that a split asks of a row. Trees are stored in pre-order, and the edge from a
// split at some level to its first or second child is numbered 1 + 2 level + (0 or 1).
struct alignas(16) Test {
  Word column;  // the key column, which is also the slot that sums the feature's credit
  Word shape;
  // A row goes first if key - low < span, in wrapping arithmetic, which covers either side of a
  // threshold with or without the missing key. A categorical split has a bit set of `span` words
  // instead: `low` itself if one is enough, else the words from sets[low].
  Word low, span;

  // Of the subtree, up to kMostHeight. At height 1 both children are leaves.
  INLINE Word height() const { return shape & kMostHeight; }
  INLINE bool first_is_leaf() const { return shape & kFirstIsLeaf; }
  INLINE bool second_is_leaf() const { return shape & kSecondIsLeaf; }
  INLINE bool has_leaf() const { return shape & (kFirstIsLeaf | kSecondIsLeaf); }
  INLINE bool is_categorical() const { return HAS_CATEGORIES && shape & kIsCategorical; }
  // The nearest edge above on the same feature, or 0.
  INLINE Word earlier() const { return shape >> kEarlierShift; }
  INLINE bool sends_first(const Word* sets, Word key_shift, Word key) const;
};

// For one row. common/tile.h has the same for lanes.
INLINE bool Test::sends_first(const Word* sets, Word key_shift, Word key) const {
  if (!is_categorical()) return key - low < span;
  const Word rank = key >> key_shift;
  return (span == 1 ? low : sets[low + rank / 32]) >> rank % 32 & 1;
}

// A split of a walk that does its work at the leaves.
struct Fork {
  Test test;
  Word level;
  Word first_leaf, end_leaf;  // its children that are leaves
};

// Consecutive work that shares slots. Chunks depend on the model alone, and their sums are
// added in order, so a row's result does not depend on how the work was divided.
struct Chunk {
  Word begin, end;  // passes, forks or patches
  Word first_slot, n_slots;
};

struct Walk {
  const Chunk* chunks;
  const Word* sets;
  Word n_chunks, key_shift, depth;
  Word scratch_size;  // in Floats
};

inline constexpr int kWindow = 32;  // the records that a Stream holds at a time

inline constexpr int kLookUpPadding = 32;  // the entries that look_up may read past a table's end

// The unit in which an Arena hands out memory.
struct alignas(128) ArenaLine {
  Word words[32];
};

// Room for any walk's step.
struct alignas(32) PausedStep {
  Word words[24];
};

// ---- From slots to output columns ----

// A factor of zero joins the slot to the next addend's: their sum gets that addend's factor.
struct Addend {
  Word slot;
  float factor;
};

struct Assembly {
  const Size* column_starts;  // in addends
  const Addend* addends;
  const double* column_scales;  // undo the scaling that keeps leaves within float32's range
  Word n_slots, n_columns;
};
