// What _layout/_chains.py lays out.
#pragma once

#include "model/records.h"

// The orders that share one descent of a pair of rows. Each is coupled with its own reverse.
inline constexpr int kOrders = 32, kCouples = 16;

// What the slots add up over a row's draws. A draw's value is its mean over the orders, times the
// weight of its background row.
inline constexpr int kValueSum = 0;
inline constexpr int kVarianceSum = 1;  // of that mean, going by how the couples differ
// These two are wanted only if some of the background may stay undrawn.
inline constexpr int kSquareSum = 2;
inline constexpr int kProductSum = 3;  // of the value and the total of all the draw's values

// A split of the model, in half of a cache line. An edge is twice a node's index, plus a side.
struct ChainNode {
  Test test;
  Word next[2];    // or 0 at a leaf
  Word leaves[2];  // their first digits
};

// A draw is one background row with new orders. Each row of the input brings a run of draws, and a
// chunk is a part of that run. A chunk's slots lie as [sum][result][group].
struct Chains {
  Walk walk;
  WholeModel model;     // without its nodes
  const Word* players;  // by key column
  const Word* groups;   // by player. A group's players have consecutive numbers.
  Word n_columns, n_players, n_groups, n_sums, has_categories;

  // The leaves are written as signed digits, each with a unit. Sums of digits are exact, so the
  // engines may add them in any order, and a player that changes no leaf gets exactly zero.
  const ChainNode* nodes;
  const Word* later_digits;  // [edge][digit - 1]
  const double* units;       // [register][digit]
  Word n_digits;

  const Word* background;  // keys, as [row][column], with the rows in random order
  const float* weights;    // of those rows
  Word n_background;

  Size seed;
  Word is_banzhaf;
  // Whether to take the rescaled jump off each height. The caller then adds the exact rescaled
  // values to the results. The model must have one register.
  Word is_beyond_rescaled;
  Word first_draw;    // a column of the input. The next has how many draws the row gets.
  Word first_pick;    // if not 0, the column from which on each row brings a Pick
  Size memory_bytes;  // the most that a row takes from its Arena
};
