"""Trees as plain arrays that have been checked, with their predictions, sums and multiples."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from skshap_gpu._common import Flags, Floats, Indices, is_flag
from skshap_gpu._forest._links import IDENTITY, Link
from skshap_gpu._machine._native import Packed, Struct, constant, float_constant, host_module
from skshap_gpu._machine._resources import preparing_threads

LEAF = constant("kLeaf")
# LightGBM's idea of zero: anything this close to it.
ZERO_BAND = float_constant("kZeroBand")
MAX_CATEGORY = MAX_NODES = 2**31 - 1

_ARRAY_TYPES: dict[str, type[np.generic]] = {
    "base": np.float64,
    "tree_start": np.int64,
    "tree_output": np.int64,
    "left": np.int32,
    "right": np.int32,
    "feature": np.int32,
    "threshold": np.float64,
    "missing_left": np.bool_,
    "zero_is_missing": np.bool_,
    "is_categorical": np.bool_,
    "category_start": np.int32,
    "categories": np.int64,
    "cover": np.float64,
    "value": np.float64,
}
_SPLIT_ARRAYS = ("feature", "threshold", "missing_left", "zero_is_missing", "is_categorical")

NodeIndices = NDArray[np.int32]

_BLOCK_CELLS = 2**20  # rows x trees x leaf width in flight at once
_ROWS_FOR_MEDIAN = 31

_PLAIN_ARRAYS = (
    *("tree_output", "feature", "threshold", "missing_left", "zero_is_missing"),
    *("is_categorical", "categories", "cover", "value"),
)


class SplitsByFeature(NamedTuple):
    """The splits on ``features[i]`` are ``nodes[starts[i]:starts[i + 1]]``."""

    features: Indices
    starts: Indices
    nodes: NodeIndices


@dataclass(frozen=True, eq=False, kw_only=True)
class Forest(Struct):
    """A sum of trees, stored as plain arrays that the constructor checks and makes read-only.

    The model's raw output is ``base`` plus the leaf that a row reaches in each tree. Native code
    trusts whatever is built from a ``Forest``, so every index is checked here.

    At a split, a missing value follows ``missing_left``. Any other value goes left if it is at most
    ``threshold`` or, at a categorical split, if its integer part is one of the node's
    ``categories``.
    """

    n_features: int
    base: Floats  # (outputs,)

    # Tree t owns nodes tree_start[t]:tree_start[t + 1], root first. Unreachable nodes are allowed.
    tree_start: Indices
    tree_output: Indices  # the first of the value.shape[1] outputs that the tree feeds

    # One entry per node. Children are positions in these arrays, or LEAF.
    left: NodeIndices
    right: NodeIndices
    feature: NodeIndices
    threshold: Floats
    missing_left: Flags
    zero_is_missing: Flags  # values within ZERO_BAND of zero count as missing at this split
    is_categorical: Flags
    category_start: NodeIndices  # node n has categories[category_start[n]:category_start[n + 1]]
    categories: Indices
    cover: Floats  # training weight; only the ratio between siblings matters
    value: Floats  # (nodes, leaf width), read at leaves only

    float32_input: bool = False  # values are rounded to float32 before any test
    missing_value: float = float("nan")  # a number that means missing, besides NaN
    truncates_negatives: bool = False  # values in (-1, 0) are category 0, not unknown
    # Whether the covers are known. If they are not, only a background can weigh the branches.
    has_cover: bool = True

    link: Link = IDENTITY
    # For each feature, the feature that gets the credit for its splits. Features that credit the
    # same feature are a single player in the Shapley game. None if every feature credits itself.
    players: Indices | None = None

    # The constructor computes these fields while it checks the trees.
    tree_means: Floats = field(init=False)  # the cover-weighted mean leaf, as (trees, leaf width)
    # The lowest and the highest leaf of each tree, as (trees, 2, leaf width).
    leaf_bounds: Floats = field(init=False)
    feature_bound: int = field(init=False)  # one more than the highest feature that is split on

    def __post_init__(self) -> None:
        for name, dtype in _ARRAY_TYPES.items():
            object.__setattr__(self, name, _frozen(name, getattr(self, name), dtype))
        self._check_scalars()
        self._check_players()
        self._check_shapes()
        self._survey()

    @property
    def n_outputs(self) -> int:
        return len(self.base)

    @property
    def n_trees(self) -> int:
        return len(self.tree_output)

    @property
    def leaf_width(self) -> int:
        return int(self.value.shape[1])

    @cached_property
    def packed(self) -> Packed:
        """The forest as the ``Forest`` struct of csrc/forest/records.h, for native code."""
        return self.on_host()

    @cached_property
    def splits_by_feature(self) -> SplitsByFeature:
        nodes = np.empty(np.count_nonzero(self.left != LEAF), np.int32)
        features, starts = host_module().sort_splits_by_feature(
            self.packed, self.feature_bound, nodes, preparing_threads()
        )
        return SplitsByFeature(
            np.frombuffer(features, np.int64), np.frombuffer(starts, np.int64), nodes
        )

    @property
    def used_features(self) -> Indices:
        return self.splits_by_feature.features

    @property
    def player_of(self) -> Indices:
        """The feature that gets the credit for each feature's splits."""
        return np.arange(self.n_features) if self.players is None else self.players

    def total(self, per_tree: Floats) -> Floats:
        """Returns the raw output, given one value per tree as (trees, ..., leaf width)."""
        shape, (outputs, feeders) = per_tree.shape[1:], self._trees_by_outputs
        sums = feeders @ per_tree.reshape(self.n_trees, math.prod(shape))
        total = np.zeros((self.n_outputs, *shape[:-1]))
        np.add.at(total, outputs, np.moveaxis(sums.reshape(len(outputs), *shape), -1, 1))
        return np.ascontiguousarray(np.moveaxis(total, 0, -1)) + self.base

    @cached_property
    def _trees_by_outputs(self) -> tuple[Indices, Any]:
        """The runs of outputs that trees add to, and the trees that add to each run.

        The runs have the shape (runs, leaf width). The trees are a sparse matrix of (runs, trees).
        """
        firsts, run = np.unique(self.tree_output, return_inverse=True)
        cells = np.ones(self.n_trees), (run, np.arange(self.n_trees))
        feeders = sparse.csr_array(cells, shape=(len(firsts), self.n_trees))
        return firsts[:, None] + np.arange(self.leaf_width), feeders

    def reach(self) -> Floats:
        """Bounds on the raw output, as (2, outputs)."""
        return self.total(self.leaf_bounds)

    @cached_property
    def largest_leaf(self) -> float:
        return float(np.abs(self.leaf_bounds).max(initial=0))

    def _check_scalars(self) -> None:
        if not isinstance(self.n_features, int | np.integer) or not 0 < self.n_features < 2**31:
            _damaged("the number of features is out of range")
        if not isinstance(self.missing_value, int | float):
            _damaged("the missing value is not a number")
        if not all(map(is_flag, (self.float32_input, self.truncates_negatives, self.has_cover))):
            _damaged("a rule for reading values is neither true nor false")

    def _check_players(self) -> None:
        if self.players is not None:
            players = _frozen("players", self.players, np.int64)
            object.__setattr__(self, "players", players)
            if players.shape != (self.n_features,) or not _within(players, 0, self.n_features - 1):
                _damaged("a feature's credit goes to one that does not exist")

    def _check_shapes(self) -> None:
        for name in _ARRAY_TYPES:
            if getattr(self, name).ndim != (2 if name == "value" else 1):
                _damaged(f"{name} has the wrong number of dimensions")
        check_size(n_nodes := len(self.left))
        for name in ("right", "cover", "value", *_SPLIT_ARRAYS):
            if len(getattr(self, name)) != n_nodes:
                _damaged(f"{name} does not have one entry per node")
        starts = self.tree_start
        if not _spans(starts, self.n_trees, n_nodes) or (starts[1:] <= starts[:-1]).any():
            _damaged("the trees do not divide the nodes among them")
        if not _spans(self.category_start, n_nodes, len(self.categories)):
            _damaged("the nodes do not divide the categories among them")
        last_output = self.n_outputs - self.leaf_width
        if self.leaf_width < 1 or last_output < 0 or not _within(self.tree_output, 0, last_output):
            _damaged("a tree feeds an output that does not exist")
        if not _within(self.categories, 0, MAX_CATEGORY):
            _damaged("a category code is out of range")
        if not _within(self.base, -1e300, 1e300):
            _damaged("the intercept is not finite")

    def _survey(self) -> None:
        summaries = np.empty((self.n_trees, 3, self.leaf_width))
        try:
            feature_bound = host_module().survey_forest(self.packed, summaries, preparing_threads())
        except ValueError as error:
            _damaged(str(error))
        vars(self).update(
            tree_means=summaries[:, 0], leaf_bounds=summaries[:, 1:], feature_bound=feature_bound
        )


def check_size(n_nodes: int) -> None:
    if n_nodes > MAX_NODES:
        raise ValueError(
            f"The model has {n_nodes:,} nodes, and at most {MAX_NODES:,} can be explained. Train "
            "it with fewer or smaller trees."
        )


def _frozen(name: str, values: Any, dtype: type[np.generic]) -> NDArray[Any]:
    """Returns a read-only array that owns its memory, which takes a copy of any view."""
    array = np.asarray(values)
    if array.size and not np.can_cast(array.dtype, dtype, "same_kind"):
        _damaged(f"{name} holds {array.dtype} values")
    if dtype is np.int32 and array.dtype != dtype and not _within(array, -(2**31), 2**31 - 1):
        _damaged(f"{name} holds a number that is out of range")
    array = np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED", "OWNDATA"])
    array.flags.writeable = False
    return array


def _within(values: NDArray[Any], lowest: Any, highest: Any) -> bool:
    return bool(((values >= lowest) & (values <= highest)).all())


def _spans(starts: NDArray[Any], n_parts: int, total: int) -> bool:
    return len(starts) == n_parts + 1 and starts[0] == 0 and starts[-1] == total


def _damaged(cause: str) -> NoReturn:
    raise ValueError(
        f"The model's trees are not valid: {cause}. Load the model from an undamaged file, or "
        "train it again."
    ) from None


def predict_raw(forest: Forest, rows: Floats, features: Indices | None = None) -> Floats:
    """Returns the raw output, as (rows, outputs).

    The columns of ``rows`` are ``features``, in rising order, or all features if that is None.
    """
    return np.concatenate([forest.total(v) for v in reached_values(forest, rows, features)])


def reached_values(forest: Forest, rows: Floats, features: Indices | None) -> Iterator[Floats]:
    """Yields the leaf values that each block of rows reaches, as (trees, rows, leaf width)."""
    step = max(1, _BLOCK_CELLS // max(1, forest.n_trees * forest.leaf_width))
    column_of = _columns_by_feature(forest, features)
    for start in range(0, max(len(rows), 1), step):
        yield forest.value.take(_find_leaves(forest, rows[start : start + step], column_of), axis=0)


def median_leaves(forest: Forest, rows: Floats, features: Indices) -> Floats:
    """Returns each tree's median leaf over a few of ``rows``, as (trees, leaf width)."""
    spaced = rows[:: -(-len(rows) // _ROWS_FOR_MEDIAN)]
    leaves = _find_leaves(forest, spaced, _columns_by_feature(forest, features))
    return np.median(forest.value.take(leaves, axis=0), axis=1)


def _columns_by_feature(forest: Forest, features: Indices | None) -> NDArray[np.uint32]:
    if features is None:
        return np.arange(forest.feature_bound, dtype=np.uint32)
    column_of, used = np.zeros(forest.feature_bound, np.uint32), forest.used_features
    column_of[used] = features.searchsorted(used)
    return column_of


def _find_leaves(forest: Forest, rows: Floats, column_of: NDArray[np.uint32]) -> NodeIndices:
    """Returns the leaf that each row reaches, as (trees, rows)."""
    with np.errstate(over="ignore"):
        rounded = rows.astype(np.float32) if forest.float32_input else rows
    values = np.require(rounded, np.float64, ["C_CONTIGUOUS", "ALIGNED"])
    leaves = np.empty((forest.n_trees, len(rows)), np.int32)
    host_module().find_leaves(
        forest.packed, values, rows.shape[1], column_of, leaves, preparing_threads()
    )
    return leaves


def scaled(forest: Forest, weight: float) -> Forest:
    if weight == 1:
        return forest
    return replace(forest, base=forest.base * weight, value=forest.value * weight)


def mapped(forest: Forest, factors: Floats) -> Forest:
    """Returns the forest whose outputs are this forest's, times the matrix ``factors``."""
    if forest.leaf_width == forest.n_outputs:
        value = forest.value @ factors
    else:
        firsts = np.repeat(forest.tree_output, np.diff(forest.tree_start))[:, None]
        own = factors[firsts + np.arange(forest.leaf_width)]
        value = np.einsum("nw,nwo->no", forest.value, own)
    first_output = np.zeros_like(forest.tree_output)
    return replace(forest, base=forest.base @ factors, value=value, tree_output=first_output)


def among_outputs(forest: Forest, first: int, n_outputs: int) -> Forest:
    """Returns the forest widened to ``n_outputs``, with its outputs starting at ``first``.

    The added outputs are always zero.
    """
    base = np.pad(forest.base, (first, n_outputs - first - forest.n_outputs))
    return replace(forest, base=base, tree_output=forest.tree_output + first)


def among_features(forest: Forest, places: Indices, n_features: int) -> Forest:
    """Returns the forest for a wider table, in which feature i is the column ``places[i]``."""
    feature = np.where(forest.left == LEAF, 0, places[forest.feature]).astype(np.int32)
    return replace(forest, n_features=n_features, feature=feature)


def conventions(forest: Forest) -> Hashable:
    """Returns a key that is equal for forests that ``added`` can join into one."""
    return (
        (forest.n_features, forest.n_outputs, forest.leaf_width, forest.link, forest.has_cover),
        (forest.float32_input, repr(forest.missing_value), forest.truncates_negatives),
        None if forest.players is None else forest.players.tobytes(),
    )


def added(forests: Sequence[Forest]) -> Forest:
    """Returns one forest with the trees of all the forests, whose ``conventions`` must be equal."""
    if len(forests) == 1:
        return forests[0]
    first_nodes = np.cumsum([0, *(len(forest.left) for forest in forests)])
    check_size(first_nodes[-1])

    def children(side: str) -> NDArray[Any]:
        return np.concatenate(
            [
                np.where(forest.left == LEAF, LEAF, getattr(forest, side) + np.int32(first))
                for forest, first in zip(forests, first_nodes, strict=False)
            ]
        )

    def starts(name: str) -> NDArray[Any]:
        return np.cumsum(np.concatenate([[0], *(np.diff(getattr(f, name)) for f in forests)]))

    plain: dict[str, Any] = {
        name: np.concatenate([getattr(forest, name) for forest in forests])
        for name in _PLAIN_ARRAYS
    }
    return replace(
        forests[0],
        base=np.sum([forest.base for forest in forests], axis=0),
        left=children("left"),
        right=children("right"),
        tree_start=starts("tree_start"),
        category_start=starts("category_start"),
        **plain,
    )


def first_trees(forest: Forest, count: int) -> Forest:
    n_nodes = int(forest.tree_start[count])
    sizes = dict.fromkeys(("left", "right", *_PLAIN_ARRAYS), n_nodes)
    sizes |= {"tree_output": count, "tree_start": count + 1, "category_start": n_nodes + 1}
    sizes["categories"] = int(forest.category_start[n_nodes])
    return replace(forest, **{name: getattr(forest, name)[:size] for name, size in sizes.items()})
