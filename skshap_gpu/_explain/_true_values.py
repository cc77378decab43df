"""True values through a link: those of the game whose worth is the link's own output."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from types import ModuleType
from typing import Any, Self

import numpy as np

from skshap_gpu._common import Floats, Indices
from skshap_gpu._engines._engine import Runtime, on_the_cpu
from skshap_gpu._explain._exact import Enumerator
from skshap_gpu._explain._linked import LinkedSolver
from skshap_gpu._explain._predictor import LaidOut, side_by_side
from skshap_gpu._explain._rescaling import RescalingSolver
from skshap_gpu._explain._sampling import Sampler
from skshap_gpu._explain._solver import ByRow
from skshap_gpu._inputs import array_module
from skshap_gpu._inputs._arrays import ArrayRows
from skshap_gpu._inputs._table import EncodedRows
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._cubes import MOST_PLAYERS
from skshap_gpu._layout._game import Game
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._output import Targets, finite
from skshap_gpu._models._refusals import RequestError
from skshap_gpu._planning._plan import Plan
from skshap_gpu._planning._request import Request, Tuning

_NEGLIGIBLE_WORK = 2e5  # for one row. Sampling could save too little of this to be worth its error.
_ROUGH_ROUNDS = 2
_MOST_CONTROL_SHARE = 0.25  # of the work of sampling without a control variate
_FEWER_PLAYERS = (
    f'gather them into at most {MOST_PLAYERS} with feature_groups and group_method="joint"'
)
_WAYS_TO_PAIRS = (
    'Use model_output="raw", or link_method="rescale" to stretch the raw interactions until they '
    "add up"
)
_STACKS_WAY_TO_PAIRS = "Explain the stack's members one by one"


class TrueSolver(LinkedSolver):
    """Gives the Shapley or Banzhaf values of the probability, the response or the loss itself.

    The link mixes the members, so the whole ensemble is one game. An ``Enumerator`` solves that
    exactly, and a ``Sampler`` to a tolerance. Interactions are always exact.
    """

    def __init__(
        self, ensemble: Ensemble, request: Request, tuning: Tuning, expected: Floats | None = None
    ) -> None:
        super().__init__(ensemble, request, tuning, expected)
        credited, self._is_rough = ensemble.credited, False
        players = credited if request.players is None else request.players[credited]
        _, firsts, numbers = np.unique(players, return_index=True, return_inverse=True)
        self._features = credited[firsts]  # one feature of each player
        self._player_of = np.zeros(ensemble.n_features, np.int64)
        self._player_of[credited] = numbers
        if request.link_method == "exact" and len(firsts) > MOST_PLAYERS:
            raise RequestError(
                f'link_method="exact" tries every coalition, so it takes at most {MOST_PLAYERS} '
                f'players, and this model uses {self._describe_players()}. Use link_method="auto", '
                f"which samples the same values, or {_FEWER_PLAYERS}."
            )

    def plan(self, columns: Columns) -> Plan:
        if not len(self._features):
            return Plan()
        if self.samples(columns):
            sampler = self._sampler
            n_draws = sampler.rounds[_ROUGH_ROUNDS - 1] if self._is_rough else sampler.usual_draws
            return sampler.plan(n_draws)
        return self._enumerator_for(columns).plan(columns.has_pairs)

    def work(self, columns: Columns) -> float:
        return sum(step.row_work for (step,) in self.plan(columns).parts) or 1

    def lay_out(self, columns: Columns) -> None:
        if self.samples(columns):
            self._sampler.program(columns)
        elif len(self._features):
            self._enumerator_for(columns).programs(columns)

    def roughly(self, columns: Columns) -> Self:
        self.lay_out(columns)  # before copying, so that both solvers share the layout
        rough = copy.copy(self)
        rough._is_rough = True
        return rough

    def meeting_pairs(self) -> Indices:
        """A link makes every pair interact, also those that share no path."""
        self._check_pairs()
        return self.ensemble.credited[np.stack(np.triu_indices(len(self.ensemble.credited), 1))]

    def _check_pairs(self) -> None:
        if len(self._features) > MOST_PLAYERS:
            other_ways = _WAYS_TO_PAIRS if self.ensemble.combiner is None else _STACKS_WAY_TO_PAIRS
            raise RequestError(
                "True interactions through a link come from every coalition, so they take at most "
                f"{MOST_PLAYERS} players, and this model uses {self._describe_players()}. "
                f"{other_ways}, or {_FEWER_PLAYERS}."
            )

    def _describe_players(self) -> str:
        return f"{len(self._features):,} {'features' if self.request.players is None else 'groups'}"

    def samples(self, columns: Columns) -> bool:
        method = self.request.link_method
        if columns.has_pairs or method == "exact" or not len(self._features):
            return False
        return method == "sample" or self._is_sampling_better

    def _enumerator_for(self, columns: Columns) -> Enumerator:
        """Raises if these columns cannot be exact."""
        if columns.has_pairs:
            self._check_pairs()
        if why := self._why_leaves_are_too_large:
            remedy = '"rescale"' if columns.has_pairs else '"auto"'
            raise RequestError(
                f"Exact values through a link would be lost in rounding, because {why}. Train it "
                f"with a smaller learning rate or more regularization, or use link_method={remedy}."
            )
        return self._enumerator

    @cached_property
    def _exact_work(self) -> float:
        """The work for a row's exact values, or infinity if those cannot or may not be had."""
        is_possible = len(self._features) <= MOST_PLAYERS and not self._why_leaves_are_too_large
        if is_possible and self.request.link_method == "auto":
            return self._enumerator.work(has_pairs=False)
        return math.inf

    @cached_property
    def _is_sampling_better(self) -> bool:
        # Choosing a control variate builds it, so that waits until sampling might win with one.
        least_work = max(replace(self._plain_sampler, has_control=True).work, _NEGLIGIBLE_WORK)
        return self._exact_work > least_work and self._exact_work > self._sampler.work

    def _workspace(
        self, block: Any, columns: Columns, runtime: Runtime
    ) -> AbstractContextManager[ModuleType]:
        """The host decides which rows need another round, so it keeps the rows and their sums."""
        if self.samples(columns):
            return nullcontext(np)
        return super()._workspace(block, columns, runtime)

    def _values(
        self, rows: list[EncodedRows], by_row: ByRow, columns: Columns, runtime: Runtime
    ) -> Any:
        n_rows, labels = rows[0].n_rows, by_row.labels
        if not len(self._features):
            runtime.report(n_rows)
            return rows[0].xp.zeros((columns.n_outputs, n_rows, columns.block_width))
        picks = () if labels is None else (self._picks(labels),)
        if not self.samples(columns):
            joined, starts = side_by_side(self.ensemble, rows, *picks), self._starts(labels)
            return self._enumerator_for(columns).values(joined, starts, columns, runtime)
        return self._sample(rows, picks, by_row, columns, runtime).swapaxes(0, 1)

    def _sample(
        self,
        rows: list[EncodedRows],
        picks: Sequence[Floats],
        by_row: ByRow,
        columns: Columns,
        runtime: Runtime,
    ) -> Floats:
        """Returns the values as (rows, outputs, columns of a block), and sets any errors."""
        sampler, members = self._sampler, zip(rows, self.ensemble.members, strict=True)
        inputs = np.hstack([*(own.used_values(member.used) for own, member in members), *picks])
        totals = self._totals(rows, by_row.labels) if sampler.needs_totals else None
        places, control, quiet = sampler.places(columns), None, replace(runtime, advance=None)
        if self._control is not None:
            rescaled = np.empty((len(inputs), columns.count))  # which has one output
            self._control.fill_encoded(rescaled, iter(rows), by_row, columns, quiet)
            control = rescaled.take(places, axis=1)[:, None]
        if (added := by_row.added_values) is not None:
            added = added.take(places, axis=2)
            control = added if control is None else control + added
        values, errors, unfinished = estimates = sampler.estimate(
            inputs,
            columns,
            runtime,
            totals=totals,
            control=control,
            n_rounds=_ROUGH_ROUNDS if self._is_rough else None,
            most_draws=self._exact_work / sampler.draw_work,
        )
        if added is not None:
            values = values - added
        if len(unfinished) and not self._is_rough:
            if math.isinf(self._exact_work):
                sampler.warn_of_limit(estimates)
            else:  # these rows would take more draws than their exact values cost
                some = ArrayRows(inputs[unfinished], np, inputs.dtype)
                starts = np.broadcast_to(self._starts(by_row.labels), values.shape[:2])
                exact = self._enumerator.values(some, starts[unfinished], columns, quiet)
                values[unfinished], errors[unfinished] = exact.swapaxes(0, 1)[..., places], 0
        if by_row.errors is not None:
            by_row.errors[..., places] = array_module(by_row.errors).asarray(errors)
        if len(places) == columns.block_width:
            return values
        found = np.zeros((*values.shape[:2], columns.block_width))
        found[..., places] = values
        return found

    def _totals(self, rows: list[EncodedRows], labels: Targets) -> Floats:
        """Returns what each row's values add up to, as (rows, results)."""
        points = self._transform.points(self.predictor.raw(rows, on_the_cpu()))
        return np.subtract(*self._ends(finite(points, "row of X").prediction, labels))

    def _picks(self, labels: Any) -> Floats:
        """Returns each row's Pick of csrc/model/link.h."""
        assert self._transform.loss is not None
        picks = np.empty((3, len(labels)))
        output, picks[1], picks[2] = self._transform.loss.pick(labels, self.ensemble.n_outputs)
        picks[0] = self._laid_out.registers[output]
        return picks.T

    @cached_property
    def _usual_raw(self) -> list[Floats]:
        return [raw[0] for raw in self._background.by_route]

    @cached_property
    def _why_leaves_are_too_large(self) -> str:
        return self.predictor.why_leaves_are_too_large(self._usual_raw)

    @cached_property
    def _laid_out(self) -> LaidOut:
        return self.predictor.lay_out(self._transform, self.request.outputs, self._usual_raw)

    @cached_property
    def _game(self) -> Game:
        laid_out = self._laid_out
        return Game(
            trees=laid_out.trees,
            model=laid_out.model,
            scales=laid_out.scales,
            players=self._player_of[laid_out.trees.players],
            features=self._features,
            background=self.request.weighted_background(),
            presence=self.request.presence,
            has_picks=self.request.loss is not None,
        )

    @cached_property
    def _enumerator(self) -> Enumerator:
        return Enumerator(self._game, self.tuning)

    @cached_property
    def _sampler(self) -> Sampler:
        return replace(self._plain_sampler, has_control=self._control is not None)

    @cached_property
    def _plain_sampler(self) -> Sampler:
        resolutions = self.predictor.resolutions(self._usual_raw)
        outputs, request = self._background.prediction, self.request
        return Sampler(self._game, resolutions, outputs, request.tol, request.seed, self.tuning)

    @cached_property
    def _control(self) -> RescalingSolver | None:
        """The solver of the sampler's control variate, if one saves more than it costs."""
        game = self._game
        if game.model.n_registers > 1 or len(game.model.nodes) > self.tuning.most_control_splits:
            return None
        if self.ensemble.combiner is not None:
            return None
        control = RescalingSolver(self.ensemble, self.request, self.tuning)
        if self._why_leaves_are_too_large or not control.is_smooth:
            return None
        columns = Columns(self._player_of, game.n_players, 1)
        is_cheap = control.work(columns) < _MOST_CONTROL_SHARE * self._plain_sampler.work
        return control if is_cheap else None
