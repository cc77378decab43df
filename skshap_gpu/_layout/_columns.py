"""The columns of a result, and the sums that add up to each column."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from skshap_gpu._common import Flags, Floats, Indices, spread, starts_of

Pairs = tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Columns:
    """One block of columns for each output.

    A block has a column for each group of features, then one for each pair of groups, then the
    bias. A pair's column takes half of its value from each of its groups, so the block's sum
    stays the same. With ``pairs="matrix"`` a block is instead the whole symmetric matrix.
    """

    group_of: Indices  # by feature
    n_groups: int
    n_outputs: int
    pairs: Literal["all", "matrix"] | Pairs = ()
    include_bias: bool = False
    # For each player that stands for several features, the groups of those features. Each group
    # gets an equal part of the player's value. Columns with such players have no pairs.
    shared: Mapping[int, Indices] = field(default_factory=dict)
    # If not None, a block has only the columns at these sorted places, including any bias.
    kept: Indices | None = None
    # Whether the blocks are interleaved, as in shap's shape. There is then no bias.
    outputs_last: bool = False

    def for_forest(
        self, places: Indices, n_features: int, shared: Mapping[int, Sequence[int]]
    ) -> Columns:
        """Returns the same columns, for a forest whose first features are those at ``places``.

        Any further features of the forest give their credit to one of the first, or divide their
        credit among several as ``shared`` says.
        """
        group_of = np.zeros(n_features, np.int64)
        group_of[: len(places)] = self.group_of[places]
        if np.array_equal(group_of, self.group_of) and not shared:
            return self
        groups = {player: group_of[list(features)] for player, features in shared.items()}
        return replace(self, group_of=group_of, shared=groups)

    @property
    def has_pairs(self) -> bool:
        return bool(self.pairs)

    @cached_property
    def pair_choice(self) -> Hashable:
        """A key that is equal for columns that want the same pairs, and so can share a layout."""
        if not self.has_pairs:
            return "no pairs"
        return self.pairs if isinstance(self.pairs, tuple) else "all", self.group_of.tobytes()

    @cached_property
    def block_width(self) -> int:
        return self.whole_width if self.kept is None else len(self.kept)

    @cached_property
    def whole_width(self) -> int:
        n = self.n_groups
        if self.pairs == "matrix":
            return n * n
        n_pairs = n * (n - 1) // 2 if self.pairs == "all" else len(self.pairs)
        return n + n_pairs + self.include_bias

    @cached_property
    def count(self) -> int:
        return self.n_outputs * self.block_width

    @property
    def bias_columns(self) -> slice:
        return slice(self.block_width - 1, None, self.block_width)

    def by_column(self, by_output: Floats) -> Floats:
        """Takes one number for each output, and repeats it for each of that output's columns."""
        entries, count = by_output[: self.n_outputs], self.block_width
        return np.tile(entries, count) if self.outputs_last else np.repeat(entries, count)

    def places_in_whole(self) -> Indices:
        """Returns the position that each kept column would have if all columns were kept."""
        kept = np.arange(self.whole_width) if self.kept is None else self.kept
        return (np.arange(self.n_outputs)[:, None] * self.whole_width + kept).ravel()

    def above_diagonal(self, columns: Indices) -> Indices:
        """Returns these columns, with any below a matrix's diagonal replaced by its mirror."""
        if self.pairs != "matrix" or self.kept is not None:
            return columns
        stride = self.n_outputs if self.outputs_last else 1
        row, column = np.divmod(columns // stride % self.block_width, self.n_groups)
        return columns - (row - column).clip(0) * (self.n_groups - 1) * stride

    def wants(self, first: Indices, second: Indices) -> Flags:
        """Returns, for each pair of features, whether some column needs the pair's interaction."""
        return self._pair_places(self.group_of[first], self.group_of[second]) >= 0

    @cached_property
    def is_paired(self) -> Flags:
        """Whether each feature is in any wanted pair."""
        if isinstance(self.pairs, str) or not self.pairs:
            return np.full(len(self.group_of), self.has_pairs)
        return np.isin(self.group_of, self.pairs)

    def addends(
        self, output: Indices, first: Indices, second: Indices
    ) -> tuple[Indices, Indices, Floats]:
        """Returns where each of these sums goes, as (which sum, column, factor).

        A sum is one feature's value, if ``first == second``, or a wanted pair's interaction.
        """
        real = output < self.n_outputs  # the last of several outputs per tree may be padding
        single = np.flatnonzero(real & (first == second))
        pair = np.flatnonzero(real & (first != second))
        a, b, n = self.group_of[first[pair]], self.group_of[second[pair]], self.n_groups
        if self.pairs == "matrix":
            stride, shared = n + 1, [(pair, a * n + b, 0.5), (pair, b * n + a, 0.5)]
        else:
            stride, shared = 1, [(pair, n + self._pair_places(a, b), 1.0)]
        which, group, share = self._groups_credited(first[single])
        alone = (single[which], group * stride, share)
        parts: list[tuple[Indices, Indices, Floats | float]]
        parts = [alone, *shared, (pair, a * stride, -0.5), (pair, b * stride, -0.5)]
        sums, places = (np.concatenate([part[i] for part in parts]) for i in (0, 1))
        factors = np.concatenate([np.full(len(part[0]), part[2]) for part in parts])
        if self.kept is not None:
            is_kept = np.isin(places, self.kept)  # a walk also has slots that stay zero
            sums, factors = sums[is_kept], factors[is_kept]
            places = self.kept.searchsorted(places[is_kept])
        if self.outputs_last:
            return sums, places * self.n_outputs + output[sums], factors
        return sums, output[sums] * self.block_width + places, factors

    def _groups_credited(self, players: Indices) -> tuple[Indices, Indices, Floats | float]:
        """Returns each credit as (which of the players, a group, its share)."""
        if not self.shared:
            return np.arange(len(players)), self.group_of[players], 1.0
        groups = [self.shared.get(p, self.group_of[p : p + 1]) for p in range(len(self.group_of))]
        counts = np.array(list(map(len, groups)))
        which, place = spread(counts[players])
        player = players[which]
        return which, np.concatenate(groups)[starts_of(counts)[player] + place], 1 / counts[player]

    def _pair_places(self, a: Indices, b: Indices) -> Indices:
        """Returns the place of each pair of groups among the pairs, or -1."""
        low, high, n = np.minimum(a, b), np.maximum(a, b), self.n_groups
        if isinstance(self.pairs, str):
            return np.where(low == high, -1, low * (2 * n - low - 1) // 2 + high - low - 1)
        if not self.pairs:
            return np.full(len(a), -1)
        listed = np.sort(self.pairs, axis=1) @ [n, 1]
        order = np.argsort(listed)
        place = order[listed.searchsorted(low * n + high, sorter=order).clip(max=len(order) - 1)]
        return np.where(listed[place] == low * n + high, place, -1)
