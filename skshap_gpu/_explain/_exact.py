"""Exact values and interactions through a link, from every coalition of the players."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from skshap_gpu._common import Floats, cut
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._inputs._table import EncodedRows
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._cubes import cube_work, lay_out_cubes, with_exact_sums
from skshap_gpu._layout._game import Game
from skshap_gpu._layout._program import Part, Program
from skshap_gpu._models._output import check_mixtures
from skshap_gpu._planning._cache import Cache
from skshap_gpu._planning._plan import MethodName, Plan, Step
from skshap_gpu._planning._request import Tuning

# Smaller shares than these, of a row's largest value and of the output, are lost in rounding.
_LOST_BESIDE_VALUES, _LOST_BESIDE_OUTPUT = 1e-12, 1e-15


class Enumerator:
    """Solves a game exactly, with the cubes. Its plan has a part for each run of the background."""

    def __init__(self, game: Game, tuning: Tuning) -> None:
        self._game, self._tuning = game, tuning
        # All parts are kept, since they share the model and differ only in their keys.
        self._parts: Cache[Hashable, list[Part]] = Cache()
        self._programs: Cache[Columns, list[Program]] = Cache()

    def work(self, has_pairs: bool) -> float:
        """Returns the work for a usual row."""
        game = self._game
        return len(game.background.rows) * cube_work(game, game.usual_differences, has_pairs)

    def plan(self, has_pairs: bool) -> Plan:
        game, n_rows = self._game, len(self._game.background.rows)

        def cubes(rows: range) -> Step:
            n_keys = len(rows) * len(game.players)
            return Step(
                method=MethodName.CUBES,
                trees=range(game.model.n_trees),
                background_rows=rows,
                build_work=n_keys,
                row_work=self.work(has_pairs) * len(rows) / n_rows,
                n_bytes=game.model.nbytes + 4 * n_keys,
            )

        most_work = np.full(n_rows, cube_work(game, game.n_players, has_pairs))
        return Plan(tuple((cubes(rows),) for rows in cut(most_work, self._tuning.game_part_work)))

    def programs(self, columns: Columns) -> list[Program]:
        game = self._game

        def build() -> list[Program]:
            by_player = replace(
                columns, group_of=columns.group_of[game.features], outputs_last=False
            )
            parts = self._parts.get(by_player.pair_choice, lambda: self._lay_out(by_player))
            return [Program(game.trees.encoding, part, by_player) for part in parts]

        return self._programs.get(columns, build)

    def values(self, rows: EncodedRows, starts: Floats, columns: Columns, runtime: Runtime) -> Any:
        """Returns the values as (results, rows, columns of a block), on the rows' device.

        ``starts`` has the background's mean output, and broadcasts to (rows, results).
        """
        xp, programs = rows.xp, self.programs(columns)
        values, ones = xp.zeros((rows.n_rows, columns.count)), xp.ones(rows.n_rows)
        for program in programs:
            runtime.engine.fill(values, program, rows, runtime.shared_among(len(programs)), ones)
        check_mixtures(values)
        values = values.reshape(rows.n_rows, columns.n_outputs, -1).swapaxes(0, 1)
        # A player that changes nothing gets exactly zero, so that top_features never names it.
        noise = xp.maximum(
            _LOST_BESIDE_VALUES * abs(values).max(2, keepdims=True),
            _LOST_BESIDE_OUTPUT * xp.asarray(abs(np.atleast_2d(starts).T[..., None])),
        )
        return xp.where(abs(values) > noise, values, 0)

    @cached_property
    def _rounded_game(self) -> Game:
        return with_exact_sums(self._game)

    def _lay_out(self, by_player: Columns) -> list[Part]:
        game, least_work = self._rounded_game, self._tuning.game_chunk_work
        runs = (step.background_rows for (step,) in self.plan(by_player.has_pairs).parts)
        return [
            Part((lay_out_cubes(game, rows, by_player, least_work),), game.scales) for rows in runs
        ]
