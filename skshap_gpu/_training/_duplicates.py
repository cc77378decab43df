"""Finds a table's identical rows, and tells copies of one row from rows that tie by chance."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Flags, Floats, Indices, spread
from skshap_gpu._explain._targets import MOST_CLASSES
from skshap_gpu._inputs._arrays import SparseTable
from skshap_gpu._inputs._frames import FrameTable
from skshap_gpu._inputs._records import DocumentTable, ObjectTable, factorize
from skshap_gpu._inputs._table import Table
from skshap_gpu._training._kin import joined, renumbered

Keys = NDArray[np.uint64]

# Copies share their label. Rows that disagree more than this share of what any two rows do are
# separate observations. Numbers disagree by the square of the distance between their ranks.
_MOST_DISAGREEMENT = 0.25
# Many rows with similar numbers are more likely one level of a category than one row measured again
# and again, so they have to agree more closely.
_MOST_REPLICATES, _MOST_DISAGREEMENT_OF_MANY = 6, 0.01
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
    # A single column always accounts for its own ties, so there only a common value is excused.
    limit = 1 / table.n_rows if table.n_columns > 1 else _RARE_SHARE
    is_rare = _are_unlikely(table, firsts, np.log(limit))[duplicates]
    if target is None:
        return in_order_of_appearance(_together(duplicates, is_rare))

    columns = np.array([renumbered(column) for column in target.reshape(len(rows), -1).T])
    labels = reduce(_crossed, columns)
    sets = _crossed(duplicates, labels)  # of rows that are equal in their cells and their label
    if target.dtype.kind in "iuf" and columns.max() >= MOST_CLASSES:
        classes = np.zeros_like(rows)
        is_copied = is_rare & _numbers_agree(columns, duplicates, is_rare, table.n_columns)
        is_sure = _share_a_rare_number(duplicates, labels, sets)
    else:
        classes, is_sure = labels, np.zeros(len(rows), bool)
        is_copied = is_rare & _classes_agree(duplicates, labels, sets, is_rare)[labels]
    found = _together(duplicates, np.isin(duplicates, duplicates[is_copied]))
    found = joined(found, _together(sets, is_sure))
    return in_order_of_appearance(joined(found, _likely_originals(sets, classes, is_copied)))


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


def _crossed(first: Indices, second: Indices) -> Indices:
    return renumbered(first * len(first) + second)


def _together(group_of: Indices, is_chosen: Flags) -> Indices:
    """Returns the grouping of the chosen rows, with each other row alone."""
    return renumbered(np.where(is_chosen, group_of, -1 - np.arange(len(group_of))))


def _sizes(group_of: Indices) -> Indices:
    return np.bincount(group_of)[group_of]


def _classes_agree(duplicates: Indices, labels: Indices, sets: Indices, is_rare: Flags) -> Flags:
    """Returns for each class whether its rare rows tie with rows of the same class. Oversampling
    copies the rows of some classes only."""
    n_rows, n_equal = len(labels), _sizes(duplicates)
    disagreement = (n_equal - _sizes(sets)) / np.maximum(n_equal - 1, 1)
    by_chance = (n_rows - _sizes(labels)) / (n_rows - 1)
    excess = (disagreement - _MOST_DISAGREEMENT * by_chance) * (is_rare & (n_equal > 1))
    return np.bincount(labels, excess) <= 0


def _numbers_agree(columns: Indices, duplicates: Indices, is_rare: Flags, width: int) -> bool:
    """Returns whether the rare rows that tie have nearly the same target, given by its ranks."""
    n_equal = _sizes(duplicates)
    if not (is_tied := is_rare & (n_equal > 1)).any():
        return False
    means = np.array([np.bincount(duplicates, ranks)[duplicates] for ranks in columns]) / n_equal
    squares = ((columns - means) ** 2).sum(axis=0) * n_equal / np.maximum(n_equal - 1, 1)
    are_few = width > 1 and np.median(n_equal[is_tied]) <= _MOST_REPLICATES
    most = _MOST_DISAGREEMENT if are_few else _MOST_DISAGREEMENT_OF_MANY
    return bool(squares[is_tied].mean() <= most * columns.var(axis=1).sum())


def _share_a_rare_number(duplicates: Indices, labels: Indices, sets: Indices) -> Flags:
    """Returns the rows whose target few others have, apart from rows with the same cells.

    That shows a copy if a row's target is usually its own, and its cells do not settle the target.
    """
    sizes, n_equal = _sizes(sets), _sizes(duplicates)
    if np.median(np.bincount(labels)) > 2:
        return np.zeros(len(sets), bool)
    is_open = sizes < n_equal
    are_most_open = 2 * len(np.unique(duplicates[is_open])) > (np.bincount(duplicates) > 1).sum()
    return (2 * sizes > _sizes(labels)) & (is_open | are_most_open)


def _likely_originals(sets: Indices, classes: Indices, is_copied: Flags) -> Indices:
    """Cuts each set of equal rows into as many parts as it is likely to have had originals.

    A class's rare rows show how many times a row of that class was copied, and its common rows were
    copied as often. Which of a set's rows form a part does not matter, as they are all the same.
    """
    _, firsts, sizes = np.unique(sets, return_index=True, return_counts=True)
    class_of, is_witness, n_copies = classes[firsts], is_copied[firsts], np.ones(len(sizes))
    for each in np.unique(class_of[is_witness & (sizes > 1)]):
        n_copies[class_of == each] = np.median(sizes[is_witness & (class_of == each)])
    # To part two copies leaks, while to join two originals costs little. So a tie is rounded down.
    n_parts = np.maximum(sizes / n_copies + 0.4, 1).astype(np.int64)
    places = np.empty_like(sets)
    places[np.argsort(sets, kind="stable")] = spread(sizes)[1]
    return _crossed(sets, places % n_parts[sets])
