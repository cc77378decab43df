"""Lays out the cubes of csrc/methods/cubes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from math import comb
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices
from skshap_gpu._layout._background import Background
from skshap_gpu._layout._descent import count_steps
from skshap_gpu._layout._program import Method, Presence, Sums, Walk
from skshap_gpu._layout._whole_model import JoinedTrees, WholeModel
from skshap_gpu._machine._native import constant, record

MOST_PLAYERS = constant("kMostPlayers")

# The cost of one split for one pair of rows, and of one register for one coalition. The unit of
# work is one split of a walk.
_STEP_WORK, _COALITION_WORK = 5, 1
# Chunks let a few rows use many multiprocessors, but each chunk needs separate sums.
_MOST_CHUNKS = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class Cubes(Method):
    """The method that gives exact values through a link, by evaluating every coalition for each
    pair of an explained row and a background row."""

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


def cube_work(trees: JoinedTrees, model: WholeModel, n_players: int) -> float:
    """Returns the work for one row against one row of the background."""
    work = _STEP_WORK * count_steps(trees.n_splits).sum()
    return float(work + _COALITION_WORK * 2.0**n_players * model.n_registers)


def lay_out_cubes(
    trees: JoinedTrees,
    model: WholeModel,
    players: Indices,
    background: Background,
    *,
    presence: Presence,
    has_picks: bool,
    least_chunk_work: float,
) -> Cubes:
    """``players`` has the player of each key column, numbered from 0."""
    n_players, n_rows = int(players.max()) + 1, len(background.rows)
    assert n_players <= MOST_PLAYERS
    work = n_rows * cube_work(trees, model, n_players)
    result, player = np.divmod(np.arange(model.n_results * n_players), n_players)
    n_chunks = int(np.clip(work / least_chunk_work, 1, _MOST_CHUNKS))
    bounds = np.unique(n_rows * np.arange(n_chunks + 1) // n_chunks)
    chunks = np.zeros(len(bounds) - 1, record("Chunk"))
    chunks["begin"], chunks["end"], chunks["n_slots"] = bounds[:-1], bounds[1:], len(player)
    chunks["first_slot"] = np.arange(len(chunks)) * len(player)
    weights = np.ones(n_rows) if background.weights is None else background.weights
    return Cubes(
        walk=trees.walk(chunks, len(player)),
        model=model,
        players=players.astype(np.uint32),
        n_players=n_players,
        coalition_weights=_coalition_weights(presence),
        background=background.keys(trees.encoding),
        weights=background.weight * weights,
        first_pick=background.rows.shape[1] * has_picks,
        sums=Sums(np.tile(result, len(chunks)), np.tile(player, (2, len(chunks)))),
        work=work,
    )


@cache
def _coalition_weights(presence: Presence) -> NDArray[Any]:
    weights = np.zeros((MOST_PLAYERS + 1, MOST_PLAYERS + 1), record("CoalitionWeights"))
    in_lane = np.array([lane.bit_count() for lane in range(weights["all"].shape[-1])])
    sizes = np.arange(MOST_PLAYERS + 1)[:, None] + in_lane
    for n in range(1, MOST_PLAYERS + 1):
        # At k is the weight of joining k other players. The last entry is read for k = -1.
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
