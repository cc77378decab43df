// Chains: estimates of the Shapley values of a link's own output, for any number of players.
//
// Take a background row, and let the explained row give one player after another, in a random
// order. The raw outputs jump along that chain of mixtures, and the link turns each jump into a
// height. A chain's heights add up to the difference of the two rows' outputs, and a player's mean
// height over all orders is its Shapley value. The lanes hold kOrders orders, which share one
// descent of the pair through the trees.
#pragma once

#include "methods/chains/couples.h"
#include "model/link.h"

// A state of all the chains fills this many of the link's cells.
constexpr int kStateCells = kOwnOrders / kDoubleLanes;

class Chain {
 public:
  INLINE Chain(const ChainPair& pair, Arena& arena)
      : pair(pair),
        method(pair.method),
        model(method.model),
        jumps{arena.take<Word>(Size(n_planes()) * pair.n_states() * kOrders), pair.n_states()},
        cells{arena.take<Doubles>(2 * kOrders / kDoubleLanes * model.n_registers) +
              thread_in_tile()},
        banzhaf_weights(arena.take<float>(method.is_banzhaf * pair.n_states())) {}

  // Adds the draw to sums[slot * kTileRows].
  template <class JumpWalk>
  INLINE void play(JumpWalk& walk, const Pick& pick, float weight, float* sums) const {
    const Interleaved<WordPart> all = parts_at(jumps.first);
    for (Word i = 0, end = n_planes() * pair.n_states() * kOrderParts; i < end; ++i)
      all[i] = WordPart{};
    walk.find_jumps(pair, jumps);
    add_up_jumps();
    find_heights(pick);
    if (method.is_banzhaf) weigh_for_banzhaf();
    wait_for_tile();
    for (Word result = 0; result < model.n_results; ++result) credit(result, weight, sums);
  }

 private:
  INLINE Word n_planes() const { return model.n_registers * method.n_digits; }
  // The states take turns in two sets of cells.
  INLINE Interleaved<Doubles> cells_of(Word state) const {
    return cells + state % 2 * kStateCells * model.n_registers;
  }
  // A result's heights take the place of one plane's jumps, as [state][order].
  INLINE float* heights_of(Word result) const { return reinterpret_cast<float*>(jumps.of(result)); }

  INLINE void add_up_jumps() const {
    for (Word plane = 0; plane < n_planes(); ++plane) {
      WordPart sums[kOrderParts] = {};
      Interleaved<WordPart> own = parts_at(jumps.of(plane));
      for (Word left = pair.n_states(); left; --left, own = own + kOrderParts) {
        EACH(i, kOrderParts) own[i] = sums[i] += own[i];
      }
    }
  }

  // One register's raw outputs in a state.
  INLINE void read_raw(Word target, Word state, Doubles (&raw)[kStateCells]) const {
    EACH(i, kStateCells) raw[i] = Doubles{};
    for (Word plane = target * method.n_digits; plane < (target + 1) * method.n_digits; ++plane) {
      const Word* const digits = jumps.of(plane) + Size(state) * kOrders + thread_in_tile();
      const double unit = method.units[plane];
      EACH(i, kStateCells) raw[i] += load_signed(digits + i * kDoubleLanes) * unit;
    }
    const double base = model.bases[target];
    EACH(i, kStateCells) raw[i] += base;
  }

  // The slope of the link from the first state to the last, by which rescaling multiplies a jump.
  INLINE Doubles chord(const Pick& pick) const {
    Doubles firsts[kStateCells], lasts[kStateCells];
    read_raw(0, 0, firsts), read_raw(0, pair.n_places, lasts);
    const Doubles first = firsts[0], last = lasts[0];
    // Ends that are too close for the digits of a difference move apart by the same amount. That
    // keeps the slope of a squared error, whatever the units of the target.
    const Doubles least = 1e-7 * (1 + larger(first, -first));
    const Doubles widening = larger(last - first, first - last) < least ? least : Doubles{};
    const Doubles from = first - widening, to = last + widening;
    cells[0] = from, cells[1] = to;
    apply_link(model, pick, cells, 2);
    return (cells[1] - cells[0]) / (to - from);
  }

  // The height of state 0 is its whole output.
  INLINE void find_heights(const Pick& pick) const {
    const Word n_registers = model.n_registers;
    const Doubles slope = method.is_beyond_rescaled ? chord(pick) : Doubles{};
    for (Word i = 0; i < kStateCells * n_registers; ++i) cells_of(1)[i] = Doubles{};
    for (Word state = 0; state < pair.n_states(); ++state) {
      const Interleaved<Doubles> now = cells_of(state), before = cells_of(state + 1);
      Doubles raw[kStateCells] = {};
      for (Word target = 0; target < n_registers; ++target) {
        read_raw(target, state, raw);
        EACH(i, kStateCells) now[i * n_registers + target] = raw[i];
      }
      apply_link(model, pick, now, kStateCells);
      for (Word result = 0; result < model.n_results; ++result) {
        float* const heights = heights_of(result) + Size(state) * kOrders + thread_in_tile();
        const Word target = model.results[result];
        EACH(i, kStateCells) {
          const Word at = i * n_registers + target;
          now[at] -= slope * raw[i];
          store_floats(heights + i * kDoubleLanes, now[at] - before[at]);
        }
      }
    }
  }

  // An order gives a player each time equally often, but Banzhaf's coalitions have binomial sizes.
  // So each time gets the ratio of the two chances as its weight.
  INLINE void weigh_for_banzhaf() const {
    if (thread_in_tile()) return;
    const Word n = pair.n_places;
    double chance = 1, total = 0;
    for (Word time = (n + 1) / 2; time; --time) {
      banzhaf_weights[time] = banzhaf_weights[n + 1 - time] = float(chance);
      total += 2 * time == n + 1 ? chance : 2 * chance;
      chance *= double(time - 1) / (n + 1 - time);
    }
    for (Word time = 1; time <= n; ++time) banzhaf_weights[time] *= float(n / total);
  }

  // Each couple's estimate of the value of the player at this place.
  INLINE Couples estimates(const float* heights, Word place) const {
    const Word* const times = pair.times_at(place);
    Couples found;
    EACH(i, kCoupleParts) {
      found.part[i] = 0.5f * (gather_part<FloatPart>(heights, times_in(i, times)) +
                              gather_part<FloatPart>(heights, times_in(i, times + kCouples)));
    }
    if (!method.is_banzhaf) return found;
    // The weights vary widely, so they weigh only what a couple has beyond the others' mean. That
    // mean does not depend on the couple's own weight, and so adds no bias.
    const float sum = found.mean() * kCouples;
    EACH(i, kCoupleParts) {
      const FloatPart others = (sum - found.part[i]) * (1.0f / (kCouples - 1));
      const FloatPart weight =
          gather_part<FloatPart>(banzhaf_weights, times_in(i, times) / kOrders);
      found.part[i] = others + weight * (found.part[i] - others);
    }
    return found;
  }

  INLINE void credit(Word result, float weight, float* sums) const {
    const float* const heights = heights_of(result);
    const Doubles last = cells_of(pair.n_places)[model.results[result]];
    const float total = weight * float(first_lane(last) - heights[0]);
    const Size per_sum = Size(model.n_results) * method.n_groups;
    for (Word place = 0; place < pair.n_places;) {
      const Word group = pair.group_at(place);
      Couples couples = estimates(heights, place);
      while (++place < pair.n_places && pair.group_at(place) == group) {
        const Couples more = estimates(heights, place);
        EACH(i, kCoupleParts) couples.part[i] += more.part[i];
      }
      const float mean = couples.mean(), variance = couples.variance_of(mean);
      if (thread_in_tile()) continue;
      const auto add = [&](Size sum, float amount) {
        const Size slot = sum * per_sum + Size(result) * method.n_groups + group;
        add_without_waiting(sums[slot * kTileRows], amount);
      };
      const float value = weight * mean;
      add(kValueSum, value);
      add(kVarianceSum, weight * weight * variance);
      if (method.n_sums > kSquareSum)
        add(kSquareSum, value * value), add(kProductSum, value * total);
    }
  }

  const ChainPair& pair;
  const Chains& method;
  const WholeModel& model;
  const Jumps jumps;
  const Interleaved<Doubles> cells;
  float* const banzhaf_weights;  // by state
};

// Plays a chunk of one row's draws. A slot's sum is added to sums[slot * kTileRows].
template <class JumpWalk>
INLINE void play_chains(const Chains& method, const Chunk chunk, const Rows& rows, Size row,
                        const Word* keys, JumpWalk& walk, Arena arena, float* sums) {
  const Size first = Size(number_at(rows, row, method.first_draw));
  const Word count = Word(number_at(rows, row, method.first_draw + 1));
  if (chunk.begin >= count) return;
  const Pick pick = pick_of(rows, row, method.first_pick);
  ChainPair pair(method, keys, arena);
  const Size seed = pair.seed_of_row();
  for (Word i = chunk.begin; i < chunk.end && i < count; ++i) {
    // Each row goes round the background from a start of its own.
    const Size draw = first + i;
    const Word other = Word((seed / 2 + draw) % method.n_background);
    pair.meet(other);
    if (!pair.n_places) continue;
    Arena of_draw = arena;
    pair.draw_orders(seed + draw * kCouples, of_draw);
    Chain(pair, of_draw).play(walk, pick, method.weights[other], sums);
  }
}
