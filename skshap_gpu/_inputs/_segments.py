"""Divides a table's rows into segments, by a label for each row."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_into_series
from numpy.typing import NDArray

from skshap_gpu._common import Indices, is_listing
from skshap_gpu._inputs import to_host
from skshap_gpu._inputs._arrow import is_arrow, plain_column, plain_series
from skshap_gpu._inputs._labels import Coded, sorted_levels
from skshap_gpu._inputs._narwhals import code_text
from skshap_gpu._inputs._records import factorize, plain_label
from skshap_gpu._inputs._table import Table

_SLAB_ROWS = 2**19


class Segments(NamedTuple):
    """A division of rows into segments: each segment's label and size, and each row's segment."""

    labels: NDArray[Any]  # sorted, with None last if some rows have no label
    counts: Indices
    # None if all rows form one segment
    of_row: NDArray[np.uint32] | None


def segments_of(table: Table, by: Any) -> Segments:
    """Returns the segments for ``by``, which has a label for each row or names some columns."""
    header = table.header or ()
    names = by if isinstance(by, list | tuple) else [by]
    is_named = len(names) > 0 and all(np.isscalar(name) and name in header for name in names)
    if is_named and names is by and len(by) == table.n_rows:
        raise ValueError(
            f"by={by!r} could be a label for each row of X, or the names of its columns. For "
            "labels, pass numpy.array(by). For the columns, pass a list of tuples, with each "
            "row's values in them."
        )
    if is_named and names is not by:
        return find_segments(table.column(header.index(by)), table.n_rows)
    elif is_named:
        return _crossed([segments_of(table, name) for name in names])
    elif isinstance(by, str):
        known = f"such as {header[0]!r}" if header else "but it has no names"
        raise ValueError(
            f"by must hold one label for each of X's {table.n_rows} rows, or name columns of X, "
            f"{known}; it is {by!r}."
        )
    return find_segments(by, table.n_rows)


def _crossed(columns: list[Segments]) -> Segments:
    """Returns a segment for each tuple of labels that occurs."""
    of_row = np.zeros(1, np.int64)
    for column in columns:
        codes = of_row * len(column.labels) + np.asarray(column.of_row)
        _, firsts, of_row, counts = np.unique(codes, True, True, True)
    in_firsts: list[Indices] = [np.asarray(each.of_row)[firsts] for each in columns]
    by_column = [each.labels[own] for each, own in zip(columns, in_firsts, strict=True)]
    labels = zip(*by_column, strict=True)
    return Segments(np.fromiter(labels, object), counts, of_row.astype(np.uint32))


def find_segments(by: Any, n_rows: int, what: str = "by") -> Segments:
    """``what`` names the labels for a message."""
    if by is None:
        return Segments(np.array([None]), np.array([n_rows]), None)
    by = plain_series(to_host(by))
    if is_arrow(by):
        by = plain_column(
            by if hasattr(by, "chunks") else sys.modules["pyarrow"].chunked_array([by])
        )
    if not is_listing(by) or len(by) != n_rows or len(getattr(by, "shape", [0])) != 1:
        found = f"has shape {np.shape(by)}" if is_listing(by) else f"is {by!r}"
        raise ValueError(
            f"by must hold one label for each of X's {n_rows} rows, or name columns of X; it "
            f"{found}."
        )
    tally: Counter[Hashable] = Counter()
    segment_of, labels_by_slab = np.empty(n_rows, np.uint32), []
    slabs = [slice(start, start + _SLAB_ROWS) for start in range(0, n_rows, _SLAB_ROWS)]
    for rows in slabs:
        coded = _coded(getattr(by, "iloc", by)[rows], what)
        np.add(coded.codes, 1, out=segment_of[rows], dtype=np.int32, casting="unsafe")
        counts = np.bincount(segment_of[rows], minlength=len(coded.labels) + 1)
        present = np.flatnonzero(counts)
        labels = [coded.labels[code - 1] if code else None for code in present.tolist()]
        for label, count in zip(labels, counts[present].tolist(), strict=True):
            tally[label] += count
        labels_by_slab.append((present, labels))

    segments = [*_in_order([label for label in tally if label is not None], by, what), None]
    places = {label: place for place, label in enumerate(segments[: len(tally)])}
    for rows, (present, labels) in zip(slabs, labels_by_slab, strict=True):
        lookup = np.zeros(present[-1] + 1, np.uint32)
        lookup[present] = [places[label] for label in labels]
        segment_of[rows] = lookup.take(segment_of[rows])
    return Segments(np.fromiter(places, object), np.array([*map(tally.get, places)]), segment_of)


def _in_order(labels: list[Hashable], by: Any, what: str) -> Sequence[Hashable]:
    if getattr(getattr(by, "dtype", None), "ordered", False) and hasattr(by.dtype, "categories"):
        present = set(labels)
        return [label for label in by.dtype.categories.tolist() if label in present]
    return sorted_levels(Coded(np.arange(len(labels)), labels), what)


def _coded(by: Any, what: str) -> Coded:
    if type(by).__module__.startswith("pandas"):
        array = getattr(by, "array", by)
        is_coded = hasattr(array, "codes") and len(array.categories) <= len(array)
        codes, labels = (
            (array.codes, array.categories) if is_coded else sys.modules["pandas"].factorize(by)
        )
        return Coded(codes, [plain_label(label) for label in labels.tolist()])
    if is_into_series(by):
        series = nw.from_native(by, series_only=True)
        if series.dtype in (nw.String, nw.Categorical, nw.Enum):
            return code_text(series, what)
        by = series.to_list() if series.null_count() else series.to_numpy()
    if isinstance(by, np.ndarray) and by.dtype != object and not np.ma.is_masked(by):
        labels, codes = np.unique(by, return_inverse=True)
        is_gap = labels != labels
        return Coded(np.where(is_gap[codes], -1, codes), list(map(plain_label, labels)))
    return factorize(by.tolist() if hasattr(by, "tolist") else list(by), what)
