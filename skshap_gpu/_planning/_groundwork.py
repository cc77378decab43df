"""What planning works out about a forest, and building then needs again."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from skshap_gpu._common import Flags, Floats, Indices
from skshap_gpu._forest._links import PROBABILITY
from skshap_gpu._forest._trees import LEAF, Forest, median_leaves
from skshap_gpu._layout._background import TILE_ROWS
from skshap_gpu._layout._background_walk import table_features
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._descent import DescentTrees
from skshap_gpu._layout._prediction import lay_out_prediction
from skshap_gpu._layout._program import Presence, Program
from skshap_gpu._layout._slots import find_pairs
from skshap_gpu._layout._splits import MOST_SHALLOW_DEPTH, Keys, Splits, order_splits
from skshap_gpu._layout._tables import Patches
from skshap_gpu._planning._cache import Cache
from skshap_gpu._planning._request import Request, Tuning

_FLOAT32_RANGE = 1e25  # below the largest leaf, with room for digits and for coalitions' weights
_LEAST_ZERO_SHARE = 1 / 8  # of a tree's cover, so that a typical leaf of zero costs only three bits
# A layout's share of the budget for leaves' tables is this many times its Tuning.table_share. With
# less, a link's usual ten stand-ins lose those tables, and take three times as long.
_SHARED_BUDGETS = 3
_LARGE_TREE_SPLITS = 1024  # boosters seldom pass it, and fully grown trees mostly do


class OrderedForest:
    """A forest with its splits in the order of the walks, which every method starts from.

    Only the trees that feed the request's outputs are ordered.
    """

    def __init__(self, forest: Forest, request: Request) -> None:
        self.forest, self._request = forest, request
        self._splits_by_width: Cache[int, Splits] = Cache()

    @property
    def outputs(self) -> Indices:
        return self._request.outputs

    def splits(self, width: int = 1) -> Splits:
        """``width`` outputs share each tree."""
        return self._splits_by_width.get(
            width, lambda: self.order(range(self.forest.n_trees), width)
        )

    def order(self, trees: range, width: int) -> Splits:
        return order_splits(self.keys, self.outputs, self._typical_leaves, width, trees)

    @cached_property
    def centre(self) -> Floats:
        """The raw outputs to which the leaves of every layout are added."""
        return self.forest.total(self._typical_leaves)[self.outputs]

    @cached_property
    def prediction(self) -> Program | None:
        """A program whose blocks add up to the leaves, or None if no tree has a split."""
        return lay_out_prediction(splits) if len(splits := self.splits()) else None

    def meeting_pairs(self) -> Indices:
        """Returns the pairs of features that share a path, as (2, pairs). No others interact."""
        n_features = self.forest.n_features
        return find_pairs(self.splits(), Columns(np.arange(n_features), n_features, 1, "all"))[0]

    @cached_property
    def keys(self) -> Keys:
        return Keys(self.forest, self._request.players)

    @cached_property
    def _typical_leaves(self) -> Floats:
        """A leaf is laid out as its distance from its tree's typical one, so that float32 holds it
        well. A huge leaf that no background row reaches has no say in what is typical."""
        forest, background = self.forest, self._request.background
        if background is None:
            # The methods skip a leaf that is the typical one.
            return np.where(_is_often_zero(forest), 0, forest.tree_means)
        medians = median_leaves(forest, background, forest.used_features)
        if forest.largest_leaf > _FLOAT32_RANGE * max(1, np.abs(medians).max(initial=0)):
            raise ValueError(
                f"This model has a leaf of {forest.largest_leaf:.1g}, which would swamp its "
                f"others: values below {forest.largest_leaf / _FLOAT32_RANGE:.1g} would be lost. "
                "Its training has probably diverged, so use a smaller learning rate, or more "
                "regularization."
            )
        return medians


def _is_often_zero(forest: Forest) -> Flags:
    """Returns whether much of each tree's cover ends in zeros, as (trees, leaf width).

    A rare zero must not count as typical. The other leaves may be large and close together, and
    float32 would then lose their differences.
    """
    lowest, highest = forest.leaf_bounds[:, 0], forest.leaf_bounds[:, 1]
    may_be = (lowest == 0) & (forest.tree_means <= (1 - _LEAST_ZERO_SHARE) * highest)
    if forest.link == PROBABILITY or not may_be.any():  # a probability is never large
        return may_be
    cover, roots = forest.cover[:, None] * (forest.left == LEAF)[:, None], forest.tree_start[:-1]
    of_zeros = np.add.reduceat(cover * (forest.value == 0), roots)
    return may_be & (of_zeros >= _LEAST_ZERO_SHARE * np.add.reduceat(cover, roots))


@dataclass(eq=False)
class Groundwork:
    """What the methods need to know of some trees, for one choice of pairs.

    None of it depends on a background, so requests that differ only in theirs share one of these.
    """

    ordered: OrderedForest
    outputs: range | None  # a run of the ordered forest's outputs, or None for all of them
    columns: Columns
    presence: Presence
    tuning: Tuning
    _descents: Cache[tuple[range, int], DescentTrees] = field(default_factory=Cache, init=False)
    # A program for each choice of columns and each part, of those whose rows bring their weights.
    weighing_programs: Cache[tuple[Columns, int], Program] = field(
        default_factory=Cache, init=False
    )

    @cached_property
    def splits(self) -> Splits:
        splits = self.ordered.splits()
        return splits if self.outputs is None else splits.of_outputs(self.outputs)

    @property
    def has_large_trees(self) -> bool:
        """Large trees have few patches in common, and a pair of rows visits little of each."""
        return len(self.splits) > _LARGE_TREE_SPLITS * self.splits.n_trees

    @property
    def table_bytes(self) -> int:
        return int(self.tuning.table_bytes * self.tuning.table_share)

    @cached_property
    def patches(self) -> Patches:
        return Patches(self.splits, self.columns, self.presence, self.table_bytes)

    @cached_property
    def untabled(self) -> Splits:
        """The splits that lead to the leaves that are in no patch."""
        return self.splits.without(self.patches.is_tabled)

    def walked(self, has_tables: bool, width: int = 1) -> Splits:
        """Returns the splits that a walk has to take."""
        if has_tables:
            return self.untabled
        return self.splits if width == 1 else self.ordered.splits(width)

    def wants_tables(self, n_rows: int) -> bool:
        """A deep forest of many classes has few leaves for each, and against few rows those have
        short lists of patterns. Tables of either kind would triple its set-up, for little speed."""
        is_sparse = self.ordered.forest.leaf_width > 1 and self.splits.depth > MOST_SHALLOW_DEPTH
        return not is_sparse or n_rows > TILE_ROWS

    def leaf_table_features(self, walked: Splits, n_rows: int, spare_bytes: int = 0) -> int:
        """Returns the most features on the path of a leaf that gets a table of its own."""
        if not self.wants_tables(n_rows):
            return 0
        tuning = self.tuning
        budget = tuning.leaf_table_bytes * min(1, _SHARED_BUDGETS * tuning.table_share)
        leaf_counts = walked.leaf_counts[:, : tuning.leaf_table_features + 1]
        return table_features(leaf_counts, self.columns, budget + spare_bytes)

    def descent(self, trees: range, n_targets: int) -> DescentTrees:
        return self._descents.get(
            (trees, n_targets),
            lambda: DescentTrees(self.splits.take(trees), self.columns, self.presence, n_targets),
        )

    def drop_patches(self, has_tables: bool) -> None:
        """Frees what is of no use once the tables have been filled, or been decided against."""
        for name in ("patches",) if has_tables else ("patches", "untabled"):
            vars(self).pop(name, None)
