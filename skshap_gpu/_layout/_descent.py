"""Lays out the descent of csrc/methods/descent."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, round_up, starts_of
from skshap_gpu._layout._background import TILE_ROWS, Background, coalition_weights
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._program import Method, Part, Presence, Sums, Walk
from skshap_gpu._layout._slots import PairChoice, assign_slots, chunk_trees, find_pairs
from skshap_gpu._layout._splits import Splits
from skshap_gpu._machine._native import constant, host_module, record
from skshap_gpu._machine._resources import preparing_threads

# The cost of one split for one pair of rows, and of one sum over a tile of pairs. The unit of work
# is one split of a walk.
_STEP_WORK, _SUM_WORK = 4, 25


@dataclass(frozen=True, eq=False, kw_only=True)
class Descent(Method):
    """The method that gives values against a background by taking each pair of rows down a tree."""

    name = "descent"
    least_rows = 16  # enough rows to repay reading each tree into the cache

    walk: Walk
    splits: NDArray[Any]
    roots: NDArray[np.uint32]
    first_partners: NDArray[np.uint32] | None
    partners: NDArray[Any] | None
    coalition_weights: NDArray[np.float32]
    n_places: int
    n_targets: int
    chunk_outputs: NDArray[np.uint32]
    # DescentTrees.against fills in the remaining fields.
    background: NDArray[np.uint32] | None = None
    n_background: int = 0
    weights: NDArray[np.float32] | None = None
    first_weight: int = 0
    n_weights: int = 0

    @property
    def weights_per_row(self) -> int:
        return int(self.coalition_weights.shape[1])

    @property
    def padded_background(self) -> int:
        return round_up(self.n_background, TILE_ROWS)

    @property
    def path_bytes(self) -> int:
        """The bytes in which a pair of rows records its forks, and which row gives each feature."""
        n_kinds = constant("kKindsAlone" if self.partners is None else "kKindsWithPairs")
        return 4 * self.n_places + (self.n_places + 1) * (8 + 4 * n_kinds)


def count_steps(n_splits: NDArray[Any]) -> Floats:
    """Returns about how many of each tree's splits a pair of rows visits."""
    return 1.5 * np.sqrt(n_splits)  # as on forests grown from real data


def descent_work(splits: Splits, columns: Columns) -> Floats:
    """Returns the rough work for one row and a tile of the background, in a walk's splits."""
    n_features = splits.trees["total_features"] / splits.trees["n_splits"]
    n_partners = (n_features - 1) * isinstance(columns.pairs, str)
    per_step = _STEP_WORK * (1 + 0.2 * columns.has_pairs + 0.1 * n_partners)
    return TILE_ROWS * per_step * count_steps(splits.trees["n_splits"])


class DescentTrees:
    """The trees as the descent reads them, which are laid out once for any number of backgrounds.

    If ``n_targets`` is not 0, the trees' outputs are mixed into that many targets, by weights that
    come with each explained row.
    """

    def __init__(
        self, splits: Splits, columns: Columns, presence: Presence, n_targets: int
    ) -> None:
        native, keys, trees = host_module(), splits.keys, splits.trees
        self._keys, self._n_outputs = keys, len(splits.scales)
        self._scales = np.full(n_targets, splits.scales.max()) if n_targets else splits.scales
        factors = splits.scales / splits.scales.max() if n_targets else np.ones(self._n_outputs)
        roots = splits.starts[:-1].astype(np.uint32)
        records = np.empty(len(splits), record("LinkedSplit"))
        native.link_splits(trees, roots, factors[splits.outputs], records, preparing_threads())

        # Each slot ends in a sum over a tile of the background, for each target.
        work, width = descent_work(splits, columns), max(1, n_targets)
        pairs, n_partners = find_pairs(splits, columns)
        first_trees = chunk_trees(splits, work / (width * _SUM_WORK), pairs.shape[1])
        first_partners = partners = chunk_pairs = None
        if pairs.size:
            partners = np.empty(n_partners.sum(), record("PartnerAbove"))
            first_partners = np.full(len(splits) + 1, len(partners), np.uint32)
            choice, starts = PairChoice.of(keys, columns).on_host(), starts_of(n_partners)
            where = first_trees, roots, starts, first_partners, partners
            chunk_pairs = native.write_partners_above(
                trees, choice, len(keys.columns), *where, preparing_threads()
            )
        each_tree = np.arange(len(trees) + 1)
        chunks, sums = assign_slots(
            replace(splits, width=width), first_trees, each_tree, chunk_pairs
        )
        if n_targets:
            sums = Sums(np.arange(len(sums)) % n_targets, sums.features)

        most_features = int(trees["most_features"].max())
        absence = None if presence is None else 1 - presence  # the weights' axes are swapped
        self._method = Descent(
            walk=Walk(
                chunks=chunks,
                sets=keys.sets,
                key_shift=keys.encoding.key_shift,
                depth=splits.depth,
                scratch_size=int(chunks["n_slots"].max()) // width,
            ),
            splits=records,
            roots=roots,
            first_partners=first_partners,
            partners=partners,
            coalition_weights=np.pad(coalition_weights(most_features, absence), ((2, 0), (0, 0))),
            n_places=most_features,
            n_targets=width,
            chunk_outputs=splits.outputs[first_trees[:-1]].astype(np.uint32),
            sums=sums,
            work=work.sum() + _SUM_WORK * len(sums),
        )

    def against(self, background: Background) -> Part:
        keys, n_rows = background.keys(self._keys.encoding), len(background.rows)
        work = self._method.work * keys.shape[1] / TILE_ROWS
        method = replace(self._method, background=keys, n_background=n_rows, work=work)
        if background.n_targets:
            n_weights = self._n_outputs * background.n_targets * n_rows
            method = replace(method, first_weight=background.rows.shape[1], n_weights=n_weights)
        else:
            weights = np.zeros(keys.shape[1], np.float32)
            weights[:n_rows] = 1 if background.weights is None else background.weights
            method = replace(method, weights=weights)
        return Part((method,), self._scales * background.weight)
