"""Sampled values through a link: rounds of chains, until each row's own error is small enough."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from skshap_gpu._common import Floats, Indices, warn
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._rounds import count_copies, count_sums, estimate, is_sampled, plan_rounds
from skshap_gpu._inputs._arrays import ArrayRows
from skshap_gpu._layout._chains import ORDERS, ChainTrees, chain_work
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._game import Game
from skshap_gpu._layout._program import Part, Program
from skshap_gpu._models._output import check_mixtures
from skshap_gpu._planning._cache import Cache
from skshap_gpu._planning._plan import MethodName, Plan, Step
from skshap_gpu._planning._request import Tuning

# The engines take a row once for each block of its draws, so one row can use many threads.
_MOST_BLOCK_DRAWS = 128
_CELLS_AT_ONCE = 2**21  # of the blocks' inputs or sums
# The standard error of one draw, over a row's largest value, as on models of real data. The first
# is that of the orders alone, and the second is that of a background that is only sampled.
_ERRORS, _ERRORS_WITH_CONTROL = (0.13, 1.5), (0.11, 0.4)
_MARGIN = 1 - 1e-6  # so that rounding the results to float32 leaves them within the tolerance


class Estimates(NamedTuple):
    """Sampled values and their standard errors, each as (rows, results, groups with players)."""

    values: Floats
    errors: Floats
    unfinished: Indices  # the rows that stopped before they met the tolerance


@dataclass(frozen=True, eq=False)
class Sampler:
    """Estimates a game's values. A row's result depends on the seed and on no other row.

    Rescaled values can be a control variate. They are then worked out exactly, and only what the
    true values have beyond them is sampled. That varies far less, above all with the background.
    """

    game: Game
    resolutions: Floats  # the error that each of the model's registers may have
    outputs: Floats  # the prediction for each row of the background
    tol: float
    seed: int
    tuning: Tuning
    has_control: bool = False
    _programs: Cache[bytes, Program] = field(default_factory=Cache, init=False)

    @property
    def needs_totals(self) -> bool:
        """Whether sampling the background would keep the values from adding up."""
        adds_up = self.game.presence is None
        return adds_up and is_sampled(self._n_background) and not self.has_control

    @cached_property
    def rounds(self) -> list[int]:
        """How many draws a row has had at the end of each round."""
        return plan_rounds(self._n_background, self.tol)

    @cached_property
    def usual_draws(self) -> float:
        errors = _ERRORS_WITH_CONTROL if self.has_control else _ERRORS
        by_orders, by_background = (min(error / self.tol, self.rounds[-1]) ** 2 for error in errors)
        if self.game.presence is not None:
            by_orders *= float(np.mean(self.game.usual_differences)) ** 0.5
        wanted = max(by_orders, 1 / (1 / by_background + 1 / self._n_background))
        return min(max(wanted, self.rounds[0]), self.rounds[-1])

    @cached_property
    def draw_work(self) -> float:
        return chain_work(self.game, self.game.usual_differences)

    @property
    def work(self) -> float:
        """The work for a usual row."""
        return self.usual_draws * self.draw_work

    def plan(self, n_draws: float) -> Plan:
        game, n_keys = self.game, min(self._n_background, self.rounds[-1]) * len(self.game.players)
        step = Step(
            method=MethodName.CHAINS,
            trees=range(game.model.n_trees),
            background_rows=range(len(game.background.rows)),
            build_work=n_keys + 2 * len(game.model.nodes),
            row_work=n_draws * self.draw_work,
            n_bytes=game.model.nbytes + 4 * n_keys,
        )
        return Plan(((step,),))

    def program(self, columns: Columns) -> Program:
        """Returns the program whose columns are the sums of each group that has players."""
        group_of = np.unique(columns.group_of[self.game.features], return_inverse=True)[1]
        return self._programs.get(group_of.tobytes(), lambda: self._lay_out(group_of))

    def places(self, columns: Columns) -> Indices:
        """Returns the place in a block of ``columns`` of each group that has players."""
        groups = np.unique(columns.group_of[self.game.features])
        return groups if columns.kept is None else columns.kept.searchsorted(groups)

    def estimate(
        self,
        rows: Floats,
        columns: Columns,
        runtime: Runtime,
        *,
        totals: Floats | None,
        control: Floats | None,
        n_rounds: int | None = None,
        most_draws: float = math.inf,
    ) -> Estimates:
        """Gives each row rounds of draws, until it meets the tolerance or has had ``n_rounds``.

        A row also stops once it looks set to need over ``most_draws`` more.

        ``rows`` has the used features, and then any picks. If ``needs_totals``, ``totals`` has what
        the values add up to. If ``has_control``, ``control`` has the rescaled values.
        """
        program, usual = self.program(columns), self.usual_draws
        shape = len(rows), self.game.model.n_results, program.columns.n_groups
        all_values, all_errors, is_met = np.empty(shape), np.empty(shape), np.zeros(len(rows), bool)
        sums = np.zeros((len(rows), count_sums(self._n_background), *shape[1:]))
        running, ends = np.arange(len(rows)), self.rounds[:n_rounds]
        for begin, end in pairwise([0, *ends]):
            # A row's progress nears its end with its draws, and gets there when the row stops.
            was_left, left = usual / (usual + begin), usual / (usual + end)
            shown = runtime.shared_among((end - begin) / (was_left - left))
            self._draw(sums, program, rows, range(begin, end), shown)
            check_mixtures(sums)
            values, errors = estimate(sums, end, self._n_background, totals)
            if control is not None:
                values += control
            all_values[running], all_errors[running] = values, errors
            error, size = errors.max(axis=(1, 2)), np.abs(values).max(axis=(1, 2))
            allowed = _MARGIN * self.tol * size
            is_met[running] = error <= allowed
            # An error falls with the root of the number of draws.
            is_in_reach = error / math.sqrt(1 + most_draws / end) <= allowed
            goes_on = (error > allowed) & is_in_reach & (end < ends[-1])
            runtime.report(left * int(np.count_nonzero(~goes_on)))
            if not goes_on.any():
                break
            running, rows, sums = running[goes_on], rows[goes_on], sums[goes_on]
            totals, control = (None if x is None else x[goes_on] for x in (totals, control))
        return Estimates(all_values, all_errors, np.flatnonzero(~is_met))

    def warn_of_limit(self, found: Estimates) -> None:
        """Rows whose values are all tiny often stop at the limit. That needs no warning if their
        errors are nothing beside the other rows' values."""
        errors = found.errors[found.unfinished].max(axis=(1, 2), initial=0)
        if len(errors) and (n_rows := (errors > self.tol * np.abs(found.values).max()).sum()):
            warn(
                f"Sampling stopped at its limit of {self.rounds[-1] * ORDERS:,} permutations for "
                f"{n_rows:,} row(s), whose largest standard error is still over tol={self.tol:g} "
                "times their largest value. Their values may be close to zero. return_std=True "
                "gives the errors, and a larger tol stops sooner.",
                ConvergenceWarning,
            )

    def _draw(
        self, sums: Floats, program: Program, rows: Floats, draws: range, runtime: Runtime
    ) -> None:
        """Adds these draws to the rows' sums. The runtime hears of each draw of each row."""
        firsts, by_row = np.array(draws[:: self._block_draws]), sums.reshape(len(rows), -1)
        blocks = np.column_stack([firsts, np.diff(firsts, append=draws.stop)])
        shown = runtime.shared_among(len(blocks) / len(draws))
        most = max(1, _CELLS_AT_ONCE // max(rows.shape[1], by_row.shape[1]))
        for first in range(0, len(rows), most):
            some = slice(first, first + most)
            step = most // len(rows[some])
            for at in range(0, len(blocks), step):
                shape = len(blocks[at : at + step]), len(rows[some])
                inputs = np.empty((*shape, rows.shape[1] + 2))
                inputs[..., :-2], inputs[..., -2:] = rows[some], blocks[at : at + step, None]
                inputs = inputs.reshape(-1, inputs.shape[2])
                added = np.empty((len(inputs), by_row.shape[1]))
                runtime.engine.fill(added, program, ArrayRows(inputs, np, inputs.dtype), shown)
                for block in added.reshape(*shape, -1):  # in order, for the same bits in any batch
                    by_row[some] += block

    @cached_property
    def _copies(self) -> Indices:
        weights = self.game.background.shares
        if is_sampled(len(weights)):
            return count_copies(weights, self.outputs)
        return np.ones(len(weights), np.int64)

    @cached_property
    def _n_background(self) -> int:
        return int(self._copies.sum())

    @cached_property
    def _block_draws(self) -> int:
        most = self.tuning.game_part_work / chain_work(self.game, self.game.n_players)
        return max(1, min(int(most), _MOST_BLOCK_DRAWS, self.rounds[0]))

    @cached_property
    def _trees(self) -> ChainTrees:
        drawn = self._copies, self.rounds[-1], self.seed
        return ChainTrees(self.game, self.resolutions, *drawn, self.has_control)

    def _lay_out(self, group_of: Indices) -> Program:
        game, n_sums = self.game, count_sums(self._n_background)
        chains = self._trees.for_groups(
            group_of, n_sums, self._block_draws, self.tuning.game_chunk_work
        )
        # Every sum but the first is of products of two values.
        scales = np.concatenate([game.scales, *[game.scales**2] * (n_sums - 1)])
        columns = Columns(np.arange(chains.n_groups), chains.n_groups, len(scales))
        return Program(game.trees.encoding, Part((chains,), scales), columns)
