"""Exact values through a link: those of the game whose worth is the link's own output."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from skshap_gpu._common import Floats, Indices, cut
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._linked import LinkedSolver
from skshap_gpu._explain._predictor import LaidOut, side_by_side
from skshap_gpu._inputs._table import EncodedRows
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._cubes import MOST_PLAYERS, cube_work, lay_out_cubes
from skshap_gpu._layout._program import Part, Program
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._output import Targets
from skshap_gpu._models._refusals import RequestError
from skshap_gpu._planning._cache import Cache
from skshap_gpu._planning._plan import MethodName, Plan, Step
from skshap_gpu._planning._request import Request, Tuning

_LOST_IN_ROUNDING = 1e-12  # as a share of a row's largest value


class ExactSolver(LinkedSolver):
    """Gives exact values through a link, by trying every coalition of the players.

    The link mixes the members, so the cubes take the whole ensemble at once. The plan has a part
    for each run of the background's rows.
    """

    def __init__(
        self, ensemble: Ensemble, request: Request, tuning: Tuning, expected: Floats | None = None
    ) -> None:
        super().__init__(ensemble, request, tuning, expected)
        credited = ensemble.credited
        players = credited if request.players is None else request.players[credited]
        _, firsts, numbers = np.unique(players, return_index=True, return_inverse=True)
        if len(firsts) > MOST_PLAYERS:
            kind = "features" if request.players is None else "groups"
            raise RequestError(
                f'link_method="exact" tries every coalition, so it takes at most {MOST_PLAYERS} '
                f"players, and this model uses {len(firsts):,} {kind}. Gather them into at most "
                f'{MOST_PLAYERS} with feature_groups and group_method="joint", or use '
                'link_method="rescale".'
            )
        self._features = credited[firsts]  # one feature of each player
        self._player_of = np.zeros(ensemble.n_features, np.int64)
        self._player_of[credited] = numbers
        self._programs: Cache[Columns, list[Program]] = Cache()

    def plan(self, columns: Columns) -> Plan:
        return self._plan

    def work(self, columns: Columns) -> float:
        return sum(program.work for program in self._programs_for(columns)) or 1

    def lay_out(self, columns: Columns) -> None:
        self._programs_for(columns)

    def _check_pairs(self) -> None:
        raise RequestError(
            'link_method="exact" gives no interactions. Ask for none, or use link_method="rescale" '
            'or model_output="raw" for them.'
        )

    def _values(
        self, rows: list[EncodedRows], labels: Targets, columns: Columns, runtime: Runtime
    ) -> Any:
        xp, n_rows = rows[0].xp, rows[0].n_rows
        programs = self._programs_for(columns)
        picks = () if labels is None else (self._picks(labels),)
        encoded = side_by_side(self.ensemble, rows, *picks)
        values, ones = xp.zeros((n_rows, columns.count)), xp.ones(n_rows)
        for program in programs:
            runtime.engine.fill(values, program, encoded, runtime.shared_among(len(programs)), ones)
        runtime.report(n_rows * (not programs))
        if not xp.isfinite(values).all():
            raise ValueError(
                "The model's prediction for some row of X, or for a mixture of it and a background "
                "row, is infinite or undefined. Leave out the rows for which predict is not "
                'finite, or use model_output="raw".'
            )
        values = values.reshape(n_rows, columns.n_outputs, -1).swapaxes(0, 1)
        # A player that changes nothing gets exactly zero, so that top_features never names it.
        return xp.where(
            abs(values) > _LOST_IN_ROUNDING * abs(values).max(2, keepdims=True), values, 0
        )

    def _picks(self, labels: Any) -> Floats:
        """Returns each row's Pick of csrc/model/link.h."""
        assert self._transform.loss is not None
        picks = np.empty((3, len(labels)))
        output, picks[1], picks[2] = self._transform.loss.pick(labels, self.ensemble.n_outputs)
        picks[0] = self._laid_out.registers[output]
        return picks.T

    def _programs_for(self, columns: Columns) -> list[Program]:
        def build() -> list[Program]:
            if columns.has_pairs:
                self._check_pairs()
            group_of = columns.group_of[self._features]
            by_player = replace(columns, group_of=group_of, outputs_last=False)
            return [Program(self._laid_out.trees.encoding, part, by_player) for part in self._parts]

        return self._programs.get(columns, build)

    @cached_property
    def _laid_out(self) -> LaidOut:
        usual = [raw[0] for raw in self._background.by_route]
        if why := self.predictor.why_leaves_are_too_large(usual):
            raise RequestError(
                f'link_method="exact" cannot be used, because {why}. Train it with a smaller '
                'learning rate or more regularization, or use link_method="rescale".'
            )
        return self.predictor.lay_out(self._transform, self.request.outputs, usual)

    @cached_property
    def _players(self) -> Indices:
        """The player of each key column."""
        return self._player_of[self._laid_out.trees.players]

    @cached_property
    def _plan(self) -> Plan:
        trees, model = self._laid_out.trees, self._laid_out.model
        if not model.n_trees:
            return Plan()
        work = cube_work(trees, model, int(self._players.max()) + 1)

        def cubes(rows: range) -> Step:
            n_keys = len(rows) * trees.encoding.n_columns
            return Step(
                method=MethodName.CUBES,
                trees=range(model.n_trees),
                background_rows=rows,
                build_work=n_keys,
                row_work=work * len(rows),
                n_bytes=model.nbytes + 4 * n_keys,
            )

        runs = cut(np.full(len(self._weights), work), self.tuning.cube_part_work)
        return Plan(tuple((cubes(rows),) for rows in runs))

    @cached_property
    def _parts(self) -> list[Part]:
        """The built parts. All are kept, since they share the model and differ only in keys."""
        laid_out, background = self._laid_out, self.request.weighted_background()

        def build(rows: range) -> Part:
            cubes = lay_out_cubes(
                laid_out.trees,
                laid_out.model,
                self._players,
                background.take(slice(rows.start, rows.stop)),
                presence=self.request.presence,
                has_picks=self.request.loss is not None,
                least_chunk_work=self.tuning.cube_chunk_work,
            )
            return Part((cubes,), laid_out.scales)

        return [build(step.background_rows) for (step,) in self._plan.parts]
