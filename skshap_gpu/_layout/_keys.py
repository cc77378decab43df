"""Turns every library's way of routing a row into comparisons of small integers.

A value's key is its rank among the thresholds at which some split changes its answer. Rounding to
float32, missing-value markers and category codes all come down to where those thresholds lie, so
the engines know nothing of them.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._basics._ragged import starts_of
from skshap_gpu._forest import LEAF, ZERO_BAND, Flags, Floats, Forest, Indices
from skshap_gpu._machine._structs import Struct, record


@dataclass(frozen=True, eq=False)
class Encoding(Struct):
    columns: NDArray[np.void]
    thresholds: Floats
    n_columns: int
    key_shift: int


class Keys:
    """A forest's key columns, and for each node the test of whether a row goes first.

    The first child is the one with less cover: float32 holds a share near 0 to full precision,
    but not one near 1.
    """

    columns: NDArray[np.void]

    def __init__(self, forest: Forest) -> None:
        self._forest = forest
        splits = np.flatnonzero(forest.left != LEAF)
        self.right_is_first = np.zeros(len(forest.left), bool)
        self.right_is_first[splits] = (
            forest.cover[forest.right[splits]] < forest.cover[forest.left[splits]]
        )
        self.column, self.low, self.span = np.zeros((3, len(forest.left)), np.int64)
        self._assign_columns(splits)

        numeric = splits[~forest.is_categorical[splits]]
        owner = np.repeat(np.arange(len(forest.left)), np.diff(forest.category_start))
        listed = forest.is_categorical[owner] & (forest.left[owner] != LEAF)
        owner, code = owner[listed], forest.categories[listed].astype(np.float64)
        below_code = np.where(
            (code == 0) & forest.truncates_negatives, -1, np.nextafter(code, -np.inf)
        )
        ranks = self._rank_thresholds(
            np.concatenate([numeric, owner, owner]),
            np.concatenate([forest.threshold[numeric], below_code, np.nextafter(code + 1, 0)]),
        )
        threshold_rank, below_rank, code_rank = np.split(
            ranks, np.cumsum([len(numeric), len(code)])
        )

        self._choose_missing_keys(splits, numeric, threshold_rank)
        n_keys = 1 + max(
            self.columns[name].max(initial=0) for name in ("n_thresholds", "missing_key")
        )
        self.bits = next(bits for bits in (8, 16, 32) if n_keys <= 2**bits)
        self._make_ranges(numeric, threshold_rank)
        reachable = below_rank < code_rank  # float32 cannot hold every code
        self._make_sets(
            splits[forest.is_categorical[splits]], owner[reachable], code_rank[reachable]
        )
        self.encoding = Encoding(self.columns, self.thresholds, len(self.columns), 32 - self.bits)

    def _assign_columns(self, splits: Indices) -> None:
        forest = self._forest
        way = 4 * forest.feature + 2 * forest.is_categorical + forest.zero_is_missing
        ways, self.column[splits] = np.unique(way[splits], return_inverse=True)
        self.columns = np.zeros(len(ways), record("KeyColumn"))
        self.columns["feature"] = ways // 4
        self.columns["player"] = forest.player_of[ways // 4]
        self.columns["position"] = np.unique(ways // 4, return_inverse=True)[1]
        zero: Flags = ways % 2 == 1
        low = np.where(zero, -ZERO_BAND, forest.missing_value)
        high = np.where(zero, ZERO_BAND, forest.missing_value)
        self.columns["gap_low"] = np.where(np.isnan(low), np.inf, -self._largest_input(-low))
        self.columns["gap_high"] = np.where(np.isnan(high), -np.inf, self._largest_input(high))

    def _largest_input(self, bound: Floats) -> Floats:
        """The largest float64 that the model sees as at most ``bound``."""
        if not self._forest.float32_input:
            return bound
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            nearest = bound.astype(np.float32)
            low = np.where(nearest > bound, np.nextafter(nearest, np.float32(-np.inf)), nearest)
            high = np.nextafter(low, np.float32(np.inf))
            # Rounding treats infinity as the power of two after the largest float32.
            middle = np.clip(np.array([low, high], np.float64), -(2.0**128), 2.0**128).mean(axis=0)
            bound = np.where(
                middle.astype(np.float32) == low, middle, np.nextafter(middle, -np.inf)
            )
        return np.where(low == np.inf, np.inf, bound)

    def _rank_thresholds(self, nodes: Indices, bounds: Floats) -> Indices:
        """Collects each column's distinct thresholds, and returns each bound's rank there."""
        values, value_rank = np.unique(self._largest_input(bounds), return_inverse=True)
        column = self.column[nodes]
        distinct, rank = np.unique(column * len(values) + value_rank, return_inverse=True)
        owner, value = np.divmod(distinct, max(len(values), 1))
        self.thresholds = values[value]
        self.columns["n_thresholds"] = np.bincount(owner, minlength=len(self.columns))
        self.columns["first_threshold"] = starts_of(self.columns["n_thresholds"])[:-1]
        return rank - self.columns["first_threshold"][column]

    def _choose_missing_keys(self, splits: Indices, numeric: Indices, rank: Indices) -> None:
        """A column that had no gaps in training tends to send them the way of some number. They
        can then share its key, which saves the tables a test."""
        goes_left = self._forest.missing_left
        lowest, highest = np.zeros((2, len(self.columns)), np.int64)
        highest[self.column[numeric]] = self.columns["n_thresholds"][self.column[numeric]]
        highest[self.column[splits[goes_left[splits] & self._forest.is_categorical[splits]]]] = -1
        left = goes_left[numeric]
        np.maximum.at(lowest, self.column[numeric[~left]], rank[~left] + 1)
        np.minimum.at(highest, self.column[numeric[left]], rank[left])
        own = self.columns["n_thresholds"] + 1
        self.columns["missing_key"] = np.where(lowest <= highest, lowest, own)

    def _last_key(self, nodes: Indices) -> Indices:
        columns = self.columns
        last = np.maximum(columns["n_thresholds"], columns["missing_key"])
        return last.astype(np.int64)[self.column[nodes]]

    def _own_missing_key(self, nodes: Indices) -> Indices:
        """Or 0 where gaps share a key."""
        key = self.columns["missing_key"].astype(np.int64)
        return np.where(key > self.columns["n_thresholds"], key, 0)[self.column[nodes]]

    def _make_ranges(self, nodes: Indices, threshold_rank: Indices) -> None:
        """On a circle of keys, either child's keys form an arc, with or without the missing key."""
        circle = 2**self.bits
        left_start = np.where(self._forest.missing_left[nodes], self._own_missing_key(nodes), 0)
        right_start = threshold_rank + 1
        flipped = self.right_is_first[nodes]
        start = np.where(flipped, right_start, left_start)
        end = np.where(flipped, left_start, right_start)
        self.low[nodes] = start << (32 - self.bits)
        self.span[nodes] = (end - start) % circle << (32 - self.bits)

    def _make_sets(self, nodes: Indices, member_node: Indices, member_key: Indices) -> None:
        n_words = self._last_key(nodes) // 32 + 1
        self.span[nodes], self.low[nodes] = n_words, starts_of(n_words)[:-1]
        with_missing = nodes[self._forest.missing_left[nodes]]
        node = np.concatenate([member_node, with_missing])
        key = np.concatenate([member_key, self._last_key(with_missing)])
        self.sets = np.zeros(n_words.sum(), np.uint32)
        np.bitwise_or.at(self.sets, self.low[node] + key // 32, (1 << key % 32).astype(np.uint32))
        self.sets[np.repeat(self.right_is_first[nodes], n_words)] ^= np.uint32(2**32 - 1)
        short = nodes[n_words == 1]
        self.low[short] = self.sets[self.low[short]]
