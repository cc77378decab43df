// The descent: exact interventional values, for one row and one background row at a time.
//
// A mixture of the two takes each feature from one of them. Where both rows go the same way, so
// does every mixture. Where they part on a feature for the first time, the descent forks: it lets
// the row give that feature, and afterwards the background row. So it sees only the few leaves that
// some mixture reaches. A leaf earns credit for the features that the row gives, and costs credit
// for the others, by amounts that depend only on how many there are of each. Leaves are therefore
// summed on the way back up, and each fork credits its feature once.
#pragma once

#include "common/tile.h"
#include "methods/descent/records.h"

// What some leaves are worth to a feature, or to two, by which of the rows gives each.
enum { kRow, kOther, kRowAndRow, kRowAndOther, kOtherAndOther };
template <bool Pairs>
constexpr int kKinds = Pairs ? kKindsWithPairs : kKindsAlone;
template <bool Pairs, class Number>
struct Worth {
  Number to[kKinds<Pairs>];
};

// The features that are being credited do not count toward the size of the coalition. So
// crediting(i, j) weighs a leaf without i of those that the row gives, and j of the others.
template <bool Pairs, class Crediting>
INLINE auto leaf_worth(Crediting crediting) -> Worth<Pairs, decltype(crediting(0, 0))> {
  if constexpr (Pairs) {
    return {{crediting(1, 0), crediting(0, 1), crediting(2, 0), crediting(1, 1), crediting(0, 2)}};
  } else {
    return {{crediting(1, 0), crediting(0, 1)}};
  }
}

// What a pair of rows has to do next. Each is a short function with no loop, so that an engine can
// keep many pairs going at once.
enum Move : Word { kAtSplit, kAtLeaf, kTurn, kJoin, kAtRoot, kDone };

// What the pairs of one row have in common.
struct DescentJob {
  const Descent& method;
  const Word* keys;  // the row's, kTileRows apart
  Chunk chunk;
};

template <bool Pairs>
class Descender {
 public:
  struct Fork {
    Word edge;  // that the background row takes, as twice its split plus its side
    Move on_return;
    Worth<Pairs, float> first;  // of the leaves where the row gives the feature
  };
  enum Giver : Word { kNeither, kTheRow, kTheOther };

  // `givers` is by place on the path, and `forks` has room for one more than that.
  INLINE void prepare(const Descent& method, Interleaved<Giver> own_givers,
                      Interleaved<Fork> forks) {
    givers = own_givers, latest = forks;
    for (Word place = 0; place < method.n_places; ++place) givers[place] = kNeither;
    latest[0].on_return = kAtRoot;
    weight_at = 2 * method.weights_per_row + 2;
  }

  // The pair's sum for a term goes to terms[term * kBackgroundTile].
  INLINE Move start(const DescentJob& job, Word background_row, float* own_terms) {
    other = background_row, terms = own_terms, tree = job.chunk.begin;
    return root(job);
  }

  INLINE Move root(const DescentJob& job) {
    if (tree == job.chunk.end) return kDone;
    at = job.method.roots[tree++];
    return kAtSplit;
  }

  INLINE Move split(const DescentJob& job) {
    const Descent& method = job.method;
    const LinkedSplit split = method.splits[at];
    const auto side_of = [&](Word key) -> Word {
      return !split.test.sends_first(method.walk.sets, method.walk.key_shift, key);
    };
    const Size column = split.test.column;
    const Word own = side_of(job.keys[column * kTileRows]);
    const Word others = side_of(method.background[column * method.padded_background + other]);
    const Word giver = givers[split.place];
    const Word forks = (own ^ others) & (giver == kNeither);
    // A CPU could not guess this branch. It writes the fork anyway, and then may not count it.
    if (forks || !kIsGpu) {
      latest[1].edge = 2 * at + others, latest[1].on_return = kTurn;
      givers[split.place] = Giver(giver + forks);
      latest = latest + forks, weight_at += forks;
    }
    return take(method, method.splits[at], giver == kTheOther ? others : own);
  }

  INLINE Move leaf(const DescentJob& job) {
    worth = leaf_worth<Pairs>([&](Word of_row, Word of_other) {
      const Word less = of_other * job.method.weights_per_row + of_row;
      return bit_cast<float>(at) * job.method.coalition_weights[weight_at - less];
    });
    return latest[0].on_return;
  }

  // The row's side of the latest fork is done, so the background row gives its feature now.
  INLINE Move turn(const DescentJob& job) {
    Fork& fork = latest[0];
    const LinkedSplit& split = job.method.splits[fork.edge / 2];
    fork.first = worth, fork.on_return = kJoin;
    givers[split.place] = kTheOther;
    weight_at += job.method.weights_per_row - 1;
    return take(job.method, split, fork.edge % 2);
  }

  // Both sides of the latest fork are done.
  INLINE Move join(const DescentJob& job) {
    const Descent& method = job.method;
    const Fork fork = latest[0];
    const Word index = fork.edge / 2;
    const auto earned = [&](int by_row, int by_other) {
      return fork.first.to[by_row] - worth.to[by_other];
    };
    credit(method.splits[index].test.column, earned(kRow, kOther));
    if constexpr (Pairs) {
      const float with_row = earned(kRowAndRow, kRowAndOther);
      const float with_other = -earned(kRowAndOther, kOtherAndOther);
      credit_partners(method, index, with_row, with_other);
    }
    EACH(kind, kKinds<Pairs>) worth.to[kind] += fork.first.to[kind];
    givers[method.splits[index].place] = kNeither;
    weight_at -= method.weights_per_row;
    latest = latest - 1;
    return latest[0].on_return;
  }

 private:
  INLINE Move take(const Descent& method, const LinkedSplit& split, Word side) {
    at = split.children[side];
    // A warp's threads are all at different splits, where prefetching makes a GPU far slower.
#ifndef __CUDACC__
    PREFETCH(method.splits + at * !split.is_leaf(side));
#endif
    return Move(kAtSplit + split.is_leaf(side));
  }

  // A pair of features is credited at the lower of their forks.
  INLINE void credit_partners(const Descent& method, Word split, float with_row, float with_other) {
    for (Word i = method.first_partners[split]; i < method.first_partners[split + 1]; ++i) {
      const PartnerAbove partner = method.partners[i];
      const Giver giver = givers[partner.place];
      if (kIsGpu && giver == kNeither) continue;
      credit(partner.slot, (giver == kTheRow) * with_row + (giver == kTheOther) * with_other);
    }
  }

  INLINE void credit(Word term, float amount) {
    add_without_waiting(terms[Size(term) * kBackgroundTile], amount);
  }

  Word other;      // the background row
  Word tree;       // the next
  Word at;         // a split, or the bits of a leaf's value
  Word weight_at;  // among the coalition weights, which counts the features from each row
  Worth<Pairs, float> worth;  // of the subtree that was finished last
  Interleaved<Giver> givers;
  Interleaved<Fork> latest;
  float* terms;
};

// The weights of the row's pairs with the background rows in one part, from `first_lane` on, for
// one of the row's blocks of weights.
INLINE FloatPart pair_weights(const Descent& method, const Rows& rows, Size row, Word block,
                              Word first_lane) {
  float weights[kPartLanes] = {};
  if (method.weights) {
    EACH(lane, kPartLanes) weights[lane] = method.weights[first_lane + lane];
    return bit_cast<FloatPart>(weights);
  }
  const long long first = method.first_weight + Size(block) * method.n_background + first_lane;
  const char* cell = rows.data + (long long)row * rows.row_stride + first * rows.column_stride;
  for (int lane = 0; lane < kPartLanes; ++lane, cell += rows.column_stride) {
    if (first_lane + lane >= method.n_background) break;
    weights[lane] = rows.is_double ? float(*reinterpret_cast<const double*>(cell))
                                   : *reinterpret_cast<const float*>(cell);
  }
  return bit_cast<FloatPart>(weights);
}

// Takes one row through a chunk of trees. Its sum for a slot goes to sums[slot * kTileRows].
//
// run_pairs(first, count) takes it through with some rows of the background, and adds to `terms`,
// which lie as [term][background row].
template <class RunPairs>
INLINE void descend(const Descent& method, Word chunk_index, const Rows& rows, Size row,
                    Interleaved<Floats> terms, float* sums, RunPairs run_pairs) {
  constexpr Word kTiles = kBackgroundTile / kTileRows;
  constexpr int kOwnParts = kTiles * kParts;
  const Word n_targets = method.n_targets;
  const Word n_terms = method.walk.chunks[chunk_index].n_slots / n_targets;
  for (Word first = 0; first < method.n_background; first += kBackgroundTile) {
    wait_for_tile();  // a thread clears some terms that another has just read
    for (Word i = 0; i < n_terms * kTiles; ++i) terms[i] = Floats{};
    const Word n_left = method.n_background - first;
    run_pairs(first, n_left < kBackgroundTile ? n_left : kBackgroundTile);

    for (Word target = 0; target < n_targets; ++target) {
      const Word block = method.chunk_outputs[chunk_index] * n_targets + target;
      FloatPart weights[kOwnParts];
      EACH(i, kOwnParts) {
        const Word first_lane = first + (i * kTileThreads + thread_in_tile()) * kPartLanes;
        weights[i] = pair_weights(method, rows, row, block, first_lane);
      }
      for (Word term = 0; term < n_terms; ++term) {
        const Interleaved<FloatPart> own = view_as<FloatPart>(terms) + term * kOwnParts;
        FloatPart weighed[kWarpParts] = {};
        EACH(i, kOwnParts) {
          weighed[i % kWarpParts] = multiply_add(weights[i], own[i], weighed[i % kWarpParts]);
        }
        const float total = sum_by_halves<kWarpThreads>(weighed);
        float& sum = sums[(Size(term) * n_targets + target) * kTileRows];
        if (thread_in_tile() == 0) sum = first ? sum + total : total;
      }
    }
  }
}
