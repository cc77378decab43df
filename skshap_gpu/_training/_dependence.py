"""Finds how a table's rows depend on each other, and makes folds that keep such rows together.

A model recognizes a customer, or a week, by any column that is steady there. If the same customer
is on both sides of a split, that column then predicts the target, though it is noise.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy import sparse

from skshap_gpu._common import Flags, Floats, Indices
from skshap_gpu._inputs._table import Table
from skshap_gpu._training._duplicates import find_copies, in_order_of_appearance
from skshap_gpu._training._folds import Split
from skshap_gpu._training._kin import (
    Ranks,
    effective_count,
    find_shared_values,
    joined,
    renumbered,
)
from skshap_gpu._training._lumps import find_lumps
from skshap_gpu._training._near_copies import centred_ranks, kind_of

_MOST_SPARSE_COLUMNS = 256
_MOST_GROUPINGS = 2  # that cross each other, as shops and days do
_FEWEST_IN_ORDER, _MOST_STRETCHES = 16, 256
_FALSE_ALARMS = 0.002  # the share of independent tables in which some column seems to drift
_LEAST_LIKENESS = 0.15  # the correlation of neighbouring rows, in a sorted table
_MOST_KEY_LEVELS, _N_TREND_PIECES, _N_STRATA = 12, 8, 4


@dataclass(frozen=True)
class Dependence:
    """One way in which rows are alike. A column is tested under each way that affects it."""

    group_of: Indices  # by row, numbered in the order of their first rows
    # If neighbouring groups are alike too, each row's stretch of whole groups, numbered in order.
    stretch_of: Indices | None = None
    columns: Flags | bool = True  # the columns that have to pass under this dependence


def find_stretches(group_of: Indices, strata: Indices | None = None) -> Indices:
    """Each stretch takes the next groups of every stratum. ``strata`` is by group."""
    sizes = np.bincount(group_of)
    strata = np.zeros_like(sizes) if strata is None else strata
    count = min(_MOST_STRETCHES, int(np.median(np.bincount(strata)[strata])))
    stretches = np.empty_like(sizes)
    for stratum in np.unique(strata):
        ends = np.cumsum(own := sizes[strata == stratum])
        stretches[strata == stratum] = (ends - own / 2) * count // ends[-1]
    return renumbered(stretches)[group_of]


def splits_in_order(stretch_of: Indices, n_folds: int, target: NDArray[Any]) -> list[Split]:
    """Each fold tests a run of stretches, and trains on those before and after it."""
    folds = stretch_of * n_folds // (stretch_of.max() + 1)
    splits = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in np.unique(folds)]
    # One fold may hold every row of a rare class, and leave nothing to learn from.
    return [split for split in splits if len(np.unique(target[split[0]])) > 1] or splits


def _in_order(group_of: Indices, target: Indices, has_classes: bool) -> Dependence:
    codes, strata = target[np.unique(group_of, return_index=True)[1]], None
    if _is_sorted(codes):  # a plain stretch would hold one class, or one end of the range
        strata = codes if has_classes else codes * _N_STRATA // (codes.max() + 1)
    return Dependence(group_of, find_stretches(group_of, strata))


def find_dependences(
    table: Table, target: NDArray[Any], has_classes: bool, groups: Indices | None
) -> list[Dependence]:
    columns, ranks = _ranks(table)
    codes = renumbered(target)

    def drifting(rows: Indices) -> tuple[Flags, bool]:
        return _drifting(ranks[:, rows], codes[rows], has_classes)

    are_labels = np.array([kind_of(table, column) == "labels" for column in columns.tolist()])
    shared = list(find_shared_values(ranks, are_labels))
    # Neighbours in time form lumps too, but their order is the better guide.
    if not shared and groups is None and drifting(np.arange(table.n_rows))[0].mean() < 0.25:
        shared += find_lumps(ranks, codes, has_classes)
    shared = [each for each in shared if not (has_classes and _are_classes(each, codes))]
    groupings = _nested([*([] if groups is None else [groups]), *shared, find_copies(table, None)])

    # One row stands for each run of a group's rows, whose likeness is accounted for already.
    starts_run = np.all([np.diff(group_of, prepend=-1) != 0 for group_of in groupings], axis=0)
    drifts, is_sorted = drifting(np.flatnonzero(starts_run))
    found = [Dependence(group_of) for group_of in groupings]
    if not drifts.any():
        return found
    # The groups may follow each other in time, or each be spread over all of it, as shops are.
    in_time = (g for g in groupings if drifting(np.unique(g, return_index=True)[1])[0].any())
    ordered = _in_order(next(in_time, np.arange(table.n_rows)), codes, has_classes)
    # Folds in order would hide the effect of the column by which the rows are sorted.
    if is_sorted and drifts.mean() < 0.5:
        is_subject = np.isin(np.arange(table.n_columns), columns[drifts])
        return [*found, replace(ordered, columns=is_subject)]
    return [ordered, *(each for each in found if each.group_of is not ordered.group_of)]


def _ranks(table: Table) -> tuple[Indices, Ranks]:
    """Returns the columns that are looked at, and twice their centred ranks."""
    columns = np.arange(table.n_columns)
    if sparse.issparse(table.source):
        counts = np.bincount(table.source.indices, minlength=table.n_columns)
        columns = np.argsort(-counts, kind="stable")[:_MOST_SPARSE_COLUMNS]
    ranks = np.empty((len(columns), table.n_rows), np.int32)
    for row, column in zip(ranks, columns.tolist(), strict=True):
        row[:] = 2 * centred_ranks(table, column)
    return columns, ranks


def _nested(groupings: list[Indices]) -> list[Indices]:
    """Joins the groupings that nest, and returns apart those that cross."""
    n_rows = len(groupings[0])
    kept: list[Indices] = []
    for group_of in groupings:
        crosses = int(group_of.max()) + 1 < n_rows
        for place, other in enumerate(kept):
            both = joined(group_of, other)
            if effective_count(both) > 0.6 * min(map(effective_count, (group_of, other))):
                kept[place], crosses = both, False
        if crosses and len(kept) < _MOST_GROUPINGS:
            kept.append(group_of)
    return list(map(in_order_of_appearance, kept)) or [np.arange(n_rows)]


def _are_classes(group_of: Indices, classes: Indices) -> bool:
    """A model cannot learn a class from other groups, if most classes lie in one or two."""
    pairs = np.unique(classes * len(classes) + group_of)
    return bool(np.median(np.bincount(pairs // len(classes))[classes]) <= 2)


def _is_sorted(values: NDArray[Any]) -> bool:
    """Equal values may come in any order of runs, as classes do that were stacked."""
    steps = np.diff(values)
    n_changes = np.count_nonzero(steps)
    if 0 < n_changes < _MOST_KEY_LEVELS and n_changes + 1 == len(np.unique(values)):
        return True
    # Gaps are sorted to one end, which makes one step go the wrong way.
    n_against = min(np.count_nonzero(steps > 0), np.count_nonzero(steps < 0))
    return bool(n_changes >= _MOST_KEY_LEVELS and n_against <= 1)


def _drifting(ranks: Ranks, target: Indices, has_classes: bool) -> tuple[Flags, bool]:
    """Returns which columns are alike in neighbouring rows, and whether the rows are sorted.

    Sorting makes neighbours alike too, so what the sorted column or target explains is taken out.
    """
    n_columns, n_rows = ranks.shape
    if n_rows < _FEWEST_IN_ORDER:
        return np.zeros(n_columns, bool), False
    is_key = np.array([_is_sorted(column) for column in ranks])
    starts = _pieces(target, has_classes, ranks[is_key])
    is_sorted = len(starts) > 1
    # Long stretches show a slow drift that is too faint to see from one row to the next.
    lengths = [4**power for power in range(10) if n_rows // 4**power >= _FEWEST_IN_ORDER]
    likeness = np.array([_likeness(_detrended(c, starts, is_sorted), lengths) for c in ranks])
    likeness[is_key] = 0
    drifts = likeness.max(axis=1) > -scipy.special.ndtri(_FALSE_ALARMS / likeness.size)
    # Many columns may each drift too little to show.
    if (likeness.sum(axis=0) / np.sqrt(n_columns)).max() > 4:
        drifts |= likeness.max(axis=1) > 2
    if is_sorted:  # the pieces leave a little of what sorting explains
        drifts &= likeness[:, 0] > _LEAST_LIKENESS * np.sqrt(n_rows)
    return drifts, is_sorted


def _pieces(target: Indices, has_classes: bool, keys: Ranks) -> Indices:
    """Returns the first rows of the pieces in which the effect of sorting is a straight line."""

    def run_starts(values: NDArray[Any]) -> Indices:
        return np.flatnonzero(np.diff(values, prepend=values[0] - 1))

    if has_classes:
        # Classes may be stacked in a few runs each, and with a few labels wrong.
        usual = scipy.ndimage.median_filter(target, 9)
        most = max(_MOST_KEY_LEVELS, 3 * (int(target.max()) + 1))
        if np.mean(usual == target) > 0.85 and 1 < len(starts := run_starts(usual)) <= most:
            return starts
    key = target if _is_sorted(target) else max(keys, key=lambda key: key.std(), default=None)
    if key is None:
        return np.zeros(1, np.int64)
    if len(starts := run_starts(key)) <= _MOST_KEY_LEVELS:
        return starts
    return np.arange(_N_TREND_PIECES) * len(key) // _N_TREND_PIECES


def _detrended(column: NDArray[Any], starts: Indices, has_slopes: bool) -> Floats:
    """Takes the mean, or a straight line, out of each of the pieces that begin at ``starts``."""
    sizes = np.diff(starts, append=len(column))
    left = column - np.repeat(np.add.reduceat(column, starts, dtype=np.float64) / sizes, sizes)
    if not has_slopes:
        return left
    places = np.arange(len(column)) - np.repeat(starts + (sizes - 1) / 2, sizes)
    slopes = np.add.reduceat(left * places, starts) / np.maximum((sizes**3.0 - sizes) / 12, 0.5)
    return left - np.repeat(slopes, sizes) * places


def _likeness(values: Floats, lengths: list[int]) -> list[float]:
    """Returns how alike neighbouring stretches of each length are, in standard errors."""
    found = []
    for length in lengths:
        sums = values[: len(values) // length * length].reshape(-1, length).sum(axis=1)
        products = sums[1:] * sums[:-1]
        # The second is the larger for a rare flag, of which two may be neighbours by chance.
        variance = max((sums @ sums) ** 2 / len(sums), products @ products / 2)
        found.append(float(products.sum() / np.sqrt(variance)) if variance > 0 else 0.0)
    return found
