"""A forest's raw output in float64, by following each row down each tree."""

from __future__ import annotations

import numpy as np

from skshap_gpu._basics._arrays import Flags, Floats, Indices
from skshap_gpu._forest._forest import LEAF, MAX_CATEGORY, ZERO_BAND, Forest

_BLOCK_CELLS = 2**20  # rows x trees x leaf width in flight at once
_ROWS_FOR_MEDIAN = 31


def predict_raw(forest: Forest, rows: Floats, features: Indices | None = None) -> Floats:
    """The raw output, (rows, outputs). ``rows`` holds the sorted ``features``, or all."""
    router = _Router(forest, features)
    step = max(1, _BLOCK_CELLS // max(1, forest.n_trees * forest.leaf_width))
    raw = np.empty((len(rows), forest.n_outputs))
    for start in range(0, len(rows), step):
        leaves = router.leaves(rows[start : start + step])
        raw[start : start + step] = forest.total(forest.value[leaves])
    return raw


def median_leaves(forest: Forest, rows: Floats, features: Indices) -> Floats:
    """Each tree's median leaf over a few of ``rows``, as (trees, leaf width)."""
    spaced = rows[:: -(-len(rows) // _ROWS_FOR_MEDIAN)]
    return np.median(forest.value[_Router(forest, features).leaves(spaced)], axis=1)


class _Router:
    def __init__(self, forest: Forest, features: Indices | None) -> None:
        self.forest = forest
        self.column = forest.feature if features is None else features.searchsorted(forest.feature)
        owner = np.repeat(np.arange(len(forest.left)), np.diff(forest.category_start))
        # The last entry matches nothing, and keeps every search in range.
        self.members = np.append(np.sort(_member(owner, forest.categories)), np.iinfo(np.int64).max)

    def leaves(self, rows: Floats) -> Indices:
        """The leaf that each row reaches, as (trees, rows)."""
        forest = self.forest
        with np.errstate(over="ignore"):
            rows = rows.astype(np.float32 if forest.float32_input else np.float64)
        rows = rows.astype(np.float64)
        nodes = np.repeat(forest.roots, len(rows))
        moving = np.arange(len(nodes))
        while len(moving := moving[forest.left[nodes[moving]] != LEAF]):
            splits = nodes[moving]
            left = self._goes_left(splits, rows[moving % len(rows), self.column[splits]])
            nodes[moving] = np.where(left, forest.left[splits], forest.right[splits])
        return nodes.reshape(forest.n_trees, len(rows))

    def _goes_left(self, splits: Indices, values: Floats) -> Flags:
        forest = self.forest
        left = values <= forest.threshold[splits]
        by_set = np.flatnonzero(forest.is_categorical[splits])
        code = (np.trunc if forest.truncates_negatives else np.floor)(values[by_set])
        known = (code >= 0) & (code <= MAX_CATEGORY)
        member = _member(splits[by_set], np.where(known, code, 0).astype(np.int64))
        left[by_set] = known & (self.members[self.members.searchsorted(member)] == member)
        missing = np.isnan(values) | (values == forest.missing_value)
        missing |= forest.zero_is_missing[splits] & (np.abs(values) <= ZERO_BAND)
        return np.where(missing, forest.missing_left[splits], left)


def _member(node: Indices, category: Indices) -> Indices:
    return node * (MAX_CATEGORY + 1) + category
