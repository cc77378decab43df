"""Tables that are lists of Python objects: rows of cells, records, and documents."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from skshap_gpu._common import Flags, Indices
from skshap_gpu._forest._rules import Header, InputRules, is_all_text
from skshap_gpu._inputs._arrays import ArrayRows, checked
from skshap_gpu._inputs._frames import EXACT_INTEGERS, FrameTable, Kind
from skshap_gpu._inputs._labels import (
    Coded,
    as_numbers,
    is_text,
)
from skshap_gpu._inputs._table import EncodedRows, Table

_ORDINARY_TYPES = frozenset([float, int, bool, str, type(None)])


class ObjectTable(FrameTable):
    """A NumPy array of objects or text, in which any column may hold numbers or labels."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.source = array
        self.n_rows, self.n_columns = array.shape

    @cached_property
    def kinds(self) -> Sequence[Kind]:
        return ["objects"] * self.n_columns

    @property
    def is_float32(self) -> bool:
        return False

    def take(self, rows: slice | Indices) -> Table:
        return ObjectTable(self.source[rows])

    def _dtype_name(self, column: int) -> str:
        return str(self.source.dtype)

    def _numbers(self, column: int) -> NDArray[Any]:
        return as_numbers(self._coded(column), self.describe(column))

    def _coded(self, column: int) -> Coded:
        return factorize(self.source[:, column].tolist(), self.describe(column))

    def _is_none(self, column: int) -> Flags:
        return are_none(self.source[:, column])

    def _holds_codes(self, column: int, coded: Coded, rules: InputRules) -> bool:
        """Returns whether the column holds codes already, and not labels.

        Some libraries read numbers as codes, as they do in a numeric array. Text is always a label.
        """
        if not rules.arrays_hold_codes or any(map(is_text, coded.labels)):
            return False
        known = rules.labels[column]
        has_text = any(is_text(labels[0]) for labels in rules.labels.values() if labels)
        if has_text and not any(map(is_text, known)) and known != tuple(range(len(known))):
            raise ValueError(
                f"{self.describe(column)} has numbers as labels, and in a table of objects they "
                "could be labels or codes. Pass a data frame, or a numeric array of codes."
            )
        return True


class LabelledCells(ObjectTable):
    """Rows of Python values, in which a number in a labelled column is a label and not a code."""

    def __init__(self, cells: list[list[Any]], n_columns: int) -> None:
        self._cells, self.n_rows, self.n_columns = cells, len(cells), n_columns

    @cached_property
    def source(self) -> NDArray[Any]:
        flat = np.fromiter(chain.from_iterable(self._cells), object, self.n_rows * self.n_columns)
        return flat.reshape(self.n_rows, self.n_columns)

    def converted_columns(self, rules: InputRules) -> int:
        return self.n_columns

    def encode(
        self, rules: InputRules, used: Indices, read_elsewhere: Sequence[int] = ()
    ) -> EncodedRows:
        """Encodes ordinary cells one by one, which for a few rows is quicker than by column."""
        try:
            numbers = [_ordinary_numbers(row, rules) for row in self._cells]
        except (KeyError, TypeError):
            return super().encode(rules, used, read_elsewhere)
        block = np.array(numbers, np.float64).reshape(self.n_rows, self.n_columns)
        return checked(ArrayRows(block, np, block.dtype, used), self, rules, used, encode=False)

    def _holds_codes(self, column: int, coded: Coded, rules: InputRules) -> bool:
        return False


def _ordinary_numbers(row: list[Any], rules: InputRules) -> list[float]:
    """Encodes one row. Raises ``KeyError`` or ``TypeError`` if a cell needs the general path."""
    numbers, codes = [], rules.codes
    for column, cell in enumerate(row):
        kind = type(cell)
        if kind not in _ORDINARY_TYPES:
            raise TypeError
        if column in codes:
            is_gap = (cell is None or cell != cell) and cell not in codes[column]
            is_allowed_gap = is_gap and column not in rules.hash_codes
            numbers.append(np.nan if is_allowed_gap else codes[column][cell])
        elif kind is str or (kind is int and abs(cell) >= EXACT_INTEGERS):
            raise TypeError
        else:
            numbers.append(np.nan if cell is None else cell)
    return numbers


def are_none(cells: NDArray[Any]) -> Flags:
    return np.fromiter((cell is None for cell in cells), bool, len(cells))


def factorize(values: list[Any], what: str) -> Coded:
    pandas_gap = getattr(sys.modules.get("pandas"), "NA", None)
    places: dict[Hashable, int] = {}

    def code(value: Any) -> int:
        if value is None or value is pandas_gap:
            return -1
        if not isinstance(value, Hashable):
            raise TypeError(
                f"{what} holds a {type(value).__name__}, but each argument must be a string or a "
                "number. Give each such value a column of its own."
            )
        return -1 if value != value else places.setdefault(value, len(places))

    codes = np.fromiter(map(code, values), np.int64, len(values))
    return Coded(codes, [plain_label(label) for label in places])


def plain_label(label: Any) -> Hashable:
    return label.item() if isinstance(label, np.number | np.bool_ | np.str_) else label


def are_records(X: Any) -> bool:
    first = X[0] if isinstance(X, list | tuple) and X else X
    return isinstance(first, Mapping) and not sparse.issparse(first)  # SciPy's DOK is a dict


def first_record(X: Any) -> Mapping[Any, Any]:
    return X if isinstance(X, Mapping) else X[0] if X else {}


class MissingKeyError(ValueError):
    """A record has no value for one of the model's columns."""


class RecordTable(LabelledCells):
    """Records, which are dicts of one row each, with their values put in the columns' order."""

    def __init__(self, cells: list[list[Any]], header: Header | None, n_columns: int) -> None:
        super().__init__(cells, n_columns)
        self.header, self.names = header, header if header and is_all_text(header) else None  # type: ignore[assignment]

    @classmethod
    def of(cls, X: Any, header: Header | None) -> RecordTable:
        """Reads a record or a list of records. The default header is the first record's keys."""
        records: Sequence[Any] = [X] if isinstance(X, Mapping) else X
        header = tuple(records[0]) if header is None else header
        if isinstance(X, Mapping) and X and all(map(_is_column, X.values())):
            raise TypeError(
                "X is a dict of columns, but a dict is read as one row. Pass pandas.DataFrame(X)."
            )
        cells = [_cells(record, row, header) for row, record in enumerate(records)]
        return cls(cells, header, len(header))

    def take(self, rows: slice | Indices) -> Table:
        cells = self._cells[rows] if isinstance(rows, slice) else [self._cells[i] for i in rows]
        return RecordTable(cells, self.header, self.n_columns)

    def as_frame(self, none_columns: Sequence[int] = ()) -> Any:
        """Returns the records as a pandas frame, since steps and training do not take records.

        None becomes NaN, as it would if the records were read from a file. The ``none_columns``
        keep None, and remain columns of objects.
        """
        try:
            import pandas
        except ImportError as error:
            raise ImportError(
                "Records reach a pipeline's steps, or training, as a pandas frame. Run "
                "`pip install pandas`, or pass a table."
            ) from error
        cells = np.array(self.source)
        is_gap = _is_none(cells)
        is_gap[:, list(none_columns)] = False
        cells[is_gap] = np.nan
        frame = pandas.DataFrame(cells, columns=self.header and list(self.header), dtype=object)
        return with_inferred_types(frame, none_columns)


def with_inferred_types(frame: Any, as_objects: Sequence[int] = ()) -> Any:
    """Returns a pandas frame of objects with a fitting type inferred for each column.

    The columns in ``as_objects`` remain objects.
    """
    typed = frame.infer_objects()
    # Two more kinds of column remain objects. A column with nothing but gaps could be text or
    # numbers, and objects pass for either. A column with None would have it turned into NaN by
    # pandas' type for text, and an encoder treats NaN as a different label.
    stays = frame.isna().all().to_numpy() | _is_none(frame.to_numpy(object)).any(axis=0)
    for column in {*np.flatnonzero(stays).tolist(), *as_objects}:
        typed.isetitem(column, frame.iloc[:, [column]])
    return typed


def _is_none(cells: NDArray[Any]) -> Flags:
    return are_none(cells.ravel()).reshape(cells.shape)


def _is_column(value: Any) -> bool:
    return isinstance(value, list | dict) or getattr(value, "ndim", 0) > 0


def _cells(record: Any, row: int, header: Header) -> list[Any]:
    if not isinstance(record, Mapping):
        raise TypeError(f"Row {row} of X is a {type(record).__name__}, where the first is a dict.")
    # Keys are tested first, because indexing a defaultdict would invent a value and store it.
    if missing := [name for name in header if name not in record]:
        more = f" and {len(missing) - 1} more" * (len(missing) > 1)
        raise MissingKeyError(
            f"Record {row} lacks the key {missing[0]!r}{more}. Give every column a value, with "
            "None for one that is not known."
        )
    return [record[name] for name in header]


def are_documents(X: Any) -> bool:
    """Returns whether X has one dimension."""
    if isinstance(X, list | tuple):
        return not X or isinstance(X[0], str | bytes) or not hasattr(X[0], "__len__")
    return len(getattr(X, "shape", ())) == 1 and not hasattr(X, "__cuda_array_interface__")


def check_documents(X: Any, step: str, only_text: bool) -> None:
    """Raises ``TypeError`` unless X is a list of documents for the ``step`` that loops over X.

    Given a frame, such a step would mistake the column names for the documents.
    """
    takes = f"but the pipeline's {step} takes a list of documents."
    columns = getattr(X, "column_names", getattr(X, "columns", None))
    n_axes = len(getattr(X, "shape", ()))
    if columns is not None and n_axes != 1:
        name = repr(next(iter(columns))) if len(columns) == 1 else "name"
        raise TypeError(f"X is a frame, {takes} Pass the column of text, as X[{name}].")
    if isinstance(X, Mapping) and n_axes == 0:
        if only_text:
            raise TypeError(f"X is a record, {takes} Pass its text, as [X[{_text_key(X)}]].")
    elif n_axes > 1 and only_text:
        raise TypeError(f"X is a table, {takes} Pass the column of text, as X[:, 0].")
    elif not (n_axes or isinstance(X, list | tuple)):
        raise TypeError(f"X is a {type(X).__name__}, {takes} Pass a list of strings.")
    elif only_text:
        for row, document in enumerate(X):
            if not isinstance(document, str | bytes):
                raise TypeError(f"Row {row} of X is {_no_text(document, takes)}")


def _no_text(document: Any, takes: str) -> str:
    if isinstance(document, Mapping):
        return f"a record, {takes} Pass [record[{_text_key(document)}] for record in X]."
    if hasattr(document, "__len__"):
        return f"a {type(document).__name__}, {takes} Pass one string for each row."
    return f'{document!r}, {takes} Pass one string for each row, with "" for a missing one.'


def _text_key(record: Mapping[Any, Any]) -> str:
    keys = [key for key, value in record.items() if isinstance(value, str)]
    return repr(keys[0]) if len(keys) == 1 else "key"


class DocumentTable(Table):
    """A one-dimensional X, such as texts or dicts, that a pipeline's steps turn into a table."""

    n_columns = 1

    def __init__(self, documents: Any) -> None:
        self.source, self.n_rows = documents, len(documents)

    @property
    def is_float32(self) -> bool:
        return False

    def take(self, rows: slice | Indices) -> Table:
        documents = getattr(self.source, "iloc", self.source)
        if isinstance(documents, list | tuple) and not isinstance(rows, slice):
            return DocumentTable([documents[row] for row in rows])
        return DocumentTable(documents[rows])

    def encode(self, rules: InputRules, used: Indices) -> EncodedRows:
        raise ValueError(
            "X has one dimension, and the pipeline's steps do not make a table of it. Reshape it "
            "with X.reshape(1, -1) if it is a single row, or X.reshape(-1, 1) if it is one feature."
        )

    def values(self, column: int) -> NDArray[Any]:
        return np.fromiter(self.source, object, self.n_rows)
