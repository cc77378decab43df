// Multiplies a link's slopes out, into the weights that each row brings to the descent.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "common/span.h"

// The slopes of one row's pairs through one stage, each as [output][background row]. That of
// output t to input k is own[k] if t is k, and otherwise by_output[t] by_input[k].
struct StageSlopes {
  const double *own, *by_output, *by_input;
};

class PullBack {
 public:
  PullBack(Size n_outputs, Size n_background)
      : n_outputs(n_outputs), n(n_background), earlier(n_outputs * n), sum(n) {}

  // Takes slopes to the stage's outputs, and leaves slopes to its inputs. The other outputs are
  // summed from both ends, since taking one that is far ahead from the total would lose them.
  void through(const StageSlopes& stage, double* slopes) {
    std::fill(sum.begin(), sum.end(), 0);
    for (Size first = 0; first < n_outputs * n; first += n) {
      std::copy(sum.begin(), sum.end(), &earlier[first]);
      for (Size i = 0; i < n; ++i) sum[i] += slopes[first + i] * stage.by_output[first + i];
    }
    std::fill(sum.begin(), sum.end(), 0);
    for (Size output = n_outputs; output--;) {
      for (Size i = 0, at = output * n; i < n; ++i, ++at) {
        const double slope = slopes[at];
        slopes[at] = slope * stage.own[at] + stage.by_input[at] * (earlier[at] + sum[i]);
        sum[i] += slope * stage.by_output[at];
      }
    }
  }

 private:
  const Size n_outputs, n;
  std::vector<double> earlier, sum;
};

// Infinite if any of them is not finite.
inline double largest_size(const std::vector<double>& values) {
  long long bits = 0;  // which order as the sizes do, with NaN above infinity
  for (const double value : values) bits = std::max(bits, bit_cast<long long>(std::fabs(value)));
  return std::isnan(bit_cast<double>(bits)) ? INFINITY : bit_cast<double>(bits);
}

// `stages` is [stage, from the last][member of StageSlopes][background row][row][output], and
// `targets` says for each how much of each output it is. Fills `weights`, as [row][output][target]
// [background row], and by row and target the scale that keeps those within float32's range.
inline void weigh_pairs(Span<const double> stages, Span<const double> targets, Size n_outputs,
                        Span<const double> shares, Span<float> weights, Span<double> scales) {
  const Size n = shares.size, n_cells = n_outputs * n;
  require(n_cells && targets.size >= n_outputs, "an array is empty");
  const Size n_targets = targets.size / n_outputs, n_rows = scales.size / n_targets;
  const Size n_stages = stages.size / std::max<Size>(1, 3 * n_rows * n_cells);
  stages.require_size(3 * n_stages * n_rows * n_cells);
  weights.require_size(n_rows * n_targets * n_cells);

  PullBack pull_back(n_outputs, n);
  std::vector<double> of_row(3 * n_stages * n_cells), slopes(n_cells);
  for (Size row = 0; row < n_rows; ++row) {
    for (Size pair = 0; pair < 3 * n_stages * n; ++pair) {
      const double* from = &stages[(pair * n_rows + row) * n_outputs];
      double* to = &of_row[pair / n * n_cells + pair % n];
      for (Size output = 0; output < n_outputs; ++output) to[output * n] = from[output];
    }
    for (Size target = 0; target < n_targets; ++target) {
      for (Size output = 0; output < n_outputs; ++output) {
        const double part = targets[target * n_outputs + output];
        for (Size i = 0; i < n; ++i) slopes[output * n + i] = part * shares[i];
      }
      for (Size stage = 0; stage < n_stages; ++stage) {
        const double* own = &of_row[3 * stage * n_cells];
        pull_back.through({own, own + n_cells, own + 2 * n_cells}, slopes.data());
      }
      const double scale = std::max(largest_size(slopes), 1e-300), inverse = 1 / scale;
      scales[row * n_targets + target] = scale;
      for (Size output = 0; output < n_outputs; ++output) {
        float* to = &weights[((row * n_outputs + output) * n_targets + target) * n];
        for (Size i = 0; i < n; ++i) to[i] = float(slopes[output * n + i] * inverse);
      }
    }
  }
}
