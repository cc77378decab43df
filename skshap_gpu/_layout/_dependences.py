"""Lays out the partial dependences of csrc/dependences."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Flags, Floats, Indices, starts_of
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._splits import Splits
from skshap_gpu._machine._memory import lacks_memory
from skshap_gpu._machine._native import Struct, cpu_module, record
from skshap_gpu._machine._resources import preparing_threads


@dataclass(frozen=True, eq=False, kw_only=True)
class Dependences(Struct):
    """The records of one forest's partial dependences, into which rows are then counted."""

    trees: NDArray[Any]
    scales: Floats
    sets: NDArray[np.uint32]
    groups: NDArray[np.uint32]
    is_paired: Flags
    pairs: NDArray[np.uint32]
    first_splits: Indices
    first_terms: Indices
    splits: NDArray[Any]
    terms: NDArray[Any]
    n_trees: int
    n_outputs: int
    n_columns: int
    n_groups: int
    n_pairs: int
    key_shift: int


def lay_out_dependences(splits: Splits, columns: Columns) -> Dependences:
    """``columns`` must list any two of its paired groups that share a path, the lower first."""
    keys, trees = splits.keys, splits.trees
    pairs, groups = np.array(columns.pairs, np.uint32), columns.group_of[keys.columns["player"]]
    n_splits, n_paired = np.diff(splits.starts), len(np.unique(pairs))
    n_terms = np.minimum(trees["total_features"].astype(np.int64) - n_splits, n_splits * n_paired)
    _check_memory(len(splits), int(n_terms.sum()))
    method = Dependences(
        trees=trees,
        scales=splits.scales,
        sets=keys.sets,
        groups=groups.astype(np.uint32),
        is_paired=np.isin(groups, pairs),
        pairs=pairs,
        first_splits=splits.starts,
        first_terms=starts_of(n_terms),
        splits=np.zeros(len(splits), record("CountedSplit")),
        terms=np.empty(n_terms.sum(), record("PairTerm")),
        n_trees=len(trees),
        n_outputs=columns.n_outputs,
        n_columns=len(groups),
        n_groups=columns.n_groups,
        n_pairs=len(pairs),
        key_shift=keys.encoding.key_shift,
    )
    cpu_module().lay_out_dependences(method.on_host(), preparing_threads())
    return method


def _check_memory(n_splits: int, n_terms: int) -> None:
    n_bytes = n_splits * record("CountedSplit").itemsize + n_terms * record("PairTerm").itemsize
    if shortage := lacks_memory(n_bytes):
        raise MemoryError(
            f"h_statistic would take about {n_bytes / 1e9:,.1f} GB for this model, and "
            f"{shortage}. Ask for fewer features, or train fewer or smaller trees."
        )
