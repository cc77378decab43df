"""Lays out the cubes of csrc/methods/cubes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from math import comb
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices, cut
from skshap_gpu._layout._background import Background
from skshap_gpu._layout._descent import count_steps
from skshap_gpu._layout._program import Method, Part, Presence, Sums, Walk
from skshap_gpu._layout._whole_model import JoinedTrees, WholeModel
from skshap_gpu._machine._native import constant, record

MOST_PLAYERS = constant("kMostPlayers")

# In the splits of a walk: one split for one pair of rows, and one register of a coalition.
_STEP_WORK, _COALITION_WORK = 5, 1
_MOST_PART_WORK = 2e8  # for one row, during which Ctrl-C goes unheard
# Chunks let a few rows use many multiprocessors, but each has sums of its own.
_MOST_CHUNKS, _LEAST_CHUNK_WORK = 32, 1e5


@dataclass(frozen=True, eq=False, kw_only=True)
class Cubes(Method):
    name = "cubes"
    least_rows = 1

    walk: Walk
    model: WholeModel
    players: NDArray[np.uint32]
    n_players: int
    coalition_weights: NDArray[Any]
    background: NDArray[np.uint32]
    weights: Floats
    first_pick: int

    @property
    def n_columns(self) -> int:
        return len(self.players)

    @property
    def padded_background(self) -> int:
        return int(self.background.shape[1])


def lay_out_cubes(
    trees: JoinedTrees,
    model: WholeModel,
    players: Indices,
    background: Background,
    *,
    presence: Presence,
    scales: Floats,
    has_picks: bool,
) -> list[Part]:
    """Returns a part for each run of the background. ``players`` numbers those of the key columns
    from 0, and ``scales`` restores the size of the model's results."""
    n_players = int(players.max()) + 1
    assert n_players <= MOST_PLAYERS
    work = _STEP_WORK * count_steps(trees.n_splits).sum()
    work += _COALITION_WORK * 2.0**n_players * model.n_registers
    result, player = np.divmod(np.arange(model.n_results * n_players), n_players)

    def part(rows: range) -> Part:
        own = background.take(slice(rows.start, rows.stop))
        n_chunks = int(np.clip(len(rows) * work / _LEAST_CHUNK_WORK, 1, _MOST_CHUNKS))
        bounds = np.unique(len(rows) * np.arange(n_chunks + 1) // n_chunks)
        chunks = np.zeros(len(bounds) - 1, record("Chunk"))
        chunks["begin"], chunks["end"], chunks["n_slots"] = bounds[:-1], bounds[1:], len(player)
        chunks["first_slot"] = np.arange(len(chunks)) * len(player)
        method = Cubes(
            walk=trees.walk(chunks, len(player)),
            model=model,
            players=players.astype(np.uint32),
            n_players=n_players,
            coalition_weights=_coalition_weights(presence),
            background=own.keys(trees.encoding),
            weights=own.weight * (np.ones(len(rows)) if own.weights is None else own.weights),
            first_pick=background.rows.shape[1] * has_picks,
            sums=Sums(np.tile(result, len(chunks)), np.tile(player, (2, len(chunks)))),
            work=work * len(rows),
        )
        return Part((method,), scales)

    return list(map(part, cut(np.full(len(background.rows), work), _MOST_PART_WORK)))


@cache
def _coalition_weights(presence: Presence) -> NDArray[Any]:
    weights = np.zeros((MOST_PLAYERS + 1, MOST_PLAYERS + 1), record("CoalitionWeights"))
    in_lane = np.array([lane.bit_count() for lane in range(weights["all"].shape[-1])])
    sizes = np.arange(MOST_PLAYERS + 1)[:, None] + in_lane
    for n in range(1, MOST_PLAYERS + 1):
        # Of joining k others. The last entry stands for joining -1 of them.
        joining = np.zeros(sizes.max() + 2)
        joining[:n] = [
            1 / (n * comb(n - 1, k))
            if presence is None
            else presence**k * (1 - presence) ** (n - 1 - k)
            for k in range(n)
        ]
        weights["all"][n], weights["members"][n] = (
            joining[sizes],
            joining[sizes] + joining[sizes - 1],
        )
    return weights
