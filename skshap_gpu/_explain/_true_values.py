"""True values through a link: those of the game whose worth is the link's own output."""

from __future__ import annotations

import copy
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
_ROUGH_TOLERANCE = 0.05
_MOST_CONTROL_SHARE = 0.25  # of the work of sampling without a control variate
_FEWER_PLAYERS = (
    f'gather them into at most {MOST_PLAYERS} with feature_groups and group_method="joint"'
)


class TrueSolver(LinkedSolver):
    """Gives the Shapley or Banzhaf values of the probability, the response or the loss itself.

    The link mixes the members, so the whole ensemble is one game. An ``Enumerator`` solves that
    exactly, and a ``Sampler`` to a tolerance. Interactions are always exact.
    """

    def __init__(
        self, ensemble: Ensemble, request: Request, tuning: Tuning, expected: Floats | None = None
    ) -> None:
        super().__init__(ensemble, request, tuning, expected)
        credited, self._tol = ensemble.credited, request.tol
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
            return self._sampler.plan(self._tol)
        return self._enumerator.plan(columns.has_pairs)

    def work(self, columns: Columns) -> float:
        return sum(step.row_work for (step,) in self.plan(columns).parts) or 1

    def lay_out(self, columns: Columns) -> None:
        if self.samples(columns):
            self._sampler.program(columns)
        elif len(self._features):
            self._enumerator.programs(columns)

    def roughly(self, columns: Columns) -> Self:
        self.lay_out(columns)  # before copying, so that both solvers share the layout
        rough = copy.copy(self)
        rough._tol = max(self._tol, _ROUGH_TOLERANCE)
        return rough

    def meeting_pairs(self) -> Indices:
        """A link makes every pair interact, also those that share no path."""
        self._check_pairs()
        return self.ensemble.credited[np.stack(np.triu_indices(len(self.ensemble.credited), 1))]

    def _check_pairs(self) -> None:
        if len(self._features) > MOST_PLAYERS:
            raise RequestError(
                "True interactions through a link come from every coalition, so they take at most "
                f"{MOST_PLAYERS} players, and this model uses {self._describe_players()}. Use "
                'model_output="raw", or link_method="rescale" to stretch the raw interactions '
                f"until they add up, or {_FEWER_PLAYERS}."
            )

    def _describe_players(self) -> str:
        return f"{len(self._features):,} {'features' if self.request.players is None else 'groups'}"

    def samples(self, columns: Columns) -> bool:
        """Returns whether these columns are sampled. If not, raises unless they can be exact."""
        if columns.has_pairs:
            self._check_pairs()
        if not len(self._features):
            return False
        if not columns.has_pairs and self.request.link_method != "exact":
            return self.request.link_method == "sample" or self._is_sampling_better
        if why := self._why_leaves_are_too_large:
            remedy = '"rescale"' if columns.has_pairs else '"auto"'
            raise RequestError(
                f"Exact values through a link would be lost in rounding, because {why}. Train it "
                f"with a smaller learning rate or more regularization, or use link_method={remedy}."
            )
        return False

    @cached_property
    def _is_sampling_better(self) -> bool:
        if len(self._features) > MOST_PLAYERS or self._why_leaves_are_too_large:
            return True
        exact_work, tol = self._enumerator.work(has_pairs=False), self.request.tol
        # Choosing a control variate builds it, so that waits until sampling might win with one.
        least_work = replace(self._plain_sampler, has_control=True).work(tol)
        return exact_work > max(_NEGLIGIBLE_WORK, least_work) and exact_work > self._sampler.work(
            tol
        )

    def _workspace(
        self, block: Any, columns: Columns, runtime: Runtime
    ) -> AbstractContextManager[ModuleType]:
        """The host decides which rows need another round, so it keeps the rows and their sums."""
        if self.samples(columns):
            return nullcontext(np)
        return super()._workspace(block, columns, runtime)

    def values(
        self, rows: list[EncodedRows], by_row: ByRow, columns: Columns, runtime: Runtime
    ) -> Any:
        n_rows, labels = rows[0].n_rows, by_row.labels
        if not len(self._features):
            runtime.report(n_rows)
            return rows[0].xp.zeros((columns.n_outputs, n_rows, columns.block_width))
        picks = () if labels is None else (self._picks(labels),)
        if not self.samples(columns):
            joined = side_by_side(self.ensemble, rows, *picks)
            return self._enumerator.values(joined, columns, runtime)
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
        places, control = sampler.places(columns), None
        if self._control is not None:
            rescaled = self._control.values(rows, by_row, columns, replace(runtime, advance=None))
            control = rescaled.swapaxes(0, 1).take(places, axis=2)
        values, errors = sampler.values(inputs, columns, self._tol, runtime, totals, control)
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
        return Sampler(self._game, resolutions, self.request.seed, self.tuning)

    @cached_property
    def _control(self) -> RescalingSolver | None:
        """The solver of the sampler's control variate, if one saves more than it costs."""
        game, tol = self._game, self.request.tol
        if game.model.n_registers > 1 or len(game.model.nodes) > self.tuning.most_control_splits:
            return None
        control = RescalingSolver(self.ensemble, self.request, self.tuning)
        if self._why_leaves_are_too_large or not control.is_smooth:
            return None
        columns = Columns(self._player_of, game.n_players, 1)
        is_cheap = control.work(columns) < _MOST_CONTROL_SHARE * self._plain_sampler.work(tol)
        return control if is_cheap else None
