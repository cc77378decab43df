"""The game that the cubes solve exactly, and the chains by sampling."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices
from skshap_gpu._layout._background import Background
from skshap_gpu._layout._descent import count_steps
from skshap_gpu._layout._program import Presence
from skshap_gpu._layout._whole_model import JoinedTrees, WholeModel
from skshap_gpu._machine._native import record

_COMPARED_ROWS = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class Game:
    """A coalition's worth is the link's output when the coalition's features come from the
    explained row and the others from a background row, averaged over the background."""

    trees: JoinedTrees
    model: WholeModel
    scales: Floats  # by result, to restore its size
    players: Indices  # by key column, numbered from 0
    features: Indices  # one feature of each player
    background: Background
    presence: Presence
    has_picks: bool  # whether the worth is a loss, for which each row brings its label

    @property
    def n_players(self) -> int:
        return len(self.features)

    @property
    def n_inputs(self) -> int:
        """The input's columns of features, which anything else that a row brings comes after."""
        return int(self.background.rows.shape[1])

    @property
    def node_registers(self) -> Indices:
        """The register that each of the model's nodes adds to. The first node adds nothing."""
        registers = np.concatenate([[0], self.model.tree_registers])
        return np.repeat(registers, np.concatenate([[1], self.trees.n_splits]))

    def largest_leaves(self, leaves: Floats) -> Floats:
        """Takes numbers as (nodes, sides), and returns the size of each tree's largest."""
        return np.maximum.reduceat(np.abs(leaves).ravel(), 2 * self.model.roots.astype(np.int64))

    def sum_by_register(self, by_tree: Floats) -> Floats:
        return np.bincount(self.model.tree_registers, by_tree, self.model.n_registers).astype(float)

    @staticmethod
    def background_chunks(n_rows: int, most_chunks: float, n_slots: int) -> NDArray[Any]:
        """Returns chunks that divide this many of the background's rows evenly."""
        n_chunks = max(1, min(int(most_chunks), n_rows))
        bounds = n_rows * np.arange(n_chunks + 1) // n_chunks
        chunks = np.zeros(n_chunks, record("Chunk"))
        chunks["begin"], chunks["end"], chunks["n_slots"] = bounds[:-1], bounds[1:], n_slots
        chunks["first_slot"] = np.arange(n_chunks) * n_slots
        return chunks

    @cached_property
    def n_steps(self) -> float:
        """About how many splits a pair of rows visits."""
        return float(count_steps(self.trees.n_splits).sum())

    @cached_property
    def usual_differences(self) -> Indices:
        """The number of players in which some pairs of the background's rows differ.

        Explained rows should differ from the background about as much. A background with too few
        rows to show that is taken to differ in every player.
        """
        n_rows = len(self.background.rows)
        if n_rows < _COMPARED_ROWS // 4:
            return np.array([self.n_players])
        some = self.background.take(slice(None, None, -(-n_rows // _COMPARED_ROWS)))
        keys = some.keys(self.trees.encoding)[:, : len(some.rows)]
        differs = np.zeros((self.n_players, len(some.rows)), bool)
        np.logical_or.at(differs, self.players, keys != np.roll(keys, 1, axis=1))
        counts = differs.sum(axis=0)
        return counts if counts.any() else np.array([self.n_players])
