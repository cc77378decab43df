"""The kinds of result that blocks of values go to: dense, sparse, the largest, or a summary."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn import get_config

from skshap_gpu._common import Floats, Indices, check_choice, is_integer
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._engines._reductions import Totals, find_top
from skshap_gpu._explain._out import checked_out
from skshap_gpu._inputs import array_module, to_host
from skshap_gpu._inputs._segments import Segments, find_segments
from skshap_gpu._inputs._table import Table
from skshap_gpu._layout._columns import Columns
from skshap_gpu._machine._memory import lacks_memory
from skshap_gpu._machine._resources import Copier
from skshap_gpu._machine._spare import empty_result, has_spare

_MOST_COLUMNS = 2**31
_BYTES_PER_COLUMN = 32  # to list what adds up to each column

_REMEDY = "Pass fewer rows at a time, or use top_features or summarize."

_LOST_IN_ROUNDING = 1e-13  # a variance below this share of the mean square counts as zero

_MOMENTS_AT_ONCE = 2**20  # cells, so that Ctrl-C is heard between steps

_SIGNS = {"abs": 0, "positive": 1, "negative": -1}


class Result(ABC):
    """Receives a call's values, one finished block of rows after another.

    By default each block is a temporary array on the engine's device. So memory does not grow with
    the number of rows, and only the part of a block that is kept has to leave a GPU.
    """

    def __init__(self, table: Table, n_columns: int) -> None:
        self.n_columns, self.dtype, self._on_gpu = n_columns, table.output_dtype, table.xp is not np

    def collect(
        self,
        table: Table,
        most_rows: float,
        fill: Callable[[Any, Table, slice], None],
        runtime: Runtime,
    ) -> None:
        """Calls ``fill`` with a block, the slab of the table for it, and those rows' places."""
        with table.device():
            for rows, slab in table.slabs(int(min(most_rows, self.most_rows(runtime)))):
                with self.room_for(rows, runtime) as block:
                    fill(block, slab, rows)
                    self.take(rows, block, runtime)

    def most_rows(self, runtime: Runtime) -> int:
        """Returns the most rows that a block may have."""
        return max(1, runtime.engine.scratch_bytes // max(1, self.n_columns * self.dtype.itemsize))

    def room_for(self, rows: slice, runtime: Runtime) -> AbstractContextManager[Any]:
        """Returns a C-ordered array for these rows' values to be written to."""
        shape = (rows.stop - rows.start, self.n_columns)
        return runtime.engine.scratch(shape, self.dtype, self._on_gpu)

    @abstractmethod
    def take(self, rows: slice, block: Any, runtime: Runtime) -> None:
        """Receives a block that came from ``room_for``, and now holds these rows' values."""


class Dense(Result):
    """A new array of all the values, on the table's device, which the engine fills in place."""

    remedy = (
        "Pass fewer rows at a time, set `sparse_output=True` if the model uses few of its "
        "features, or ask for fewer columns with `outputs`, `feature_groups`, or `interactions` "
        "set to a number or a list of pairs."
    )

    def __init__(self, table: Table, n_columns: int) -> None:
        super().__init__(table, n_columns)
        with table.device():
            self.values = allocate(table.n_rows, n_columns, self.dtype, table.xp, self.remedy)

    def most_rows(self, runtime: Runtime) -> int:
        return len(self.values)

    def room_for(self, rows: slice, runtime: Runtime) -> AbstractContextManager[Any]:
        return nullcontext(self.values[rows])

    def take(self, rows: slice, block: Any, runtime: Runtime) -> None:
        """The values are already in place."""


class Spread(Result):
    """A dense result on the host, in which only a few columns can differ from zero.

    New memory is zero already, so only those columns are worked out and written.
    """

    def __init__(self, table: Table, columns: Columns) -> None:
        super().__init__(table, columns.count)
        width, self._places = columns.n_outputs * columns.whole_width, columns.places_in_whole()
        self.values = allocate(table.n_rows, width, self.dtype, np, Dense.remedy, zeros=True)

    def room_for(self, rows: slice, runtime: Runtime) -> AbstractContextManager[Any]:
        return nullcontext(np.empty((rows.stop - rows.start, self.n_columns), self.dtype))

    def take(self, rows: slice, block: Any, runtime: Runtime) -> None:
        with Copier(runtime.n_threads, self.values[rows].nbytes) as copier:
            copier.spread(block, self._places, self.values[rows])


def allocate(
    n_rows: int,
    n_columns: int,
    dtype: np.dtype[Any],
    xp: ModuleType,
    remedy: str,
    zeros: bool = False,
) -> Any:
    """Returns a new array, or raises ``MemoryError`` before any work if the array cannot fit."""
    size = n_rows * n_columns * dtype.itemsize

    def too_large(reason: str) -> MemoryError:
        shape = f"{n_rows:,} rows by {n_columns:,} columns ({size / 1e9:,.1f} GB)"
        return MemoryError(f"The result would be {shape}, {reason}. {remedy}")

    is_new = xp is np and (zeros or not has_spare(size))
    if shortage := lacks_memory(size * is_new + n_columns * _BYTES_PER_COLUMN):
        raise too_large(f"but {shortage}")
    if n_columns >= _MOST_COLUMNS:
        raise too_large(f"and a row can have at most {_MOST_COLUMNS:,}")
    try:
        empty = empty_result if xp is np else xp.empty
        return (xp.zeros if zeros else empty)((n_rows, n_columns), dtype)
    except MemoryError:
        place = "memory" if xp is np else "the GPU's memory"
        raise too_large(f"which does not fit in {place}") from None


class Given(Result):
    """Writes the values to the user's ``out`` array, which has shap's shape.

    The engine fills the array in place if it is in C order, or in the order of a new result, where
    outputs come before features. Any other array is filled through temporary blocks.
    """

    def __init__(self, table: Table, n_outputs: int, groups: tuple[int, ...], out: Any) -> None:
        super().__init__(table, n_outputs * math.prod(groups))
        out = checked_out(out, (table.n_rows, *groups, *[n_outputs] * (n_outputs > 1)), table)
        self.has_outputs_last = n_outputs > 1 and not np.moveaxis(out, -1, 1).flags.c_contiguous
        if n_outputs > 1 and not self.has_outputs_last:
            out = np.moveaxis(out, -1, 1)
        self._out = out
        address = out.data.ptr if self._on_gpu else out.ctypes.data
        self.dtype = out.dtype
        self._is_direct = out.flags.c_contiguous and address % out.itemsize == 0

    def most_rows(self, runtime: Runtime) -> int:
        return len(self._out) if self._is_direct else super().most_rows(runtime)

    def room_for(self, rows: slice, runtime: Runtime) -> AbstractContextManager[Any]:
        if self._is_direct:
            return nullcontext(self._out[rows].reshape(-1, self.n_columns))
        return super().room_for(rows, runtime)

    def take(self, rows: slice, block: Any, runtime: Runtime) -> None:
        if not self._is_direct:
            block = array_module(self._out).asarray(block) if self._on_gpu else to_host(block)
            self._out[rows] = block.reshape(-1, *self._out.shape[1:])


class Sparse(Dense):
    """A CSR result. Every row stores the same columns, so their dense values are the CSR data."""

    remedy = _REMEDY

    def __init__(self, table: Table, columns: Columns) -> None:
        super().__init__(table, columns.count)
        self._width = columns.n_outputs * columns.whole_width
        dtype = np.dtype(np.int32 if max(self.values.size, self._width) < 2**31 else np.int64)
        self._indices = allocate(table.n_rows, columns.count, dtype, np, _REMEDY)
        self._stored = columns.places_in_whole().astype(dtype)

    def take(self, rows: slice, block: Any, runtime: Runtime) -> None:
        indices = self._indices[rows].view(np.uint8)
        with Copier(runtime.n_threads, indices.nbytes, indices) as copier:
            stored = np.broadcast_to(self._stored.view(np.uint8), indices.shape)
            copier.concatenate([stored], indices)

    def matrix(self) -> Any:
        n_rows = len(self.values)
        starts = np.arange(n_rows + 1, dtype=self._indices.dtype) * self.n_columns
        is_array = get_config().get("sparse_interface") == "sparray"
        return (sparse.csr_array if is_array else sparse.csr_matrix)(
            (self.values.ravel(), self._indices.ravel(), starts), (n_rows, self._width)
        )


class Individual(Result):
    """Writes each row's curves to a host array of the shape (outputs, rows, points)."""

    def __init__(self, table: Table, values: NDArray[Any]) -> None:
        super().__init__(table, len(values) * values.shape[2])
        self._by_row = values.swapaxes(0, 1)

    def take(self, rows: slice, block: Any, runtime: Runtime) -> None:
        self._by_row[rows] = to_host(block).reshape(-1, *self._by_row.shape[1:])


def check_ranking(k: Any, direction: Any) -> None:
    if not is_integer(k) or k < 1:
        raise ValueError(f"k must be a positive integer; got {k!r}.")
    check_choice("direction", direction, _SIGNS)


class TopFeatures(Result):
    """Keeps each row's k largest ``values`` and their ``names``, as (rows, outputs, k) arrays."""

    def __init__(
        self,
        table: Table,
        n_outputs: int,
        column_names: list[str],
        k: int,
        direction: str,
        excluded: Indices,
    ) -> None:
        super().__init__(table, n_outputs * len(column_names))
        self._labels = np.array([*column_names, None], object)
        self._sign, self._excluded = _SIGNS[direction], excluded
        if shortage := lacks_memory(table.n_rows * n_outputs * int(k) * (8 + self.dtype.itemsize)):
            raise MemoryError(
                f"The top {k:,} of {table.n_rows:,} rows do not fit, as {shortage}. Ask for a "
                "smaller k, or pass fewer rows at a time."
            )
        self.values = np.empty((table.n_rows, n_outputs, k), self.dtype)

    @cached_property
    def names(self) -> NDArray[np.object_]:
        return np.empty(self.values.shape, object)

    def take(self, rows: slice, block: Any, runtime: Runtime) -> None:
        by_output, k = block.reshape(-1, len(self._labels) - 1), self.values.shape[2]
        if len(self._excluded):
            by_output[:, self._excluded] = np.nan  # which is never chosen
        top = self.values[rows].reshape(-1, k)
        places = find_top(by_output, self._sign, top, runtime.n_threads)
        if len(block) == len(self.values):  # which saves filling the names with None first
            self.names = self._labels.take(places, mode="wrap").reshape(self.values.shape)
        else:
            self._labels.take(places, out=self.names[rows].reshape(-1, k), mode="wrap")


def check_summary_fits(n_segments: int, n_credited: int, n_columns: int) -> None:
    """Raises ``MemoryError`` if a summary of this size cannot fit in memory.

    A summary keeps three sums for each credited column, and returns three moments for every column.
    """
    size = 3 * 8 * n_segments * (n_credited + n_columns)
    if shortage := lacks_memory(size):
        raise MemoryError(
            f"A summary of {n_segments:,} segments by {n_columns:,} columns needs "
            f"{size / 1e9:,.1f} GB, but {shortage}. Give `by` fewer distinct labels, or ask for "
            "fewer columns with `outputs`, `feature_groups` or `interactions`."
        )


class Summary(Result):
    """Adds up each column's values by segment, without keeping the values."""

    def __init__(
        self,
        table: Table,
        n_columns: int,
        segments: Segments | None = None,
        weights: Floats | None = None,
    ) -> None:
        super().__init__(table, n_columns)
        segments = segments or find_segments(None, table.n_rows)
        self._of_row, self._row_weights = segments.of_row, weights
        self._totals = Totals(len(segments.counts), n_columns)
        self.weights: NDArray[Any] = segments.counts  # of each segment
        if weights is not None:
            of_row = np.zeros(len(weights), np.int8) if self._of_row is None else self._of_row
            self.weights = np.bincount(of_row, weights, len(segments.counts))

    def take(self, rows: slice, block: Any, runtime: Runtime) -> None:
        of_row, weights = (
            None if x is None else x[rows] for x in (self._of_row, self._row_weights)
        )
        self._totals.add(block, of_row, weights, runtime.n_threads)

    def moments(self, places: Indices | None = None, width: int | None = None) -> Floats:
        """Returns the means, mean absolute values and standard deviations, as (3, segments,
        columns).

        With ``places``, the result is ``width`` columns wide, and is zero outside those places.
        """
        width = self.n_columns if width is None else width
        moments = np.zeros((3, len(self.weights), width))
        step = 1 + _MOMENTS_AT_ONCE // max(1, width)
        for start in range(0, len(self.weights), step):
            some = slice(start, start + step)
            weights = self.weights[some, None]
            with np.errstate(invalid="ignore"):  # a segment may have no weight
                mean, size, square = self._totals.finish(some).swapaxes(0, 1) / weights
            variance = square - mean**2
            spread = np.sqrt(variance * (variance > _LOST_IN_ROUNDING * square) + 0.0)
            moments[:, some, slice(None) if places is None else places] = mean, size, spread
            moments[:, start + np.flatnonzero(weights == 0)] = np.nan
        return moments
