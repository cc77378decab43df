"""A user's table of any kind behind one interface, and its rows as the engines read them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Indices
from skshap_gpu._forest._rules import Header, Holder, InputRules, Labels
from skshap_gpu._machine._resources import Copier

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class EncodedRows(ABC):
    """A table's rows as the engines read them: floats, with NaN for gaps and codes for labels.

    The rows are safe to read from several threads at once.
    """

    n_rows: int
    width: int
    dtype: np.dtype[Any]  # float32 or float64
    only_used_features: bool = True  # if False, the rows have all of the model's features
    order: Literal["C", "F"] = "C"  # the memory order that is quickest to copy to
    xp: ModuleType = np  # CuPy for rows that are on a GPU

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @abstractmethod
    def read(self, start: int, stop: int) -> Any:
        """Returns these rows, without a copy if possible. The caller must not change them."""

    def used_values(self, used: Indices) -> Any:
        """Returns every row, with the ``used`` features alone."""
        block = self.read(0, self.n_rows)
        return block if self.only_used_features else block[:, used]

    def write(self, start: int, stop: int, target: NDArray[Any], copier: Copier) -> None:
        """Copies these rows to ``target``, which is transposed if ``order`` is "F"."""
        block = self.read(start, stop)
        copier.concatenate([block if self.order == "C" else block.T], target)


class Table(ABC):
    """A user's table, of any kind, behind one interface.

    No method changes the user's data, and the values are not examined until a method needs them.
    """

    source: Any  # the table itself, in a form that scikit-learn takes
    given: Any = None  # the user's own object, of which source may be a copy
    n_rows: int
    n_columns: int
    header: Header | None = None  # the columns' labels, of any type
    names: tuple[str, ...] | None = None  # the header again, but None unless it is all text
    xp: ModuleType = np  # CuPy for a table that is on a GPU

    @property
    @abstractmethod
    def is_float32(self) -> bool: ...

    @abstractmethod
    def take(self, rows: slice | Indices) -> Table: ...

    @abstractmethod
    def encode(self, rules: InputRules, used: Indices) -> EncodedRows:
        """Returns the numbers that a model with these rules sees, at least in ``used`` columns."""

    @abstractmethod
    def values(self, column: int) -> NDArray[Any]:
        """Returns a column as the user would recognise it, on the host."""

    def column(self, column: int) -> Any:
        """Returns a column in whichever form is quickest to get, such as a series."""
        return self.values(column)

    @property
    def index(self) -> Any:
        """The labels of the rows if the user's table is from pandas, and otherwise None."""
        return self.source.index if hasattr(self.source, "iloc") else None

    @property
    def output_dtype(self) -> np.dtype[Any]:
        return FLOAT32 if self.is_float32 else FLOAT64

    def converted_columns(self, rules: InputRules) -> int:
        """Returns how many columns ``encode`` copies whole, rather than a batch at a time."""
        return 0

    def on_host(self) -> Table:
        return self

    def device(self) -> AbstractContextManager[Any]:
        """Makes the GPU that holds the table the current one."""
        return nullcontext() if self.xp is np else self.source.device

    def slabs(self, step: int) -> Iterator[tuple[slice, Table]]:
        for start in range(0, self.n_rows, step):
            rows = slice(start, min(start + step, self.n_rows))
            yield rows, self if step >= self.n_rows else self.take(rows)

    @property
    def label_columns(self) -> Sequence[int]:
        """The columns that hold text or have a categorical dtype."""
        return ()

    def declared_levels(self, column: int) -> Labels | None:
        return None

    def levels(self, column: int) -> Labels:
        values = self.values(column)
        return tuple(np.unique(values[~np.isnan(values)]).tolist())

    def describe(self, column: int) -> str:
        return f"Column {self.header[column]!r}" if self.header else f"Column {column}"


def exact_float(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Returns float32 if that holds every value of ``dtype`` exactly, and otherwise float64."""
    return FLOAT32 if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else FLOAT64


def reading_dtype(dtype: np.dtype[Any], rules: InputRules, holder: Holder) -> np.dtype[Any]:
    """Returns the type in which to read a matrix of ``dtype``.

    64-bit integers stay integers if some columns hold labels, which a float could not tell apart.
    """
    if dtype.kind == "f" and dtype.itemsize <= FLOAT64.itemsize:
        return exact_float(dtype)
    if rules.labels and not rules.arrays_hold_codes:
        return dtype.newbyteorder("=") if is_long_integer(dtype) else exact_float(dtype)
    return FLOAT32 if holder in rules.integers_as_float32 else exact_float(dtype)


def is_long_integer(dtype: np.dtype[Any]) -> bool:
    """Returns whether ``dtype`` is a 64-bit integer, whose values float64 cannot all hold."""
    return dtype.kind in "iu" and dtype.itemsize == FLOAT64.itemsize
