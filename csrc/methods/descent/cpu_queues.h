// The descent of large trees on a CPU.
//
// A pair's next move is too hard to guess, and depends on a chain of loads. So a tile of pairs wait
// in a queue for each kind of move, and each queue is worked off in a loop that has no branch.
#pragma once

#include <memory>

#include "methods/descent/descent.h"

template <bool Pairs>
class DescentQueues {
  using Pair = Descender<Pairs>;

 public:
  explicit DescentQueues(const Descent& method)
      : givers(new typename Pair::Giver[kBackgroundTile * Size(method.n_places)]),
        forks(new typename Pair::Fork[kBackgroundTile * Size(method.n_places + 2)]) {
    for (Size i = 0; i < kBackgroundTile; ++i) {
      pairs[i].prepare(method, {&givers[i * method.n_places]}, {&forks[i * (method.n_places + 2)]});
    }
  }

  void run(const DescentJob& shared_job, Word first, Word count, float* terms) {
    const Descent method = shared_job.method;  // locals, which no store can alias
    const DescentJob job{method, shared_job.keys, shared_job.chunk};
    Size sizes[kDone] = {count};
    for (Word i = 0; i < count; ++i) {
      pairs[i].start(job, first + i, terms + i);
      queues[kAtSplit][i] = &pairs[i];
    }
    while (sizes[kAtSplit] | sizes[kAtLeaf] | sizes[kJoin]) {
      work_off<&Pair::split, kAtSplit, kAtSplit, kAtLeaf>(job, sizes);
      work_off<&Pair::split, kAtSplit, kAtSplit, kAtLeaf>(job, sizes);
      work_off<&Pair::leaf, kAtLeaf, kTurn, kJoin, kAtRoot>(job, sizes);
      work_off<&Pair::join, kJoin, kTurn, kJoin, kAtRoot>(job, sizes);
      work_off<&Pair::turn, kTurn, kAtSplit, kAtLeaf>(job, sizes);
      work_off<&Pair::root, kAtRoot, kAtSplit>(job, sizes);
    }
  }

 private:
  // Each pair in the queue `From` makes its move, and joins the one of `To` that comes next.
  template <Move (Pair::*Make)(const DescentJob&), Move From, Move... To>
  INLINE void work_off(const DescentJob& job, Size* sizes) {
    const Size count = sizes[From];
    sizes[From] = 0;
    for (Size i = 0; i < count; ++i) {
      Pair* const pair = queues[From][i];
      const Move next = (pair->*Make)(job);
      ((queues[To][sizes[To]] = pair, sizes[To] += next == To), ...);
    }
  }

  Pair pairs[kBackgroundTile];
  Pair* queues[kDone][kBackgroundTile + 1];
  const std::unique_ptr<typename Pair::Giver[]> givers;
  const std::unique_ptr<typename Pair::Fork[]> forks;
};
