"""A frame's columns as encoded rows. Text and categories are encoded a batch at a time."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Flags, Indices
from skshap_gpu._forest._rules import InputRules, Labels
from skshap_gpu._inputs._arrays import checked
from skshap_gpu._inputs._labels import (
    Coded,
    as_numbers,
    check_gaps,
    encode_labels,
    encode_numbers,
    is_text,
    refuse_dtype,
    sorted_levels,
)
from skshap_gpu._inputs._table import (
    FLOAT32,
    FLOAT64,
    EncodedRows,
    Table,
    exact_float,
    is_long_integer,
)
from skshap_gpu._machine._native import host_module
from skshap_gpu._machine._resources import Copier, Piece

# A column's memo learns at most this many cells, which keeps the memo within 13 MB.
_MOST_LEARNED_CELLS = 2**15

# The kinds of column. A "plain" column holds numbers that can be read in place, and a "number"
# column holds numbers that must be converted first. "objects" may turn out to be text or numbers.
Kind = Literal["plain", "number", "category", "text", "objects", "unusable"]
Converter = Callable[["FrameTable", int, InputRules], NDArray[Any]]
EXACT_INTEGERS = 2**53  # float64 holds every smaller integer exactly
_LEAST_ROWS_FOR_MEMOS = 8192
_MOST_LABELS_FOR_MEMOS = 2**14  # with more labels, nearly every batch would bring new ones


@dataclass
class LazyColumn:
    """A column that is encoded as numbers only when its rows are read.

    A memo, from csrc/host/memo.h, remembers the number for each distinct cell, so that Python
    encodes each distinct cell only once.
    """

    encode: Callable[[slice | Indices], NDArray[Any]]
    # None if every batch is encoded in Python
    memo: object = None
    n_learned: int = 0

    def piece(self, start: int, stop: int) -> Piece:
        if (memo := self.memo) is None:
            return self.encode(slice(start, stop))[None]
        return memo, start, stop

    def learn(self, piece: Piece, rows: Indices) -> Piece:
        """Teaches the memo the new cells in ``rows``, and returns the piece to copy again."""
        memo, start, stop = piece
        self.n_learned += len(rows)
        if self.n_learned > _MOST_LEARNED_CELLS:
            self.memo = None  # too few cells repeat
            return self.piece(start, stop)
        numbers = np.ascontiguousarray(self.encode(rows), np.float64)
        host_module().learn(memo, rows[:, None], numbers[:, None])
        return piece


def memo_of_cells(cells: NDArray[Any]) -> object:
    """Returns a memo for integer codes, or for objects, which are told apart by their addresses."""
    return host_module().memo_of_cells(cells[:, None])


def memo_of_text(column: Any) -> object:
    """Returns a memo for a column of text that exports Arrow data, and None for other columns."""
    export = getattr(column, "__arrow_c_stream__", None)  # older frame libraries lack this method
    return export and host_module().memo_of_text(export())


class ColumnRows(EncodedRows):
    """Rows that are put together from separate columns.

    The ``unused`` columns are no part of the rows, but they are read too, because a cell in them
    may be one that the model refuses.
    """

    order = "F"

    def __init__(
        self,
        columns: list[NDArray[Any] | LazyColumn],
        unused: list[LazyColumn],
        n_rows: int,
        dtype: np.dtype[Any],
    ) -> None:
        self._columns, self._unused = columns, unused
        self.n_rows, self.width, self.dtype = n_rows, len(columns), dtype

    def read(self, start: int, stop: int) -> Any:
        block = np.empty((self.width, stop - start), self.dtype)
        self.write(start, stop, block, Copier())
        return block.T

    def write(self, start: int, stop: int, target: NDArray[Any], copier: Copier) -> None:
        _write(self._columns, start, stop, target, copier)
        for column in self._unused:
            _write([column], start, stop, np.empty((1, stop - start), np.float32), copier)


def _write(
    columns: list[NDArray[Any] | LazyColumn], start: int, stop: int, target: Any, copier: Copier
) -> None:
    pieces = [
        column.piece(start, stop) if isinstance(column, LazyColumn) else column[None, start:stop]
        for column in columns
    ]
    for place, rows in copier.concatenate(pieces, target).items():
        column, piece = columns[place], pieces[place]
        assert isinstance(column, LazyColumn)
        if copier.concatenate([column.learn(piece, np.frombuffer(rows, np.int64))], target[place]):
            raise RuntimeError("X changed while it was being read. Leave it alone during the call.")


class FrameTable(Table):
    """A table whose columns each have their own type. Subclasses adapt it to a frame library."""

    memo_kinds: tuple[Kind, ...] = ()
    # The method ``converted`` makes copies of the table that are asked about one column only. In
    # such a copy, this holds the rows of that column that are being encoded.
    _part: Any = None

    @property
    @abstractmethod
    def kinds(self) -> Sequence[Kind]: ...

    @abstractmethod
    def _dtype_name(self, column: int) -> str: ...

    @abstractmethod
    def _numbers(self, column: int) -> NDArray[Any]:
        """Returns a numeric column, with NaN for gaps."""

    @abstractmethod
    def _coded(self, column: int) -> Coded:
        """Returns a column that is not numeric, as labels and codes."""

    @abstractmethod
    def _is_none(self, column: int) -> Flags:
        """Returns the gaps that scikit-learn sees as None, and not as NaN."""

    def _holds_codes(self, column: int, coded: Coded, rules: InputRules) -> bool:
        return False

    def _is_integer(self, column: int) -> bool:
        return False

    def _present_integers(self, column: int) -> NDArray[Any]:
        """Returns the exact integers of a column that may have gaps, with the gaps left out."""
        raise NotImplementedError

    def _has_common_float_type(self) -> bool:
        """Returns whether float columns make scikit-learn convert the whole table to float64."""
        return False

    def _rounds_integers_once(self, rules: InputRules) -> bool:
        once = rules.integers_as_float32
        return "columns with floats" in once or (
            "columns" in once and not self._has_common_float_type()
        )

    def is_ordered(self, column: int) -> bool:
        return False

    @cached_property
    def label_columns(self) -> Sequence[int]:
        def holds_text(column: int) -> bool:
            try:
                labels = self._coded(column).labels
            except TypeError:  # Cells such as lists are refused later, unless a step converts them.
                return False
            return not labels or any(map(is_text, labels))

        return [
            column
            for column, kind in enumerate(self.kinds)
            if kind in ("category", "text") or (kind == "objects" and holds_text(column))
        ]

    def declared_levels(self, column: int) -> Labels | None:
        return tuple(self._coded(column).labels) if self.kinds[column] == "category" else None

    def levels(self, column: int) -> Labels:
        if self.kinds[column] in ("plain", "number"):
            return super().levels(column)
        return self.declared_levels(column) or self.present_levels(column)

    def present_levels(self, column: int) -> Labels:
        return sorted_levels(self._coded(column), self.describe(column))

    def values(self, column: int) -> NDArray[Any]:
        if self.kinds[column] in ("plain", "number"):
            return self._numbers(column)
        return self._coded(column).decoded()

    def none_columns(self) -> list[int]:
        """Returns the columns in which scikit-learn would see some gap as None."""
        loose = [column for column, kind in enumerate(self.kinds) if kind in ("text", "objects")]
        return [column for column in loose if self._is_none(column).any()]

    def has_gaps(self, column: int) -> bool:
        return self.kinds[column] != "unusable" and bool(
            (self.coded_labels(column).codes < 0).any()
        )

    def coded_labels(self, column: int) -> Coded:
        """Returns any column as labels, with integers exact however large they are."""
        if self.kinds[column] not in ("plain", "number"):
            return self._coded(column)
        numbers = self._numbers(column)
        is_present = numbers == numbers
        is_rounded = numbers.dtype.kind == "f" and self._is_integer(column)
        present = self._present_integers(column) if is_rounded else numbers[is_present]
        codes = np.full(len(numbers), -1)
        distinct, codes[is_present] = np.unique(present, return_inverse=True)
        return Coded(codes, distinct.tolist())

    def _memo(self, series: Any, kind: Kind) -> object:
        """Returns a memo with which native code recognises the column's cells, or None."""
        return None

    def _suits_memo(self, column: int, rules: InputRules) -> bool:
        return (
            self.n_rows >= _LEAST_ROWS_FOR_MEMOS
            and self.kinds[column] in self.memo_kinds
            and 0 < len(rules.labels.get(column, ())) <= _MOST_LABELS_FOR_MEMOS
        )

    def converted_columns(self, rules: InputRules) -> int:
        return sum(
            (kind != "plain" or column in rules.labels) and not self._suits_memo(column, rules)
            for column, kind in enumerate(self.kinds)
        )

    def encode(
        self, rules: InputRules, used: Indices, read_elsewhere: Sequence[int] = ()
    ) -> EncodedRows:
        # A column that is not numeric is checked even if no tree splits on it.
        suspect = {i for i, kind in enumerate(self.kinds) if kind not in ("plain", "number")}
        wanted = sorted(suspect.difference(read_elsewhere, rules.ignored).union(used.tolist()))
        convert = type(self).encoded_column
        columns = {i: self.converted(i, rules, convert) for i in wanted}
        chosen = [columns.pop(i) for i in used.tolist()]
        unused = [column for column in columns.values() if isinstance(column, LazyColumn)]
        dtypes = {column.dtype for column in chosen if not isinstance(column, LazyColumn)}
        rows = ColumnRows(chosen, unused, self.n_rows, self._common_dtype(dtypes, rules))
        return checked(rows, self, rules, used, encode=False)

    def converted(
        self, column: int, rules: InputRules, convert: Converter
    ) -> NDArray[Any] | LazyColumn:
        """Returns the column as ``convert`` encodes it, lazily if it is long and has few labels."""
        if not self._suits_memo(column, rules):
            return convert(self, column, rules)

        whole = self._whole_series(column)

        def encode(rows: slice | Indices) -> NDArray[Any]:
            # Taking rows from the whole table would take them from every column.
            table = copy.copy(self)
            table._part = _take(whole, rows)
            return convert(table, column, rules)

        return LazyColumn(encode, self._memo(whole, self.kinds[column]))

    def _whole_series(self, column: int) -> Any:
        raise NotImplementedError

    def _series(self, column: int) -> Any:
        return self._whole_series(column) if self._part is None else self._part

    def _common_dtype(self, dtypes: set[np.dtype[Any]], rules: InputRules) -> np.dtype[Any]:
        if rules.integers_as_float32 and any(map(is_long_integer, dtypes)):
            return FLOAT32 if self._rounds_integers_once(rules) else FLOAT64
        return FLOAT64 if any(exact_float(dtype) is FLOAT64 for dtype in dtypes) else FLOAT32

    def encoded_column(self, column: int, rules: InputRules) -> NDArray[Any]:
        """Returns a column as the model sees it."""
        kind, labelled = self.kinds[column], column in rules.labels
        if kind == "plain" and not labelled:
            return self._numbers(column)
        what = self.describe(column)
        if kind == "unusable":
            raise refuse_dtype(what, f"{self._dtype_name(column)} values")
        if kind in ("plain", "number"):
            return self._encoded_numbers(column, rules, what)
        coded = self._coded(column)
        if labelled and not self._holds_codes(column, coded, rules):
            codes = encode_labels(coded, rules, column, what)
            if None in rules.labels[column]:  # scikit-learn's encoders tell None from NaN
                codes[self._is_none(column)] = rules.labels[column].index(None)
            return codes
        if kind == "category" and rules.arrays_hold_codes and coded.present():
            raise ValueError(
                f"{what} has a categorical dtype, but the model has no labels for it. Pass the "
                "numbers or codes that it was trained on."
            )
        return as_numbers(coded, what)

    def _encoded_numbers(self, column: int, rules: InputRules, what: str) -> NDArray[Any]:
        numbers, labelled = self._numbers(column), column in rules.labels
        is_rounded = (
            self.kinds[column] == "number"
            and self._is_integer(column)
            and (np.abs(numbers) >= EXACT_INTEGERS).any()
        )
        if not is_rounded:
            return encode_numbers(numbers, rules, column, what, np) if labelled else numbers
        gaps, exact, numbers = np.isnan(numbers), self._present_integers(column), numbers.copy()
        if labelled:
            check_gaps(gaps, rules, column, what)
            numbers[~gaps] = encode_numbers(exact, rules, column, what, np)
        elif self._rounds_integers_once(rules):
            numbers[~gaps] = exact.astype(np.float32)
        return numbers


def _take(series: Any, rows: slice | Indices) -> Any:
    """Returns the given ``rows`` of a series. The rows must be in rising order."""
    if not isinstance(rows, slice):
        # Arrow joins all of a column's chunks before it takes rows, so the column is first sliced
        # down to the range of those rows.
        first, last = int(rows[0]), int(rows[-1])
        series, rows = _take(series, slice(first, last + 1)), rows - first
    return getattr(series, "iloc", series)[rows]
