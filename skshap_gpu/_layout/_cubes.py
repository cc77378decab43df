"""Lays out the cubes of csrc/methods/cubes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from math import comb
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._game import Game
from skshap_gpu._layout._program import Method, Presence, Sums, Walk
from skshap_gpu._layout._whole_model import WholeModel
from skshap_gpu._machine._native import constant, record

MOST_PLAYERS = constant("kMostPlayers")

# The cost of one split for one pair of rows, and of one register for one coalition. The unit of
# work is one split of a walk.
_STEP_WORK, _COALITION_WORK = 8, 1.5
_WORK_WITH_PAIRS = 3  # times that of a coalition without
# Chunks let a few rows use many multiprocessors, but each chunk needs separate sums.
_MOST_CHUNKS = 32
# A GPU's warp holds one slice of a cube at a time, and goes through the trees again for each. So a
# slice gets a few cells even if they take more than these bytes.
_SLICE_BYTES, _LEAST_SLICE_PLAYERS = 2**15, 4
# The sums of a cube's coefficients may be this many times as large as a sum of leaves.
_HEADROOM = 32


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
    n_terms: int
    coalition_weights: NDArray[Any]
    pair_weights: NDArray[Any] | None
    background: NDArray[np.uint32]
    weights: Floats
    first_pick: int

    @property
    def n_columns(self) -> int:
        return len(self.players)

    @property
    def slice_players(self) -> int:
        fitting = max(_LEAST_SLICE_PLAYERS, (_SLICE_BYTES // self._cell_bytes).bit_length() - 1)
        return min(fitting, max(0, self.n_players - constant("kMostLanePlayers")))

    @property
    def slice_bytes(self) -> int:
        return self._cell_bytes << self.slice_players

    @property
    def _cell_bytes(self) -> int:
        return 8 * constant("kWarpThreads") * self.model.n_registers

    @property
    def padded_background(self) -> int:
        return int(self.background.shape[1])


def cube_work(game: Game, n_differing: Any, has_pairs: bool) -> float:
    """Returns the work for one pair of rows, if they differ in about this many players."""
    n_cells = float(np.mean(2.0**n_differing)) * game.model.n_registers
    return _STEP_WORK * game.n_steps + _COALITION_WORK * _WORK_WITH_PAIRS**has_pairs * n_cells


def with_exact_sums(game: Game) -> Game:
    """Rounds each register's leaves and base to a unit that float64 adds up without any error."""
    model, nodes = game.model, game.model.nodes.copy()
    bounds = _HEADROOM * game.sum_by_register(game.largest_leaves(nodes["values"])) + abs(
        model.bases
    )
    units = np.ldexp(1.0, np.frexp(bounds)[1].clip(-900) - 53)
    by_node = units[game.node_registers, None]
    nodes["values"] = np.rint(nodes["values"] / by_node) * by_node
    return replace(
        game, model=replace(model, nodes=nodes, bases=np.rint(model.bases / units) * units)
    )


def lay_out_cubes(game: Game, rows: range, columns: Columns, least_chunk_work: float) -> Cubes:
    """Lays out a run of the background's ``rows``. The features of ``columns`` are the players."""
    model, n_players, n_results = game.model, game.n_players, game.model.n_results
    assert n_players <= MOST_PLAYERS
    terms = np.tile(np.arange(n_players), (2, 1))
    if columns.has_pairs:
        terms = np.hstack([terms, np.tril_indices(n_players, -1)])
        model = replace(model, bases=np.append(model.bases, 0))  # the spare register
    is_wanted = (terms[0] == terms[1]) | columns.wants(*terms)
    # No column takes a sum whose output is past the last.
    outputs = np.where(is_wanted, np.arange(n_results)[:, None], n_results).ravel()

    work = len(rows) * cube_work(game, n_players, columns.has_pairs)
    n_chunks = min(work / least_chunk_work, _MOST_CHUNKS)
    chunks = game.background_chunks(len(rows), n_chunks, len(outputs))
    background = game.background.take(slice(rows.start, rows.stop))
    return Cubes(
        walk=game.trees.walk(chunks, len(outputs)),
        model=model,
        players=game.players.astype(np.uint32),
        n_players=n_players,
        n_terms=terms.shape[1],
        coalition_weights=_coalition_weights(game.presence),
        pair_weights=_pair_weights(game.presence) if columns.has_pairs else None,
        background=background.keys(game.trees.encoding),
        weights=background.shares,
        first_pick=game.n_inputs * game.has_picks,
        sums=Sums(np.tile(outputs, len(chunks)), np.tile(terms, n_results * len(chunks))),
        work=work,
    )


@cache
def _coalition_weights(presence: Presence) -> NDArray[Any]:
    weights = np.zeros((MOST_PLAYERS + 1, MOST_PLAYERS + 1), record("CoalitionWeights"))
    for n in range(1, MOST_PLAYERS + 1):
        none, one, _ = _joining_weights(n - 1, presence)
        weights["all"][n], weights["members"][n] = none, none + one
    return weights


@cache
def _pair_weights(presence: Presence) -> NDArray[Any]:
    weights = np.zeros((MOST_PLAYERS + 1, MOST_PLAYERS + 1), record("PairWeights"))
    for n in range(2, MOST_PLAYERS + 1):
        none, one, both = _joining_weights(n - 2, presence)
        weights["by_members"][n] = np.hstack([none, -none - one, none + 2 * one + both])
    return weights


def _joining_weights(n_others: int, presence: Presence) -> list[Floats]:
    """Returns a coalition's weight if it holds 0, 1 or 2 players besides some of ``n_others``.

    Each array is by the coalition's members outside the lanes, and then by lane.
    """
    in_lane = np.array([lane.bit_count() for lane in range(constant("kWarpThreads"))])
    sizes = np.arange(MOST_PLAYERS + 1)[:, None] + in_lane
    # At k is the weight of joining k of the others. The last two zeros are read for k below 0.
    joining = np.zeros(sizes.max() + 3)
    joining[: n_others + 1] = [
        1 / ((n_others + 1) * comb(n_others, k))
        if presence is None
        else presence**k * (1 - presence) ** (n_others - k)
        for k in range(n_others + 1)
    ]
    return [joining[sizes - n_members] for n_members in range(3)]
