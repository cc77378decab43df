"""A forest in the order of the walks: its thresholds as ranks, and its splits in pre-order."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Flags, Floats, Indices, starts_of
from skshap_gpu._forest._trees import Forest
from skshap_gpu._machine._native import Struct, constant, host_module, record
from skshap_gpu._machine._resources import preparing_threads

MOST_WIDTH = constant("kMostWidth")
MOST_SHALLOW_DEPTH = 16  # boosters seldom pass it, and fully grown trees nearly always do


@dataclass(frozen=True, eq=False)
class Encoding(Struct):
    """What an engine needs to turn input values into keys."""

    columns: NDArray[np.void]
    thresholds: Floats
    n_columns: int
    key_shift: int


class Keys:
    """Holds each used feature's sorted thresholds. A value's key is its rank among them."""

    def __init__(self, forest: Forest, player_of: Indices | None = None) -> None:
        """``player_of`` takes the place of the forest's own ``players``."""
        features, starts, nodes = forest.splits_by_feature
        player_of = forest.players if player_of is None else player_of
        players = features if player_of is None else player_of[features]
        self.forest = forest  # which the native keys point into
        self.native, columns, thresholds, sets, key_shift = host_module().rank_thresholds(
            forest.packed, features, starts, nodes, players, preparing_threads()
        )
        self.columns = np.frombuffer(columns, record("KeyColumn"))
        self.sets = np.frombuffer(sets, np.uint32)
        self.encoding = Encoding(
            self.columns, np.frombuffer(thresholds), len(self.columns), key_shift
        )


@dataclass(frozen=True, eq=False)
class Splits:
    """Trees with their splits in pre-order, from which every method is laid out.

    Each tree here feeds one output, or ``width`` outputs that share a walk.
    """

    trees: NDArray[Any]  # OrderedTree of csrc/layout/records.h, sorted by output, each with a split
    width: int
    scales: Floats  # by output, the power of two that its leaves were divided by
    keys: Keys
    owner: object  # keeps alive the native memory that the trees point to

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def starts(self) -> Indices:
        """The place where each tree's splits start, if all lie end to end."""
        return starts_of(self.trees["n_splits"])

    @property
    def n_trees(self) -> int:
        return len(self.trees)

    @property
    def depth(self) -> int:
        return int(self.trees["depth"].max(initial=0))

    @property
    def outputs(self) -> Indices:
        """The first output that each tree feeds."""
        return self.trees["output"].astype(np.int64)

    @cached_property
    def leaf_counts(self) -> Indices:
        """Each tree's count of non-zero leaves, by the number of features on the leaf's path."""
        counts = np.zeros((self.n_trees, self.trees["most_features"].max() + 1), np.int64)
        host_module().count_leaves(self.trees, counts, preparing_threads())
        return counts

    @cached_property
    def path_walk_records(self) -> NDArray[Any]:
        """The path walk's record of each split, which layouts with and without pairs share."""
        native, records = host_module(), np.empty(len(self), record("Split", self.width))
        write = native.write_narrow_splits if self.width == 1 else native.write_wide_splits
        # The outputs of one tree read the same leaves, which are then still in the cache.
        order = np.argsort(self.trees["source"], kind="stable")
        write(self.trees[order], self.starts[order], records, preparing_threads())
        return records

    def take(self, run: range) -> Splits:
        if len(run) == self.n_trees:
            return self
        return replace(self, trees=self.trees[run.start : run.stop])

    def of_outputs(self, outputs: range) -> Splits:
        """Returns the trees of some outputs, as if those were the only ones."""
        trees = self.trees[(self.outputs >= outputs.start) & (self.outputs < outputs.stop)]
        trees["output"] -= outputs.start
        return replace(self, trees=trees, scales=self.scales[outputs.start : outputs.stop])

    def without(self, leaves: Flags) -> Splits:
        """Returns the trees with the flagged leaves set to zero, and all-zero branches dropped.

        ``leaves`` has the shape (splits, 2), with a flag for each child of each split.
        """
        trees = self.trees.copy()
        owner = host_module().clear_leaves(trees, self.starts, leaves, preparing_threads())
        return replace(self, trees=trees[trees["n_splits"] > 0], owner=owner)


def order_splits(
    keys: Keys, outputs: Indices, centres: Floats, width: int, sources: range
) -> Splits:
    """Returns the ``Splits`` of the trees in ``sources`` that feed some of the ``outputs``.

    ``centres`` has a typical leaf of each tree, as (trees, leaf width).
    """
    forest, n_blocks = keys.forest, -(-len(outputs) // width)
    place = np.full(forest.n_outputs, -1)
    place[outputs] = np.arange(len(outputs))
    fed = place[forest.tree_output[sources, None] + np.arange(forest.leaf_width)]
    source, column = np.nonzero(fed >= 0)
    source, output = source + sources.start, fed[source, column]
    centre = centres[source, column]

    largest = np.zeros(len(outputs))
    spread = np.abs(forest.leaf_bounds[source, :, column] - centre[:, None])
    np.maximum.at(largest, output, np.maximum(*spread.T))
    scales = np.ldexp(1.0, np.frexp(largest)[1])

    # Each block of ``width`` outputs gets a tree for each source that feeds it.
    block, lane = np.divmod(output, width)
    _, first, tree = np.unique(source * n_blocks + block, return_index=True, return_inverse=True)
    trees = np.zeros(len(first), record("OrderedTree"))
    trees["values"], trees["leaf_width"] = forest.value.ctypes.data, forest.leaf_width
    trees["source"], trees["output"], trees["width"] = source[first], block[first] * width, width
    # A lane that the source does not feed repeats a column that it does, times zero.
    trees["value_columns"], trees["scales"] = column[first, None], np.inf
    trees["value_columns"][tree, lane], trees["scales"][tree, lane] = column, scales[output]
    trees["centres"][tree, lane] = centre

    owner = host_module().order_splits(keys.native, trees, preparing_threads())
    kept = np.flatnonzero(trees["n_splits"])
    trees = trees[kept[np.argsort(trees["output"][kept], kind="stable")]]
    return Splits(trees, width, scales, keys, owner)
