"""Exact values through a link: those of the game whose worth is the link's own output."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from skshap_gpu._common import Floats
from skshap_gpu._engines._engine import RunOptions
from skshap_gpu._explain._linked import LinkedSolver
from skshap_gpu._explain._predictor import LaidOut, side_by_side
from skshap_gpu._explain._request import Request, RequestError
from skshap_gpu._inputs._table import EncodedRows
from skshap_gpu._layout._background import Background
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._cubes import MOST_PLAYERS, lay_out_cubes
from skshap_gpu._layout._program import Part, Program
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._output import Targets

_LOST_IN_ROUNDING = 1e-12  # of a row's largest value


class ExactSolver(LinkedSolver):
    def __init__(
        self, ensemble: Ensemble, request: Request, expected: Floats | None = None
    ) -> None:
        super().__init__(ensemble, request, expected)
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
        self._features = credited[firsts]  # one of each player
        self._player_of = np.zeros(ensemble.n_features, np.int64)
        self._player_of[credited] = numbers
        self._laid_out: tuple[LaidOut, list[Part]] | None = None
        self._programs: dict[Columns, list[Program]] = {}

    def work(self, columns: Columns, n_threads: int) -> float:
        return sum(program.work for program in self._programs_for(columns, n_threads)) or 1

    def lay_out(self, columns: Columns, n_threads: int) -> None:
        self._programs_for(columns, n_threads)

    def _check_pairs(self) -> None:
        raise RequestError(
            'link_method="exact" gives no interactions. Ask for none, or use link_method="rescale" '
            'or model_output="raw" for them.'
        )

    def _values(
        self, rows: list[EncodedRows], labels: Targets, columns: Columns, options: RunOptions
    ) -> Any:
        xp, n_rows = rows[0].xp, rows[0].n_rows
        programs = self._programs_for(columns, options.n_threads)
        picks = () if labels is None else (self._picks(labels, options.n_threads),)
        encoded = side_by_side(self.ensemble, rows, *picks)
        values, ones = xp.zeros((n_rows, columns.count)), xp.ones(n_rows)
        for program in programs:
            options.engine.fill(values, program, encoded, options.shared_among(len(programs)), ones)
        options.report(n_rows * (not programs))
        if not xp.isfinite(values).all():
            raise ValueError(
                "The model's prediction for some row of X, or for a mixture of it and a background "
                "row, is infinite or undefined. Leave out the rows for which predict is not "
                'finite, or use model_output="raw".'
            )
        values = values.reshape(n_rows, columns.n_outputs, -1).swapaxes(0, 1)
        # A player that changes nothing gets exactly zero, and so is never given as a reason.
        return xp.where(
            abs(values) > _LOST_IN_ROUNDING * abs(values).max(2, keepdims=True), values, 0
        )

    def _picks(self, labels: Any, n_threads: int) -> Floats:
        """Returns each row's Pick of csrc/model/link.h."""
        assert self._transform.loss is not None
        picks = np.empty((3, len(labels)))
        output, picks[1], picks[2] = self._transform.loss.pick(labels, self.ensemble.n_outputs)
        picks[0] = self._parts(n_threads)[0].registers[output]
        return picks.T

    def _programs_for(self, columns: Columns, n_threads: int) -> list[Program]:
        if columns not in self._programs:
            if columns.has_pairs:
                self._check_pairs()
            laid_out, parts = self._parts(n_threads)
            own = replace(columns, group_of=columns.group_of[self._features], outputs_last=False)
            self._programs[columns] = [
                Program(laid_out.trees.encoding, part, own) for part in parts
            ]
        return self._programs[columns]

    def _parts(self, n_threads: int) -> tuple[LaidOut, list[Part]]:
        if self._laid_out is None:
            request, usual = self.request, [raw[0] for raw in self._background(n_threads).by_route]
            if why := self.predictor.why_leaves_swamp(usual):
                raise RequestError(
                    f'link_method="exact" cannot be used, because {why}. Train it with a smaller '
                    'learning rate or more regularization, or use link_method="rescale".'
                )
            laid_out = self.predictor.lay_out(self._transform, request.outputs, usual, n_threads)
            assert request.background is not None
            parts = []
            if laid_out.model.n_trees:
                parts = lay_out_cubes(
                    laid_out.trees,
                    laid_out.model,
                    self._player_of[laid_out.trees.players],
                    Background.weighted(request.background, request.weights),
                    presence=request.presence,
                    scales=laid_out.scales,
                    has_picks=request.loss is not None,
                )
            self._laid_out = laid_out, parts
        return self._laid_out
