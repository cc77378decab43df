"""Trees as plain arrays, which check every index that native code will trust."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._basics._arrays import Flags, Floats, Indices
from skshap_gpu._forest._links import IDENTITY, Link

LEAF = -1
# LightGBM's idea of zero: anything this close to it.
ZERO_BAND = float(np.float32(1e-35))
MAX_CATEGORY = 2**31 - 1

_ARRAY_TYPES: dict[str, type[np.generic]] = {
    "base": np.float64,
    "tree_start": np.int64,
    "tree_output": np.int64,
    "left": np.int64,
    "right": np.int64,
    "feature": np.int64,
    "threshold": np.float64,
    "missing_left": np.bool_,
    "zero_is_missing": np.bool_,
    "is_categorical": np.bool_,
    "category_start": np.int64,
    "categories": np.int64,
    "cover": np.float64,
    "value": np.float64,
}
_SPLIT_ARRAYS = ("feature", "threshold", "missing_left", "zero_is_missing", "is_categorical")


@dataclass(frozen=True, eq=False, kw_only=True)
class Forest:
    """Trees as plain read-only arrays, checked on construction.

    The model's raw output is ``base`` plus the leaf that a row reaches in each tree. Native
    code trusts whatever is built from a ``Forest``, so every index is checked here.

    At a split, a missing value follows ``missing_left``. Any other value goes left if it is
    at most ``threshold`` or, at a categorical split, if its integer part is one of the
    node's ``categories``.
    """

    n_features: int
    base: Floats  # (outputs,)

    # Tree t owns nodes tree_start[t]:tree_start[t + 1], root first. Unreachable nodes are allowed.
    tree_start: Indices
    tree_output: Indices  # the first of the value.shape[1] outputs that the tree feeds

    # One entry per node. Children are positions in these arrays, or LEAF.
    left: Indices
    right: Indices
    feature: Indices
    threshold: Floats
    missing_left: Flags
    zero_is_missing: Flags  # values within ZERO_BAND of zero count as missing at this split
    is_categorical: Flags
    category_start: Indices  # node n lists categories[category_start[n]:category_start[n + 1]]
    categories: Indices
    cover: Floats  # training weight; only the ratio between siblings matters
    value: Floats  # (nodes, leaf width), read at leaves only

    float32_input: bool = False  # values are rounded to float32 before any test
    missing_value: float = float("nan")  # a number that means missing, besides NaN
    truncates_negatives: bool = False  # values in (-1, 0) are category 0, not unknown
    has_cover: bool = True  # if not, only a background can weigh the branches

    link: Link = IDENTITY
    # By feature, the feature that gets the credit for its splits; None if each gets its own.
    # Features with the same one are a single player in the Shapley game.
    players: Indices | None = None

    def __post_init__(self) -> None:
        for name, dtype in _ARRAY_TYPES.items():
            object.__setattr__(self, name, _frozen_copy(name, getattr(self, name), dtype))
        self._check_scalars()
        self._check_players()
        self._check_shapes()
        self._check_links()
        self._check_contents()

    @property
    def n_outputs(self) -> int:
        return len(self.base)

    @property
    def n_trees(self) -> int:
        return len(self.tree_output)

    @property
    def leaf_width(self) -> int:
        return int(self.value.shape[1])

    @property
    def roots(self) -> Indices:
        return self.tree_start[:-1]

    @property
    def used_features(self) -> Indices:
        return np.unique(self.feature[self.left != LEAF])

    @property
    def player_of(self) -> Indices:
        """By feature, the feature that gets the credit for its splits."""
        return np.arange(self.n_features) if self.players is None else self.players

    def levels(self) -> Iterator[Indices]:
        """The reachable splits of all trees, one depth at a time from the roots."""
        nodes = self.roots
        while len(nodes := nodes[self.left[nodes] != LEAF]):
            yield nodes
            nodes = np.concatenate([self.left[nodes], self.right[nodes]])

    def cover_shares(self, splits: Indices) -> tuple[Floats, Floats]:
        """The shares of the left and right children: half each where nothing arrived."""
        left, right = self.cover[self.left[splits]], self.cover[self.right[splits]]
        empty = (left == 0) & (right == 0)
        left, right = left + empty, right + empty
        return left / (left + right), right / (left + right)

    def tree_means(self) -> Floats:
        """Each tree's cover-weighted mean leaf, as (trees, leaf width)."""
        mean = self.value.copy()
        for splits in reversed(list(self.levels())):
            left_share, right_share = self.cover_shares(splits)
            mean[splits] = (
                left_share[:, None] * mean[self.left[splits]]
                + right_share[:, None] * mean[self.right[splits]]
            )
        return mean[self.roots]

    def total(self, per_tree: Floats) -> Floats:
        """The raw output, given one value per tree as (trees, ..., leaf width)."""
        total = np.zeros((*per_tree.shape[1:-1], self.n_outputs)) + self.base
        for first in np.unique(self.tree_output):
            outputs = slice(first, first + self.leaf_width)
            total[..., outputs] += per_tree[self.tree_output == first].sum(axis=0)
        return total

    def reach(self) -> Floats:
        """Bounds on the raw output, as (2, outputs)."""
        leaves = np.where((self.left == LEAF)[:, None], self.value, np.nan)
        if not self.n_trees:
            return np.stack([self.base, self.base])
        return np.stack(
            [self.total(end.reduceat(leaves, self.roots)) for end in (np.fmin, np.fmax)]
        )

    def _check_scalars(self) -> None:
        if not isinstance(self.n_features, int | np.integer) or not 0 < self.n_features < 2**31:
            _damaged("the number of features is out of range")
        if not isinstance(self.missing_value, int | float):
            _damaged("the missing value is not a number")

    def _check_players(self) -> None:
        if self.players is not None:
            players = _frozen_copy("players", self.players, np.int64)
            object.__setattr__(self, "players", players)
            if players.shape != (self.n_features,) or not _within(players, 0, self.n_features - 1):
                _damaged("a feature's credit goes to one that does not exist")

    def _check_shapes(self) -> None:
        for name in _ARRAY_TYPES:
            if getattr(self, name).ndim != (2 if name == "value" else 1):
                _damaged(f"{name} has the wrong number of dimensions")
        n_nodes = len(self.left)
        for name in ("right", "cover", "value", *_SPLIT_ARRAYS):
            if len(getattr(self, name)) != n_nodes:
                _damaged(f"{name} does not have one entry per node")
        if not _partitions(self.tree_start, self.n_trees, n_nodes, smallest=1):
            _damaged("the trees do not divide the nodes among them")
        if not _partitions(self.category_start, n_nodes, len(self.categories), smallest=0):
            _damaged("the nodes do not divide the categories among them")
        last_output = self.n_outputs - self.leaf_width
        if self.leaf_width < 1 or last_output < 0 or not _within(self.tree_output, 0, last_output):
            _damaged("a tree feeds an output that does not exist")

    def _check_links(self) -> None:
        """With one parent per node and none for a root, whatever a root reaches is a tree."""
        is_split = self.left != LEAF
        if (is_split != (self.right != LEAF)).any():
            _damaged("a node has only one child")
        tree = np.repeat(np.arange(self.n_trees), np.diff(self.tree_start))[is_split]
        children = np.stack([self.left[is_split], self.right[is_split]])
        if not _within(children, self.tree_start[tree] + 1, self.tree_start[tree + 1] - 1):
            _damaged("a child lies outside its tree")
        if (np.bincount(children.ravel()) > 1).any():
            _damaged("a node has two parents")

    def _check_contents(self) -> None:
        is_split = self.left != LEAF
        if not _within(self.feature[is_split], 0, self.n_features - 1):
            _damaged("a split uses a feature that does not exist")
        if np.isnan(self.threshold[is_split & ~self.is_categorical]).any():
            _damaged("a threshold is NaN")
        if self.zero_is_missing[is_split].any() and not np.isnan(self.missing_value):
            _damaged("both zero and another number stand for a missing value")
        if not _within(self.categories, 0, MAX_CATEGORY):
            _damaged("a category code is out of range")
        # The bound leaves room to add values up without overflow.
        if not all(_within(x, -1e300, 1e300) for x in (self.value[~is_split], self.base)):
            _damaged("a leaf value or the intercept is not finite")
        if not _within(self.cover, 0, 1e300):
            _damaged("a node's cover (its training weight) is negative or not finite")


def _frozen_copy(name: str, values: Any, dtype: type[np.generic]) -> NDArray[Any]:
    array = np.asarray(values)
    if array.size and not np.can_cast(array.dtype, dtype, "same_kind"):
        _damaged(f"{name} holds {array.dtype} values")
    array = np.array(array, dtype=dtype, order="C")
    array.flags.writeable = False
    return array


def _within(values: NDArray[Any], lowest: Any, highest: Any) -> bool:
    return bool(((values >= lowest) & (values <= highest)).all())


def _partitions(starts: Indices, parts: int, total: int, smallest: int) -> bool:
    if len(starts) != parts + 1 or starts[0] != 0 or starts[-1] != total:
        return False
    return _within(starts, 0, total) and _within(np.diff(starts), smallest, total)


def _damaged(cause: str) -> NoReturn:
    raise ValueError(
        f"The model's trees are not valid: {cause}. Load the model from an undamaged file, or "
        "train it again."
    )
