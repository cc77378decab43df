// A row and a background row, with the orders in which the row takes over their differences.
#pragma once

#include "common/arena.h"
#include "common/interleaved.h"
#include "common/random.h"
#include "methods/chains/records.h"

// A CPU's thread has all the orders, and each thread of a warp has one.
constexpr int kOwnOrders = kOrders / kTileThreads;
INLINE Word order_at(int own) { return thread_in_tile() + own; }

// A thread's orders, in parts of a SIMD register each.
constexpr int kOrderParts = kOwnOrders / kPartLanes;
INLINE Interleaved<WordPart> parts_at(Word* by_order) {
  return {reinterpret_cast<WordPart*>(by_order) + thread_in_tile()};
}
INLINE WordPart orders_in(int part) {
#if VECTOR_BYTES
  WordPart orders;
  EACH(lane, kPartLanes) orders[lane] = part * kPartLanes + lane;
  return orders;
#else
  return order_at(part);
#endif
}

// Both halves of a warp can work on the couples, one in each thread.
constexpr int kCoupleParts = kIsGpu ? 1 : kCouples / kPartLanes;

// Only the players in which the two rows differ get a place in the chain. A chain has one more
// state than places: state 0 is the background row, and the last state is the row.
class ChainPair {
 public:
  // `row_keys` lie kTileRows apart.
  INLINE ChainPair(const Chains& method, const Word* row_keys, Arena& arena)
      : method(method),
        keys(arena.take<Word>(method.n_columns)),
        differing(arena.take<Word>(n_words())),
        place_of(arena.take<Word>(method.n_players)),
        player_at(arena.take<Word>(method.n_players)) {
    for (Size column = thread_in_tile(); column < method.n_columns; column += kTileThreads) {
      keys[column] = row_keys[column * kTileRows];
    }
    wait_for_tile();
  }

  // The row's random numbers depend on its keys, so the errors of different rows average out.
  INLINE Size seed_of_row() const {
    Size seed = 0;
    for (Size column = thread_in_tile(); column < method.n_columns; column += kTileThreads) {
      seed += scramble(column << 32 | keys[column]);
    }
#ifdef __CUDACC__
    EACH(i, 5) seed += __shfl_xor_sync(~0u, seed, 1 << i);
#endif
    return scramble(seed + method.seed);
  }

  INLINE void meet(Word background_row) {
    others = method.background + Size(background_row) * method.n_columns;
    wait_for_tile();
    for (Word word = thread_in_tile(); word < n_words(); word += kTileThreads) differing[word] = 0;
    wait_for_tile();
    for (Word column = thread_in_tile(); column < method.n_columns; column += kTileThreads) {
      if (keys[column] != others[column]) mark(method.players[column]);
    }
    wait_for_tile();
    n_places = 0;
    for (Word word = 0; word < n_words(); ++word) {
      for (Word left = differing[word]; left; left &= left - 1, ++n_places) {
        const Word player = 32 * word + lowest_bit(left);
        if (thread_in_tile() == 0) place_of[player] = n_places, player_at[n_places] = player;
      }
    }
  }

  // Shuffles the places as Fisher and Yates do, once for each couple.
  INLINE void draw_orders(Size seed, Arena& arena) {
    times = arena.take<Word>(Size(n_places) * kOrders);
    constexpr int kOwnCouples = kIsGpu ? 1 : kCouples;
    if (thread_in_tile() < kCouples) {
      Random random[kOwnCouples];
      EACH(i, kOwnCouples) random[i] = {scramble(seed + order_at(i))};
      for (Word place = 0; place < n_places; ++place) {
        EACH(i, kOwnCouples) {
          Word& swapped = times_at(random[i].below(place + 1))[order_at(i)];
          times_at(place)[order_at(i)] = swapped;
          swapped = (place + 1) * kOrders + order_at(i);
        }
      }
      for (Word place = 0; place < n_places; ++place) {
        const auto own = parts_at(times_at(place)), reverse = parts_at(times_at(place) + kCouples);
        EACH(i, kCoupleParts)
          reverse[i] = n_states() * kOrders + kCouples + 2 * orders_in(i) - own[i];
      }
    }
    wait_for_tile();
  }

  INLINE Word n_states() const { return n_places + 1; }

  // By order, the first state in which the row gives the player at this place. A time is written
  // as that state times kOrders, plus the order, which is its index in any array by state and
  // order.
  INLINE Word* times_at(Word place) const { return times + Size(place) * kOrders; }
  INLINE Word place_of_split(const Test& test) const {
    return place_of[method.players[test.column]];
  }
  INLINE Word group_at(Word place) const { return method.groups[player_at[place]]; }

  INLINE Word side_of_row(const Test& test) const { return side_of(test, keys); }
  INLINE Word side_of_other(const Test& test) const { return side_of(test, others); }

  const Chains& method;
  Word n_places = 0;

 private:
  INLINE Word n_words() const { return (method.n_players + 31) / 32; }

  INLINE Word side_of(const Test& test, const Word* row) const {
    return !test.sends_first(method.walk.sets, method.walk.key_shift, row[test.column]);
  }

  INLINE void mark(Word player) {
#ifdef __CUDACC__
    atomicOr(differing + player / 32, 1u << player % 32);
#else
    differing[player / 32] |= 1u << player % 32;
#endif
  }

  Word* const keys;
  Word* const differing;  // a bit for each player
  Word* const place_of;   // by player, if it differs
  Word* const player_at;  // by place
  const Word* others = nullptr;
  Word* times = nullptr;
};

INLINE Word digit_of_leaf(const Chains& method, Word edge, Word digit) {
  if (!digit) return method.nodes[edge / 2].leaves[edge % 2];
  return method.later_digits[Size(edge) * (method.n_digits - 1) + digit - 1];
}

// How each digit of each register changes along the chains, as [plane][state][order]. State 0 holds
// the whole of its raw output.
struct Jumps {
  Word* first;
  Word n_states;

  INLINE Word* of(Word plane) const { return first + Size(plane) * n_states * kOrders; }
};
