"""Finds a table's identical rows, and tells copies of one row from rows that tie by chance."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Flags, Floats, Indices, spread
from skshap_gpu._inputs._arrays import SparseTable
from skshap_gpu._inputs._frames import FrameTable
from skshap_gpu._inputs._records import DocumentTable, ObjectTable, factorize
from skshap_gpu._inputs._table import Table

Keys = NDArray[np.uint64]

# Copies share their label. Rows that disagree more than this share of what any two rows do are
# separate observations.
_MOST_DISAGREEMENT = 0.25
_RARE_SHARE = 0.01  # of the rows, for a value in a table of one column


def find_duplicates(table: Table) -> Indices:
    """Returns a number for each row, equal for identical rows, in order of first appearance."""
    if isinstance(table, SparseTable):
        rows, _, keys = _stored_cells(table)
        hashes = np.zeros(table.n_rows, np.uint64)
        np.add.at(hashes, rows, keys)
        return in_order_of_appearance(hashes)
    hashes = np.zeros(table.n_rows, np.uint64)
    for column in range(table.n_columns):
        hashes = _scrambled(hashes + cell_keys(table, column))
        # In most tables, the first few columns already tell all the rows apart.
        if (column + 1).bit_count() == 1 and np.diff(np.sort(hashes)).all():
            return np.arange(table.n_rows)
    return in_order_of_appearance(hashes)


def find_copies(table: Table, target: NDArray[Any] | None) -> Indices:
    """Returns the same as ``find_duplicates``, except that rows which tie by chance stay apart.

    A copy, as from oversampling, would give its original's label away. But in a table of a few
    categories, new rows tie with old ones too, and a model that was kept from every row with one
    combination of values would know nothing about that combination.
    """
    duplicates, rows = find_duplicates(table), np.arange(table.n_rows)
    _, firsts, counts = np.unique(duplicates, return_index=True, return_counts=True)
    if len(counts) == table.n_rows:
        return rows
    is_copied = counts > 1
    # A single column always accounts for its own ties, so there only a common value is excused.
    limit = 1 / table.n_rows if table.n_columns > 1 else _RARE_SHARE
    is_copied[is_copied] = _are_unlikely(table, firsts[is_copied], np.log(limit))
    originals = np.where(is_copied[duplicates], firsts[duplicates], rows)
    if target is not None and _labels_disagree(target, originals):
        return rows
    return in_order_of_appearance(originals)


def cell_keys(table: Table, column: int) -> Keys:
    """Returns a number for each cell of a column, which is equal for equal cells."""
    if isinstance(table, DocumentTable):
        return _keys_of_objects(table.values(column))
    if isinstance(table, ObjectTable):
        return _keys_of_objects(table.source[:, column].tolist())
    if isinstance(table, FrameTable) and table.kinds[column] in ("objects", "unusable"):
        series = table.column(column)
        return _keys_of_objects(series.to_pylist() if hasattr(series, "to_pylist") else series)
    if isinstance(table, FrameTable) and table.kinds[column] in ("category", "text"):
        return table.coded_labels(column).codes.astype(np.uint64)
    return _keys_of_numbers(table.values(column))


def in_order_of_appearance(keys: NDArray[Any]) -> Indices:
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[places]


def _keys_of_objects(cells: Iterable[Any]) -> Keys:
    """A pipeline's steps may take cells that have no hash, such as lists of words."""
    return factorize(list(map(repr, cells)), "X").codes.astype(np.uint64)


def _keys_of_numbers(numbers: NDArray[Any]) -> Keys:
    numbers = numbers.astype(np.float64) + 0.0  # which gives -0.0 the bits of 0.0
    return np.where(np.isnan(numbers), np.nan, numbers).view(np.uint64)


def _scrambled(keys: Keys) -> Keys:
    for odd_multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        keys = (keys ^ (keys >> np.uint64(32))) * np.uint64(odd_multiplier)
    return keys


def _stored_cells(table: SparseTable) -> tuple[Indices, Indices, Keys]:
    """Returns the row and the column of each cell that is not zero, and a key for its column and
    its value."""
    matrix = table.source.copy()
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    keys = _scrambled(_keys_of_numbers(matrix.data)) + matrix.indices.astype(np.uint64)
    return spread(np.diff(matrix.indptr))[0], matrix.indices, _scrambled(keys)


def _are_unlikely(table: Table, rows: Indices, limit: float) -> Flags:
    """Returns which of ``rows`` have a log-probability below ``limit``, if each column's value
    were drawn apart from the others."""
    if isinstance(table, SparseTable):
        owners, columns, keys = _stored_cells(table)
        n_zeros = table.n_rows - np.bincount(columns, minlength=table.n_columns)
        of_zero = np.log(np.maximum(n_zeros, 1) / table.n_rows)
        changes = np.bincount(
            owners, _log_shares(keys, table.n_rows) - of_zero[columns], table.n_rows
        )
        return of_zero.sum() + changes[rows] < limit
    chances = np.zeros(len(rows))
    for column in range(table.n_columns):
        chances += _log_shares(cell_keys(table, column), table.n_rows)[rows]
        if (chances < limit).all():
            break
    return chances < limit


def _log_shares(keys: Keys, n_rows: int) -> Floats:
    """Returns for each key the logarithm of the share of the rows that have it."""
    _, places, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.log(counts / n_rows)[places]


def _labels_disagree(target: NDArray[Any], originals: Indices) -> bool:
    copies = np.flatnonzero(originals != np.arange(len(originals)))
    strangers = np.random.default_rng(0).integers(len(target), size=len(copies))

    def count_differences(others: Indices) -> int:
        return int(np.count_nonzero(target[copies] != target[others]))

    return count_differences(originals[copies]) > _MOST_DISAGREEMENT * count_differences(strangers)
