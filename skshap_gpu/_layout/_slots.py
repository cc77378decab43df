"""Divides trees into chunks, and gives each chunk the slots that its sums go to."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._basics._ragged import spread, starts_of
from skshap_gpu._forest import Floats, Indices
from skshap_gpu._layout._keys import Keys
from skshap_gpu._layout._method import Sums
from skshap_gpu._layout._splits import Splits
from skshap_gpu._machine._structs import record

# Many chunks let a few rows keep a whole GPU busy, but each has sums to clear and to add up.
_LEAST_WORK = 192
_FEW_CHUNKS, _MANY_CHUNKS = 8, 256
_WORK_PER_SLOT = 16


class Slots:
    """A chunk has a slot for each key column, then one for each pair that its trees credit.

    Every slot is repeated for each of the outputs that a tree carries.

    Parameters
    ----------
    work : (trees,) array
        The cost of each tree for one row, in splits.
    pair_tree, pair_features : (credits,) and (2, credits) arrays
        The tree and the two features of every credit that goes to a pair.
    """

    def __init__(
        self, splits: Splits, keys: Keys, work: Floats, pair_tree: Indices, pair_features: Indices
    ) -> None:
        n_keys, radix = len(keys.columns), int(splits.feature.max()) + 1
        pairs, pair_index = np.unique(
            pair_features.min(axis=0) * radix + pair_features.max(axis=0), return_inverse=True
        )
        tree_output = splits.output[splits.tree_start[:-1]]
        chunk_of_tree = _chunk_trees(work, tree_output, n_keys, len(pairs))
        self._first_trees = starts_of(np.bincount(chunk_of_tree))
        n_chunks = len(self._first_trees) - 1

        pair_chunk = chunk_of_tree[pair_tree]
        held, held_index = np.unique(pair_chunk * len(pairs) + pair_index, return_inverse=True)
        held_chunk, held_pair = np.divmod(held, max(len(pairs), 1))
        n_held = np.bincount(held_chunk, minlength=n_chunks)
        self.of_pair = n_keys + held_index - starts_of(n_held)[pair_chunk]
        self._counts = (n_keys + n_held) * splits.width

        chunk, place = spread(n_keys + n_held)
        features = np.empty((2, len(chunk)), np.int64)
        features[:, place < n_keys] = np.tile(keys.columns["player"], n_chunks)
        features[:, place >= n_keys] = np.divmod(pairs[held_pair], radix)
        first_output = tree_output[self._first_trees[chunk]]
        output = (first_output[:, None] + np.arange(splits.width)).ravel()
        self.sums = Sums(output, np.repeat(features, splits.width, axis=1))

    def chunks(self, first_steps: Indices) -> NDArray[Any]:
        """The chunk records, given where each tree's passes or forks start."""
        chunks = np.zeros(len(self._counts), record("Chunk"))
        chunks["begin"] = first_steps[self._first_trees[:-1]]
        chunks["end"] = first_steps[self._first_trees[1:]]
        chunks["first_slot"], chunks["n_slots"] = starts_of(self._counts)[:-1], self._counts
        return chunks


def _chunk_trees(work: Floats, output: Indices, n_keys: int, n_pairs: int) -> Indices:
    total = work.sum()
    thrifty = min(_WORK_PER_SLOT * (n_keys + n_pairs), total / _FEW_CHUNKS)
    target = max(thrifty, _LEAST_WORK, 2 * n_keys, total / _MANY_CHUNKS)
    before = np.cumsum(work) - work
    step = (before - before[output.searchsorted(output)]) // target
    return starts_of((np.diff(step) != 0) | (np.diff(output) != 0))
