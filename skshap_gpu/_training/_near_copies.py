"""Finds the columns of a table that order its rows in nearly the same way."""

from __future__ import annotations

from decimal import Decimal
from numbers import Real
from typing import Literal

import numpy as np

from skshap_gpu._common import Floats, Indices
from skshap_gpu._inputs._frames import FrameTable
from skshap_gpu._inputs._labels import is_text
from skshap_gpu._inputs._table import Table

_LEAST_CORRELATION = 0.95  # of ranks, in either direction
# Longer columns are folded to this length with random signs, which moves a correlation near the
# limit by about 0.003.
_SKETCH_ROWS = 1024
_COMPARED_AT_ONCE = 512


def find_originals(table: Table, columns: Indices) -> Indices:
    """Returns, for each of ``columns``, the first of them that it nearly copies, or else itself.

    A copy is never an original, so a chain of similar columns, as in a spectrum, is not all joined.
    """
    sketches = _sketches(table, columns)
    originals = np.arange(len(columns))
    is_free = np.ones(len(columns), bool)
    for start in range(0, len(columns), _COMPARED_AT_ONCE):
        correlations = sketches[start : start + _COMPARED_AT_ONCE] @ sketches.T
        for place, is_near in enumerate(np.abs(correlations) >= _LEAST_CORRELATION, start):
            if is_free[place]:
                originals[is_near & is_free] = place
                is_free &= ~is_near
    return columns[originals]


def _sketches(table: Table, columns: Indices) -> Floats:
    """Returns unit vectors, whose products are the columns' rank correlations."""
    places = np.arange(table.n_rows) % _SKETCH_ROWS
    signs = np.random.default_rng(0).choice([-1.0, 1.0], table.n_rows)
    sketches = np.zeros((len(columns), _SKETCH_ROWS))
    for sketch, column in zip(sketches, columns.tolist(), strict=True):
        sketch[:] = np.bincount(places, signs * centred_ranks(table, column), _SKETCH_ROWS)
        sketch /= np.linalg.norm(sketch) or 1
    return sketches


def centred_ranks(table: Table, column: int) -> Floats:
    """Ties share their mean rank, and a gap has the middle one."""
    numbers = _as_numbers(table, column)
    is_present = numbers == numbers
    _, places, counts = np.unique(numbers[is_present], return_inverse=True, return_counts=True)
    ranks = np.zeros(table.n_rows)
    ranks[is_present] = (np.cumsum(counts) - (counts + len(places)) / 2)[places]
    return ranks


def kind_of(table: Table, column: int) -> Literal["numbers", "labels", "other"]:
    """What only a pipeline can read, such as dates or lists of words, is "other"."""
    kind = table.kinds[column] if isinstance(table, FrameTable) else "plain"
    if isinstance(table, FrameTable) and kind == "objects":
        try:
            labels = table.coded_labels(column).labels
        except TypeError:
            return "other"
        if any(map(is_text, labels)):
            return "labels"
        return "numbers" if all(isinstance(cell, Real | Decimal) for cell in labels) else "other"
    return (
        "other" if kind == "unusable" else "labels" if kind in ("category", "text") else "numbers"
    )


def _as_numbers(table: Table, column: int) -> Floats:
    """Labels are numbered in the order of their text. What only a pipeline can read is all gaps."""
    if (kind := kind_of(table, column)) == "other":
        return np.full(table.n_rows, np.nan)
    if isinstance(table, FrameTable) and kind == "labels":
        coded = table.coded_labels(column)
        return coded.mapped({label: i for i, label in enumerate(sorted(coded.labels, key=str))})
    return np.asarray(table.values(column), np.float64)
