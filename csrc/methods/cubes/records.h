// What _layout/_cubes.py lays out.
#pragma once

#include "model/records.h"

inline constexpr int kMostPlayers = 20;
inline constexpr int kMostLanePlayers = 5;  // a warp's lanes hold the coalitions of so many

// The weights of a coalition's worth. Each player loses it times `all`, and each member gains it
// times `members`. They are by lane, since a lane's number says which more players are in.
struct CoalitionWeights {
  double all[32], members[32];
};

// Likewise for a pair of players, as [none, one or both of them][lane]. The pair's interaction
// gains the worth once, once for each of its players in the coalition, and once if both are.
struct PairWeights {
  double by_members[96];
};

// A chunk is a run of background rows. Its slots lie as [result][term]. The terms are the players,
// and then any pairs, in the order (0, 1), (0, 2), (1, 2), (0, 3) and so on.
struct Cubes {
  Walk walk;
  WholeModel model;
  const Word* players;  // by key column
  Word n_columns, n_players, n_terms;
  Word slice_players;  // the most that the cells of a slice stand for: see slice.h
  const CoalitionWeights* coalition_weights;  // [players in the game][members outside the lanes]
  const PairWeights* pair_weights;            // likewise, or null if there are no pairs

  const Word* background;  // keys, as [column][row], padded to whole tiles
  Word padded_background;
  const double* weights;  // of its rows
  Word first_pick;        // if not 0, the column from which on each row brings a Pick
};
