"""Lays out the background walk of csrc/methods/background_walk."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices, starts_of
from skshap_gpu._layout._background import LOOK_UP_PADDING, Background, coalition_weights
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._program import BYTE_WORK, Presence, Walk, WalkKernel, WalkMethod
from skshap_gpu._layout._slots import PairChoice, assign_slots, chunk_trees, find_pairs
from skshap_gpu._layout._splits import Keys, Splits
from skshap_gpu._machine._native import constant, cpu_module, host_module, record
from skshap_gpu._machine._resources import map_on_threads, preparing_threads

# A term reads this many words of a leaf's patterns in the time of a split. A CPU reads more, and a
# GPU fewer.
_WORDS_PER_WORK = 24
# The work of building, which is measured to within a factor of about two.
_TERM_WORK = 70  # for one feature or pair of a leaf's path
_SUMMARY_WORK = 0.8  # for one feature of a leaf's path, against one row of the background
_SAMPLED_LEAVES = 128


@dataclass(frozen=True, eq=False, kw_only=True)
class BackgroundWalk(WalkMethod):
    """The method that gives values against a background that is summarized at each leaf."""

    name = "background_walk"

    forks: NDArray[Any]
    leaves: NDArray[Any]
    path_edges: NDArray[np.uint32]
    leaf_terms: NDArray[Any]
    groups: NDArray[np.uint32] | None = None
    tables: NDArray[np.float32]
    coalition_weights: NDArray[np.float32]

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


def table_features(leaf_counts: Indices, columns: Columns, budget: float) -> int:
    """Returns the largest n such that tables for all leaves of up to n features fit the budget."""
    by_size = table_bytes(leaf_counts.sum(axis=0), columns)
    return int(np.cumsum(by_size).searchsorted(budget, "right")) - 1


def table_bytes(leaf_counts: Indices, columns: Columns) -> Floats:
    """Returns the most bytes for these leaves' tables, by the number of features on their paths."""
    sizes = np.arange(leaf_counts.shape[-1])
    return leaf_counts * _most_terms(sizes, columns) * 4 * 2.0**sizes


# In the next three functions, ``n_leaves`` and ``words`` go by the number of features on a leaf's
# path. ``words`` is the length of such a leaf's list of patterns.


def row_work(n_leaves: Indices, columns: Columns, words: Floats, most_table_features: int) -> float:
    sizes = np.arange(len(n_leaves))
    by_term = np.where(sizes <= most_table_features, 1, 1 + words / _WORDS_PER_WORK)
    return float((n_leaves * _most_terms(sizes, columns) * by_term).sum())


def build_work(n_leaves: Indices, columns: Columns, n_rows: int, most_table_features: int) -> float:
    sizes = np.arange(len(n_leaves))
    by_leaf = _TERM_WORK * _most_terms(sizes, columns) + _SUMMARY_WORK * n_rows * sizes
    in_tables = table_bytes(n_leaves[: most_table_features + 1], columns).sum()
    return float((n_leaves * by_leaf).sum() + BYTE_WORK * in_tables)


def summary_bytes(n_leaves: Indices, columns: Columns, words: Floats) -> float:
    """Returns the bytes of a layout, not counting its tables."""
    sizes = np.arange(len(n_leaves))
    records = record("Fork").itemsize + record("Leaf").itemsize
    terms = record("LeafTerm").itemsize * _most_terms(sizes, columns)
    return float((n_leaves * (records + terms + 4 * (sizes + words))).sum())


def most_words(splits: Splits, n_rows: int) -> Floats:
    """Returns the longest that a leaf's list can be, by the number of features on its path."""
    sizes = np.arange(splits.leaf_counts.shape[1])
    patterns = _most_patterns(sizes, n_rows)
    return patterns * (2 + sizes // 32) + 2 * np.minimum(patterns, sizes + 1)


def sampled_words(
    splits: Splits, columns: Columns, presence: Presence, background: Background
) -> Floats:
    """Returns the usual length of such a list, by summarizing the background at a few leaves."""
    # About half of the splits' children are leaves.
    is_left_out = np.ones((len(splits), 2), bool)
    is_left_out.flat[
        np.random.default_rng(0).integers(is_left_out.size, size=2 * _SAMPLED_LEAVES)
    ] = False
    sample = splits.without(is_left_out)
    most = most_words(splits, len(background.rows))
    if not len(sample):
        return most
    walk = lay_out_background_walk(
        sample,
        sample.leaf_counts,
        replace(columns, pairs=()),  # which have the same lists, and may be very many
        background,
        presence=presence,
        most_table_features=0,
    )
    assert walk.groups is not None
    sizes, size_of = np.unique(walk.leaves["n_features"], return_inverse=True)
    means = np.bincount(size_of, _list_words(walk.leaves, walk.groups)) / np.bincount(size_of)
    return np.minimum(most, np.interp(np.arange(len(most)), sizes, means))


def summary_cost(leaf_counts: Indices, columns: Columns, n_rows: int) -> Floats:
    """Returns the most bytes that each tree's layout can take, not counting its tables.

    A pattern counts as at least two bytes for each term that reads the pattern. A limit on bytes
    then also limits the time for one tile of rows, during which Ctrl-C goes unheard.
    """
    size = np.arange(leaf_counts.shape[1])
    n_terms = _most_terms(size, columns)
    patterns = _most_patterns(size, n_rows)
    return leaf_counts @ (patterns * np.maximum(4.0 * (2 + size // 32), 2 * n_terms) + 24 * n_terms)


def _most_patterns(sizes: Indices, n_rows: int) -> Floats:
    return np.minimum(n_rows, 2.0 ** np.minimum(sizes, 62))


def _list_words(leaves: NDArray[Any], groups: NDArray[np.uint32]) -> Indices:
    return np.diff(leaves["first_group"], append=len(groups)).astype(np.int64)


def _most_terms(n_features: Indices, columns: Columns) -> Indices:
    """A term is one leaf's part in the value of a feature or of a pair."""
    n_paired = np.minimum(n_features, np.count_nonzero(columns.is_paired))
    return n_features + n_paired * (n_paired - 1) // 2


def lay_out_background_walk(
    splits: Splits,
    leaf_counts: Indices,
    columns: Columns,
    background: Background,
    *,
    presence: Presence,
    most_table_features: int,
) -> BackgroundWalk:
    native, keys, trees = host_module(), splits.keys, splits.trees
    choice = PairChoice.of(keys, columns).on_host()
    n_leaves, n_edges = leaf_counts.sum(axis=1), leaf_counts @ np.arange(leaf_counts.shape[1])
    work = n_edges
    if columns.has_pairs:
        work = n_edges + np.frombuffer(
            native.count_pair_terms(trees, choice, preparing_threads()), np.int64
        )
    starts = np.zeros(len(trees) + 1, record("TreeStart"))
    starts["fork"] = splits.starts
    starts["leaf"], starts["edge"], starts["term"] = map(starts_of, (n_leaves, n_edges, work))
    forks, leaves = np.empty(len(splits), record("Fork")), np.empty(n_leaves.sum(), record("Leaf"))
    path_edges = np.empty(n_edges.sum(), np.uint32)
    terms = np.empty(work.sum(), record("LeafTerm"))

    n_pairs = find_pairs(splits, columns)[0].shape[1]
    first_trees = chunk_trees(splits, work.astype(np.float64), n_pairs)
    filled = forks, leaves, path_edges, terms
    chunk_pairs = native.write_leaves(
        trees, choice, len(keys.columns), first_trees, starts, *filled, preparing_threads()
    )
    chunks, sums = assign_slots(splits, first_trees, splits.starts, chunk_pairs)

    size, n_terms = leaves["n_features"].astype(np.int64), leaves["n_terms"].astype(np.int64)
    has_table = size <= most_table_features
    table_start = starts_of(n_terms * has_table << size * has_table)
    leaves["table"] = np.where(has_table, table_start[:-1], constant("kNoTable"))

    method = BackgroundWalk(
        walk=Walk(
            chunks=chunks,
            sets=keys.sets,
            key_shift=keys.encoding.key_shift,
            depth=splits.depth,
            scratch_size=int(size.max()) // 32 + 1,
        ),
        forks=forks,
        leaves=leaves,
        path_edges=path_edges,
        leaf_terms=terms,
        tables=np.zeros(table_start[-1] + LOOK_UP_PADDING, np.float32),
        coalition_weights=coalition_weights(int(size.max()), presence),
        sums=sums,
        work=0,
    )
    groups = _summarize(method, keys, background)
    by_term = np.where(has_table, 1, 1 + _list_words(leaves, groups) / _WORDS_PER_WORK)
    return replace(method, groups=groups, work=float(n_terms @ by_term))


def _summarize(method: BackgroundWalk, keys: Keys, background: Background) -> NDArray[np.uint32]:
    """Fills in the method's leaves and tables, and returns its groups."""
    chunks, forks, packed = method.walk.chunks, method.forks, method.on_host()
    rows = background.keys(keys.encoding), len(background.rows), background.weights

    def summarize(chunk: int) -> NDArray[np.uint32]:
        groups = cpu_module().summarize_chunk(packed, *rows, chunk)
        return np.frombuffer(groups, np.uint32)

    by_chunk = map_on_threads(summarize, range(len(chunks)), preparing_threads())
    n_leaves = forks["end_leaf"][chunks["end"] - 1] - forks["first_leaf"][chunks["begin"]]
    starts = starts_of(np.array([len(groups) for groups in by_chunk]))
    method.leaves["first_group"] += np.repeat(starts[:-1], n_leaves).astype(np.uint32)
    # Each chunk's groups are freed as they are copied, so that they are not all held twice.
    joined = np.empty(starts[-1], np.uint32)
    for chunk in reversed(range(len(chunks))):
        joined[starts[chunk] : starts[chunk + 1]] = by_chunk.pop()
    return joined
