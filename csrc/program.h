// The records that Python lays out and the engines read. _layout/_records.py mirrors them.
#pragma once

#include "lanes.h"

// ---- From input values to keys ----

// One way of reading one feature. A value's key is the number of edges below it, and a missing
// value's key is one more than any other.
struct KeyColumn {
  double gap_low, gap_high;  // values in this range count as missing, as NaN does
  Word first_edge, n_edges;
  Word feature;   // its column in a whole table
  Word position;  // its column in a table of the used features alone
};

// A block of input values, in any memory order.
struct Rows {
  const char* data;
  long long row_stride, column_stride;  // in bytes
  Size count;
  Word is_double, only_used_features;
};

// ---- Trees ----

// The question that a split asks of a row. Trees are stored in pre-order, and the edge from a
// split at some level to its first or second child is numbered 1 + 2 level + (0 or 1).
struct alignas(16) Test {
  Word column;  // the key column, which is also the slot that sums the feature's credit
  Word shape;
  // A row goes first if key - low < span, in wrapping arithmetic, which covers either side of a
  // threshold with or without the missing key. A categorical split has a bit set of `span` words
  // instead: `low` itself if one is enough, else the words from sets[low].
  Word low, span;

  // Of the subtree, up to 15. At height 1 both children are leaves.
  INLINE Word height() const { return shape & 15; }
  INLINE bool first_is_leaf() const { return shape & 16; }
  INLINE bool second_is_leaf() const { return shape & 32; }
  INLINE bool has_leaf() const { return shape & (16 | 32); }
  INLINE bool is_categorical() const { return shape & 64; }
  // The nearest edge above on the same feature, or 0.
  INLINE Word earlier() const { return shape >> 7; }
};

// Consecutive trees that share slots. Chunks depend on the model alone, and their sums are
// added in order, so a row's result does not depend on how the work was divided.
struct Chunk {
  Word begin, end;  // passes, or forks
  Word first_slot, n_slots;
};

// ---- The path-dependent walk ----

template <int Width>
struct Split {
  Test test;
  float share;          // the first child's share of the cover, at most 1/2
  float earlier_share;  // the product of the shares taken above on the same feature
  float first[Width], second[Width];  // leaf values
};

struct Point {
  float t, weight;
  float stray_pull;  // -1 / (1 - t)
};

// One walk of one tree, over some of its quadrature points.
struct Pass {
  Word first_split, end_split;
  Word first_partner, end_partner;
  Word first_point;
};

// Another feature on the path to a split. Each split's partners, in post-order, end with slot 0.
struct Partner {
  Word slot;
  Word edge;    // the last edge on that feature
  float share;  // the product of the shares taken on that feature
};

// ---- The background walk ----

struct Fork {
  Test test;
  Word level;
  Word first_leaf, end_leaf;  // its children that are leaves
  Word unused;
};

// A leaf's path has n_features distinct features. A row's pattern has a bit for each of them,
// set if the row strays from the path at any split on that feature.
struct alignas(16) Leaf {
  float value;
  Word first_edge, n_features;  // in path_edges: the last edge on each feature
  Word first_term, n_terms;
  // The background's patterns, in groups with equally many bits set. A group is that number,
  // its size, and then for each pattern a weight and its words.
  Word first_group, n_groups;
  Word table;  // where every term's value for every pattern starts, or kNoTable
};
constexpr Word kNoTable = ~0u;

// One feature's credit (first == second) or one pair's, by position on the path.
struct LeafTerm {
  Word slot, first, second;
};

// ---- From slots to output columns ----

struct Addend {
  Word slot;
  float factor;
};

struct Program {
  const KeyColumn* key_columns;
  const double* edges;
  const Word* sets;
  const Chunk* chunks;

  const Pass* passes;
  const void* splits;  // Split<width>
  const Point* points;
  const Partner* partners;

  const Fork* forks;
  const Leaf* leaves;
  const Word* path_edges;
  const LeafTerm* leaf_terms;
  const Word* groups;
  const float* tables;
  const float* coalition_weights;  // [background's strays][row's strays + 2]
  const float* background_logits;

  const Size* column_starts;  // in addends
  const Addend* addends;
  const double* column_scales;  // undo the scaling that keeps leaves within float32's range

  Word n_key_columns, n_chunks, n_slots, n_columns;
  Word key_shift;  // keys sit in the high bits of a word
  Word depth;
  Word scratch_size;  // in Floats
  Word n_points, width, has_pairs;  // per pass; no points means the background walk
  Word weights_per_row;             // of coalition_weights
  Word n_logits;  // if not 0, the last key column holds the bits of each row's logit
};
