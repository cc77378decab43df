"""Lays out the background walk of csrc/methods/background_walk."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import beta

from skshap_gpu._basics._ragged import spread, starts_of
from skshap_gpu._forest import Floats, Indices
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._keys import Keys
from skshap_gpu._layout._method import Walk, WalkKernel, WalkMethod
from skshap_gpu._layout._slots import Slots
from skshap_gpu._layout._splits import Splits
from skshap_gpu._machine._native import cpu_module
from skshap_gpu._machine._structs import constant, record
from skshap_gpu._machine._threads import map_on_threads

# A table makes a leaf's cost independent of the background, but doubles with each feature.
_MOST_TABLE_FEATURES = 10
_MOST_TABLE_BYTES = 2**28
_TABLE_PADDING = 32  # look_up in csrc/common/gather.h reads whole registers


@dataclass(frozen=True, eq=False)
class Background:
    """Some rows of a background, as the used features' values."""

    rows: NDArray[Any]
    weight: float  # of each row in the whole background
    weights: Floats | None = None  # by row, on top of that
    # Whether each row that is explained brings weights of its own, after its used features.
    rows_apart: bool = False

    @classmethod
    def weighted(cls, rows: NDArray[Any], weights: Floats | None) -> Background:
        """None gives every row an equal share."""
        if weights is None:
            return cls(rows, 1 / len(rows))
        largest = float(np.abs(weights).max()) or 1.0  # float32 has less range
        return cls(rows, largest, weights / largest)

    def take(self, rows: slice) -> Background:
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, rows=self.rows[rows], weights=weights)

    @property
    def weight_column(self) -> Floats | None:
        return None if self.weights is None else self.weights[:, None]


@dataclass(frozen=True, eq=False, kw_only=True)
class BackgroundWalk(WalkMethod):
    name = "background_walk"

    forks: NDArray[Any]
    leaves: NDArray[Any]
    path_edges: NDArray[np.uint32]
    leaf_terms: NDArray[Any]
    groups: NDArray[np.uint32] | None = None
    tables: NDArray[np.float32]
    coalition_weights: NDArray[np.float32]
    n_rows_apart: int
    first_weight: int

    @property
    def weights_per_row(self) -> int:
        return int(self.coalition_weights.shape[1])

    def kernel(self) -> WalkKernel:
        return WalkKernel(
            rows_per_thread=4,
            inline_height=1,
            n_warps=24,
            step_bytes=self.forks.itemsize,
            n_edges=2 * self.walk.depth + 1,
            adds_more_than_it_reads=True,
        )


def table_features(splits: Splits, columns: Columns) -> int:
    """The most features on a path for which the whole model's tables fit their budget."""
    sizes = np.arange(_MOST_TABLE_FEATURES + 1)
    n_leaves = np.bincount(splits.n_features, splits.has_value.sum(axis=1), len(sizes))[sizes]
    table_bytes = np.cumsum(n_leaves * _most_terms(sizes, columns) * 4 * 2.0**sizes)
    return int(table_bytes.searchsorted(_MOST_TABLE_BYTES, "right")) - 1


def summary_cost(splits: Splits, columns: Columns, n_rows: int, rows_apart: bool) -> Floats:
    """By tree, the most bytes that its layout can take, tables aside.

    A pattern counts as at least two bytes for each term that reads it, so that a limit on this
    also limits the time for one tile of rows, during which Ctrl-C goes unheard.
    """
    size = splits.n_features
    n_terms = _most_terms(size, columns)
    patterns = n_rows if rows_apart else np.minimum(n_rows, 2.0 ** np.minimum(size, 62))
    per_leaf = patterns * np.maximum(4.0 * (2 + size // 32), 2 * n_terms) + 24 * n_terms
    return splits.per_tree(per_leaf * splits.has_value.sum(axis=1))


def _most_terms(n_features: Indices, columns: Columns) -> Indices:
    n_paired = np.minimum(n_features, np.count_nonzero(columns.is_paired))
    return n_features + n_paired * (n_paired - 1) // 2


def lay_out_background_walk(
    splits: Splits,
    keys: Keys,
    columns: Columns,
    background: Background,
    *,
    banzhaf: bool,
    most_table_features: int,
    n_threads: int,
) -> tuple[BackgroundWalk, Floats]:
    """The method, and by output these rows' part in the plain mean of the leaves."""
    leaf_edge = np.flatnonzero(splits.has_value)
    leaf_split = leaf_edge // 2
    size = splits.n_features[leaf_split]
    path_start = starts_of(size)
    path_edge = splits.path_to(leaf_edge, *splits.other_features())[1]

    term_leaf, first, second = _terms(size, splits.feature[path_edge // 2], columns)
    term_splits = path_edge[path_start[term_leaf] + np.stack([first, second])] // 2
    n_terms, is_pair = np.bincount(term_leaf), first != second
    work = np.bincount(splits.tree[leaf_split], n_terms)
    pair_splits = term_splits[:, is_pair]
    pair_tree = splits.tree[leaf_split[term_leaf[is_pair]]]
    slots = Slots(splits, keys, work, pair_tree, splits.feature[pair_splits])
    terms = np.zeros(len(first), record("LeafTerm"))
    terms["first"], terms["second"] = first, second
    terms["slot"] = splits.test["column"][term_splits[0]]
    terms["slot"][is_pair] = slots.of_pair

    has_table = size <= (0 if background.rows_apart else most_table_features)
    table_start = starts_of(n_terms * has_table << size * has_table)
    leaves = np.zeros(len(size), record("Leaf"))
    leaves["value"] = splits.value.ravel()[leaf_edge]
    leaves["first_edge"], leaves["n_features"] = path_start[:-1], size
    leaves["first_term"], leaves["n_terms"] = starts_of(n_terms)[:-1], n_terms
    leaves["table"] = np.where(has_table, table_start[:-1], constant("kNoTable"))

    n_rows_apart = len(background.rows) * background.rows_apart
    method = BackgroundWalk(
        walk=Walk(
            chunks=slots.chunks(splits.tree_start),
            sets=keys.sets,
            key_shift=keys.encoding.key_shift,
            depth=splits.depth,
            scratch_size=n_rows_apart + int(size.max()) // 32 + 1,
        ),
        forks=_fork_records(splits),
        leaves=leaves,
        path_edges=splits.edge_numbers(path_edge).astype(np.uint32),
        leaf_terms=terms,
        tables=np.zeros(table_start[-1] + _TABLE_PADDING, np.float32),
        coalition_weights=_coalition_weights(int(size.max()), banzhaf),
        n_rows_apart=n_rows_apart,
        first_weight=background.rows.shape[1],
        sums=slots.sums,
        work=0,
    )
    groups = _summarize(method, keys, background, n_threads)
    group_words = np.diff(np.append(leaves["first_group"], len(groups)))
    method = replace(
        method, groups=groups, work=float(n_terms @ np.where(has_table, 1, 1 + group_words / 8))
    )
    if background.rows_apart or background.weights is not None:
        return method, np.zeros(columns.n_outputs)
    # The rows that reach a leaf are those with no strays, and their group comes first.
    at = leaves["first_group"].astype(np.int64)
    arrivals = np.where(groups[at] == 0, groups[at + 2].view(np.float32), 0)
    totals = splits.value.ravel()[leaf_edge] * arrivals * background.weight
    return method, np.bincount(splits.output[leaf_split], totals, columns.n_outputs)


def _terms(size: Indices, path_feature: Indices, columns: Columns) -> tuple[Indices, ...]:
    """Each term's leaf and its two places on the path: every feature, and the wanted pairs."""
    leaf, place = spread(size)
    if not columns.has_pairs:
        return leaf, place, place
    paired = np.flatnonzero(columns.is_paired[path_feature])
    rank = spread(np.bincount(leaf[paired], minlength=len(size)))[1]  # among its leaf's paired
    later, earlier_rank = spread(rank)
    first, second = paired[later - rank[later] + earlier_rank], paired[later]
    wanted = columns.wants(path_feature[first], path_feature[second])
    first, second = (np.concatenate([np.arange(len(leaf)), x[wanted]]) for x in (first, second))
    order = np.argsort(leaf[first], kind="stable")
    return leaf[first[order]], place[first[order]], place[second[order]]


def _fork_records(splits: Splits) -> NDArray[Any]:
    leaf_start = starts_of(splits.has_value.sum(axis=1))
    forks = np.zeros(len(splits), record("Fork"))
    forks["test"], forks["level"] = splits.test, splits.level
    forks["first_leaf"], forks["end_leaf"] = leaf_start[:-1], leaf_start[1:]
    return forks


def _coalition_weights(most_features: int, banzhaf: bool) -> NDArray[np.float32]:
    """The weight of having m given features in the coalition and n others out, at [m, n + 2]."""
    weights = np.zeros((most_features + 1, most_features + 3 + _TABLE_PADDING), np.float32)
    n = np.arange(most_features + 1)
    with np.errstate(under="ignore"):
        for m in n:
            weights[m, 2:-_TABLE_PADDING] = 0.5 ** (m + n) if banzhaf else beta(m + 1, n + 1)
    return weights


def _summarize(
    method: BackgroundWalk, keys: Keys, background: Background, n_threads: int
) -> NDArray[np.uint32]:
    """Fills in the method's leaves and tables, and returns its groups."""
    records, chunks, forks = (
        (keys.encoding.on_host(), method.on_host()),
        method.walk.chunks,
        method.forks,
    )

    def summarize(chunk: int) -> NDArray[np.uint32]:
        groups = cpu_module().summarize(*records, background.rows, background.weight_column, chunk)
        return np.frombuffer(groups, np.uint32)

    by_chunk = map_on_threads(summarize, range(len(chunks)), n_threads)
    n_leaves = forks["end_leaf"][chunks["end"] - 1] - forks["first_leaf"][chunks["begin"]]
    offsets = starts_of(np.array([len(groups) for groups in by_chunk]))[:-1]
    method.leaves["first_group"] += np.repeat(offsets, n_leaves).astype(np.uint32)
    return np.concatenate(by_chunk)
