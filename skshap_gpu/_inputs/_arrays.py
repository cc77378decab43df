"""Tables of numbers, dense or sparse, and the checks that depend on the values in a table."""

from __future__ import annotations

from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Indices
from skshap_gpu._forest._rules import Holder, InputRules
from skshap_gpu._inputs._labels import encode_numbers
from skshap_gpu._inputs._table import (
    FLOAT32,
    FLOAT64,
    EncodedRows,
    Table,
    exact_float,
    reading_dtype,
)
from skshap_gpu._machine._resources import Copier

_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the smallest number that float32 rounds to infinity


def checked(
    rows: EncodedRows, table: Table, rules: InputRules, used: Indices, encode: bool
) -> EncodedRows:
    """Returns rows that raise, as they are read, at any value that the model does not accept.

    With ``encode``, numeric labels are also replaced by their codes. In that case ``rows`` may hold
    integers, since floats could not tell large labels apart.
    """
    encode = encode and bool(rules.labels)
    if rules.accepts_nan and rules.accepts_inf and not encode:
        return rows
    features = used if rows.only_used_features else np.arange(rows.width)
    return _CheckedRows(rows, table, rules, features, encode)


class _CheckedRows(EncodedRows):
    """Wraps rows to encode their numeric labels, and to refuse NaN or infinity, block by block."""

    def __init__(
        self, rows: EncodedRows, table: Table, rules: InputRules, features: Indices, encode: bool
    ) -> None:
        self.n_rows, self.width = rows.n_rows, rows.width
        self.dtype = rows.dtype if rows.dtype.kind == "f" else FLOAT64
        self.only_used_features, self.order = rows.only_used_features, rows.order
        self.xp = rows.xp
        self._rows, self._table, self._rules, self._features = rows, table, rules, features
        self._labelled = np.flatnonzero(np.isin(features, list(rules.labels) if encode else []))

    def read(self, start: int, stop: int) -> Any:
        block = given = self._rows.read(start, stop)
        if given.dtype != self.dtype:
            is_narrow = "array" in self._rules.integers_as_float32
            block = (given.astype(np.float32) if is_narrow else given).astype(self.dtype)
        elif len(self._labelled):
            block = given.copy(order="K")
        for place in self._labelled:
            column = int(self._features[place])
            what = self._table.describe(column)
            block[:, place] = encode_numbers(given[:, place], self._rules, column, what, self.xp)
        if not self._rules.accepts_nan:
            self._refuse(self.xp.isnan(block), "missing values (NaN)")
        if not self._rules.accepts_inf:
            self._refuse(self.xp.isinf(block), "infinity")
            if block.dtype == FLOAT64:  # only models that round to float32 refuse infinity
                self._refuse(abs(block) >= _FLOAT32_OVERFLOW, "a number too large for float32")
        return block

    def _refuse(self, found: Any, what: str) -> None:
        if found.any():
            column = int(self._features[int(found.any(axis=0).argmax())])
            raise ValueError(
                f"{self._table.describe(column)} contains {what}, for which this model makes no "
                "prediction. Replace those values first."
            )


class ArrayTable(Table):
    """A dense array of numbers, on the host or on a GPU."""

    def __init__(self, array: Any, xp: ModuleType, holder: Holder = "array") -> None:
        self.source, self.xp, self._holder = array, xp, holder
        self.n_rows, self.n_columns = array.shape

    @property
    def is_float32(self) -> bool:
        return self.source.dtype.kind == "f" and self.source.itemsize == 4

    def take(self, rows: slice | Indices) -> Table:
        return type(self)(self.source[rows], self.xp, self._holder)

    def encode(self, rules: InputRules, used: Indices) -> EncodedRows:
        dtype = reading_dtype(self.source.dtype, rules, self._holder)
        rows = ArrayRows(self.source, self.xp, dtype, used)
        return checked(rows, self, rules, used, encode=not rules.arrays_hold_codes)

    def values(self, column: int) -> NDArray[Any]:
        values = self.source[:, column]
        return values if self.xp is np else values.get()

    def on_host(self) -> Table:
        return self if self.xp is np else ArrayTable(self.source.get(), np)


class UsedValuesTable(ArrayTable):
    """The values of a model's used features, which its steps and rules have already encoded."""

    def encode(self, rules: InputRules, used: Indices) -> EncodedRows:
        return ArrayRows(self.source, self.xp, self.source.dtype)


class ArrayRows(EncodedRows):
    """The rows of a dense array, converted to ``dtype`` as they are read.

    ``used`` lists the columns that the model splits on. It is None if the array has only those.
    """

    def __init__(
        self, array: Any, xp: ModuleType, dtype: np.dtype[Any], used: Indices | None = None
    ) -> None:
        self._array, self.xp, self.dtype = array, xp, dtype
        self.n_rows, self.width = array.shape
        self.order = "F" if abs(array.strides[0]) < abs(array.strides[1]) else "C"
        self._is_ready = array.dtype == dtype and (xp is not np or array.flags.aligned)
        # Picking out the used columns is slower than copying every column, unless most are unused.
        picks = used is not None and 4 * len(used) < self.width and (xp is np or not self._is_ready)
        self._picked = used if picks else None
        self.only_used_features = used is None or picks
        if self._picked is not None:
            self.width = len(self._picked)

    def _rows(self, start: int, stop: int) -> Any:
        rows = self._array[start:stop]
        return rows if self._picked is None else rows[:, self._picked]

    def read(self, start: int, stop: int) -> Any:
        rows = self._rows(start, stop)
        return rows if self._is_ready else rows.astype(self.dtype)

    def write(self, start: int, stop: int, target: NDArray[Any], copier: Copier) -> None:
        if self._picked is not None and self._is_ready and self.order == "C":
            copier.pick(self._array[start:stop], self._picked, target)
            return
        rows = self._rows(start, stop)
        copier.concatenate([rows if self.order == "C" else rows.T], target)


class NoRows(ArrayTable):
    """An empty table that stands for the columns that a model says it was trained on."""

    def __init__(self, n_columns: int = 0, names: tuple[str, ...] | None = None) -> None:
        super().__init__(np.empty((0, n_columns)), np)
        self.header = self.names = names

    @classmethod
    def like(cls, table: Table) -> NoRows:
        columns = cls(table.n_columns, table.names)
        columns.header = table.header
        return columns

    def values(self, column: int) -> NDArray[Any]:
        return np.empty(0)


class SparseTable(Table):
    """A SciPy sparse matrix, held in CSR form."""

    def __init__(self, matrix: Any) -> None:
        self.source = matrix.tocsr()
        self.n_rows, self.n_columns = matrix.shape
        starts, n_stored = self.source.indptr, min(len(self.source.indices), len(self.source.data))
        is_ordered = len(starts) == self.n_rows + 1 and (starts[1:] >= starts[:-1]).all()
        if not is_ordered or starts[0] < 0 or starts[-1] > n_stored:
            raise ValueError(
                "X is a damaged sparse matrix: its indptr is not valid. Build it again."
            )

    @property
    def is_float32(self) -> bool:
        return bool(self.source.dtype == FLOAT32)

    def take(self, rows: slice | Indices) -> Table:
        return SparseTable(self.source[rows])

    def encode(self, rules: InputRules, used: Indices) -> EncodedRows:
        if rules.sparse_absent == "error":
            raise TypeError("This model does not take sparse input. Pass X.toarray() instead.")
        dtype, absent = reading_dtype(self.source.dtype, rules, "array"), 0.0
        if rules.sparse_absent == "missing":
            dtype, absent = exact_float(dtype), np.nan
        rows = SparseRows(self.source, dtype, used, absent)
        needs_codes = rules.labels and not rules.arrays_hold_codes
        takes_all = rules.accepts_nan and rules.accepts_inf
        if not needs_codes and (takes_all or (absent == 0 and _are_finite(self.source.data))):
            return rows
        return checked(rows, self, rules, used, encode=not rules.arrays_hold_codes)

    def values(self, column: int) -> NDArray[Any]:
        return self._by_column[:, [column]].toarray().ravel()

    @cached_property
    def _by_column(self) -> Any:
        return self.source.tocsc()


def _are_finite(values: NDArray[Any]) -> bool:
    """Returns whether the values are finite, even as float32."""
    largest = float(np.finfo(np.float32).max)
    return bool(-largest < values.min(initial=0) and values.max(initial=0) < largest)


class SparseRows(EncodedRows):
    """The used columns of a CSR matrix, in which an entry that is not stored means ``absent``."""

    def __init__(self, matrix: Any, dtype: np.dtype[Any], used: Indices, absent: float) -> None:
        self._matrix, self._used, self.absent = matrix, used, absent
        self.n_rows, self.width, self.dtype = matrix.shape[0], len(used), dtype
        self.n_stored = matrix.nnz

    def read(self, start: int, stop: int) -> Any:
        stored = self._matrix[start:stop][:, self._used]  # a copy, which is safe to change
        stored.sum_duplicates()
        block = np.full(stored.shape, self.absent, self.dtype)
        rows = np.repeat(np.arange(stop - start), np.diff(stored.indptr))
        block[rows, stored.indices] = stored.data
        return block

    def stored(self, start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Returns the CSR arrays of these rows: the rows' starts, the columns and the values.

        The columns of each row are sorted and distinct.
        """
        matrix = self._matrix
        if not matrix.has_canonical_format:
            matrix, start, stop = matrix[start:stop], 0, stop - start
            matrix.sum_duplicates()
        starts = matrix.indptr[start : stop + 1]
        return starts, matrix.indices[starts[0] : starts[-1]], matrix.data[starts[0] : starts[-1]]
