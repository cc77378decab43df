"""Lays out the chains of csrc/methods/chains."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices
from skshap_gpu._layout._game import Game
from skshap_gpu._layout._program import Method, Sums, Walk
from skshap_gpu._layout._whole_model import WholeModel
from skshap_gpu._machine._native import constant, host_address, record

ORDERS = constant("kOrders")

# The cost of one split for one pair of rows, of one player in which they differ, and of one
# register for such a player. The unit of work is one split of a walk.
_STEP_WORK, _PLAYER_WORK, _REGISTER_WORK = 10, 30, 70
# Chunks let a few rows use many multiprocessors, but each chunk needs separate sums.
_MOST_CHUNKS, _MOST_SLOTS = 16, 2**14
# A user's columns may come from the same seed. Without this, shuffling would sort by one of them.
_SALT = 0x5AB1E
# The range of a sum of digits over all trees. It leaves room for the difference of two sums.
_DIGIT_RANGE = 2**30 - 2**22


@dataclass(frozen=True, eq=False, kw_only=True)
class Chains(Method):
    """The method that estimates values through a link, by switching the players from a background
    row to the explained row in random orders."""

    name = "chains"
    least_rows = 1

    walk: Walk
    model: WholeModel
    players: NDArray[np.uint32]
    groups: NDArray[np.uint32]
    n_groups: int
    n_sums: int
    nodes: NDArray[Any]
    later_digits: NDArray[np.int32]
    units: Floats
    background: NDArray[np.uint32]
    weights: NDArray[np.float32]
    seed: int
    is_banzhaf: bool
    is_beyond_rescaled: bool
    first_draw: int
    first_pick: int

    @property
    def n_columns(self) -> int:
        return len(self.players)

    @property
    def n_players(self) -> int:
        return len(self.groups)

    @property
    def has_categories(self) -> bool:
        return len(self.walk.sets) > 0

    @property
    def n_digits(self) -> int:
        return int(self.units.shape[1])

    @property
    def n_background(self) -> int:
        return len(self.background)

    @property
    def memory_bytes(self) -> int:
        """The bytes that a row needs if it differs from a background row in every player."""
        n_states, n_registers = self.n_players + 1, self.model.n_registers
        words = (
            2 * ORDERS * self.walk.depth,  # the forks on the way to a leaf
            *(self.n_columns, n_states, n_states, n_states),  # the pair's keys and its places
            ORDERS * n_states,  # the times
            ORDERS * n_states * n_registers * self.n_digits,  # the jumps
            4 * ORDERS * n_registers,  # the link's cells
            n_states,  # Banzhaf's weights
        )
        line = record("ArenaLine").itemsize
        return sum(-(-4 * count // line) * line for count in words)


def chain_work(game: Game, n_differing: Any) -> float:
    """Returns the work for one draw, if the two rows differ in about this many players."""
    per_player = _PLAYER_WORK + _REGISTER_WORK * game.model.n_registers
    return _STEP_WORK * game.n_steps + float(np.mean(n_differing)) * per_player + len(game.players)


class ChainTrees:
    """The trees and the background as the chains read them, for any grouping of the players."""

    def __init__(
        self,
        game: Game,
        resolutions: Floats,
        copies: Indices,
        n_drawn: int,
        seed: int,
        is_beyond_rescaled: bool,
    ) -> None:
        """``resolutions`` has the error that each register may have. Each row of the background is
        divided into its number of ``copies``, of which at most ``n_drawn`` in all will be drawn."""
        self._game, self._seed, self._is_beyond_rescaled = game, seed, is_beyond_rescaled
        digits, self._units = _as_digits(game, resolutions)
        self._nodes, self._later_digits = _chain_nodes(game.model, digits), digits[..., 1:].copy()
        whole, n_copies = game.background, int(copies.sum())
        rows = np.repeat(np.arange(len(copies)), copies)[_shuffled(n_copies, seed)[:n_drawn]]
        drawn = whole.take(rows)
        self._keys = np.ascontiguousarray(drawn.keys(game.trees.encoding)[:, : len(rows)].T)
        self._weights = (drawn.shares * n_copies / copies[rows]).astype(np.float32)

    def for_groups(
        self, group_of: Indices, n_sums: int, n_draws: int, least_chunk_work: float
    ) -> Chains:
        """``group_of`` numbers the players' groups from 0. A row brings at most ``n_draws``."""
        game, n_groups = self._game, int(group_of.max()) + 1
        in_order = np.argsort(group_of, kind="stable")
        output, group = np.divmod(np.arange(n_sums * game.model.n_results * n_groups), n_groups)
        work = n_draws * chain_work(game, game.n_players)
        n_chunks = min(work / least_chunk_work, _MOST_CHUNKS, _MOST_SLOTS / len(group))
        chunks = game.background_chunks(n_draws, n_chunks, len(group))
        return Chains(
            walk=replace(game.trees.walk(chunks, 0), depth=game.trees.depth),
            model=replace(game.model, nodes=game.model.nodes[:0]),
            players=np.argsort(in_order)[game.players].astype(np.uint32),
            groups=group_of[in_order].astype(np.uint32),
            n_groups=n_groups,
            n_sums=n_sums,
            nodes=self._nodes,
            later_digits=self._later_digits,
            units=self._units,
            background=self._keys,
            weights=self._weights,
            seed=self._seed,
            is_banzhaf=game.presence is not None,
            is_beyond_rescaled=self._is_beyond_rescaled,
            first_draw=game.n_inputs + 3 * game.has_picks,
            first_pick=game.n_inputs * game.has_picks,
            sums=Sums(np.tile(output, len(chunks)), np.tile(group, (2, len(chunks)))),
            work=work,
        )


def _shuffled(count: int, seed: int) -> Indices:
    """NumPy promises that a bit generator's stream stays the same, but not a Generator's."""
    return np.argsort(np.random.PCG64([seed, _SALT]).random_raw(count), kind="stable")


def _chain_nodes(model: WholeModel, digits: NDArray[np.int32]) -> NDArray[Any]:
    """Returns the nodes, placed so that none lies across two cache lines."""
    size = record("ChainNode").itemsize
    memory = np.zeros((len(digits) + 1) * size, np.uint8)
    nodes = memory[-host_address(memory) % size :][: len(digits) * size].view(record("ChainNode"))
    nodes["test"], nodes["next"] = model.nodes["test"], model.nodes["next"]
    nodes["leaves"] = digits[..., 0].view(np.uint32)
    return nodes


def _as_digits(game: Game, resolutions: Floats) -> tuple[NDArray[np.int32], Floats]:
    """Returns the leaves as (nodes, sides, digits), and the units as (registers, digits).

    Each digit takes as much of what is left as a sum over all the trees has room for. So a few huge
    leaves only cost more digits, and leave the others their precision.
    """
    left, registers = game.model.nodes["values"].copy(), game.node_registers
    digits, units = list[NDArray[np.int32]](), list[Floats]()
    while True:
        largest = game.largest_leaves(left)
        # The trees' roundings are independent, and each is spread evenly up to its largest.
        if digits and (np.sqrt(game.sum_by_register(largest**2) / 3) <= resolutions).all():
            return np.stack(digits, axis=-1), np.stack(units, axis=-1)
        bounds = game.sum_by_register(largest)
        units.append(unit := np.ldexp(1.0, np.frexp(bounds / _DIGIT_RANGE)[1].clip(-900)))
        digit = np.rint(left / unit[registers, None])
        left -= digit * unit[registers, None]
        digits.append(digit.astype(np.int32))
