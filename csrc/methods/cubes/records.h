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

// A chunk is a run of background rows. Its slots lie as [result][player].
struct Cubes {
  Walk walk;
  WholeModel model;
  const Word* players;  // by key column
  Word n_columns, n_players;
  const CoalitionWeights* coalition_weights;  // [players in the game][members outside the lanes]

  const Word* background;  // keys, as [column][row], padded to whole tiles
  Word padded_background;
  const double* weights;  // of its rows
  Word first_pick;        // if not 0, the column from which on each row brings a Pick
};
