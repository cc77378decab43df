"""The values at which one of a table's columns is tried, for an effect's curve."""

from __future__ import annotations

import datetime
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Flags, Floats, Indices, is_flag, is_integer, is_listing
from skshap_gpu._inputs._frames import FrameTable
from skshap_gpu._inputs._narwhals import NarwhalsTable
from skshap_gpu._inputs._pandas import PandasTable
from skshap_gpu._inputs._records import ObjectTable, factorize
from skshap_gpu._inputs._replace import with_column
from skshap_gpu._inputs._segments import Segments, find_segments
from skshap_gpu._inputs._table import Table
from skshap_gpu._machine._resources import Copier, preparing_threads

_DATE_TYPES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)


@dataclass(frozen=True)
class Axis:
    """The points of a grid along one column."""

    column: int
    values: NDArray[Any]
    points: Table  # rows like the table's, with those values in that column

    def __len__(self) -> int:
        return len(self.values)

    def put_into(self, table: Table, points: Indices) -> Table:
        """Returns the table with the value of one point in each row."""
        return with_column(table, self.column, _cells_of(self.points.take(points), self.column))


def axis_at(table: Table, column: int, values: NDArray[Any], cells: Any = None) -> Axis:
    """Returns the axis at these values of a column.

    ``cells`` has the same values in the column's native type, where an array cannot hold that type.
    """
    if cells is None:
        # As in scikit-learn, the model sees what a column of floats can hold.
        dtype = table.take(slice(1)).values(column).dtype
        cells = values.astype(dtype) if dtype.kind == values.dtype.kind == "f" else values
    template = table.take(np.zeros(len(values), np.int64))
    return Axis(column, values, with_column(template, column, cells))


@dataclass(frozen=True, eq=False)
class Variable(ABC):
    """A column that a curve varies. Each kind of column has its own way to make an axis."""

    table: Table
    column: int

    def __str__(self) -> str:
        return self.table.describe(self.column)

    @abstractmethod
    def numbers(self) -> NDArray[Any]:
        """Returns a new array that is ordered as the column is, with NaN for gaps."""

    @abstractmethod
    def axis_at(self, numbers: NDArray[Any]) -> Axis:
        """Returns the axis at these points, which are on the scale of the ``numbers`` method."""

    @abstractmethod
    def _axis_of(self, values: NDArray[Any], is_gap: Flags) -> Axis:
        """Returns the axis at a user's values."""

    def custom_axis(self, given: Any) -> Axis:
        values = np.array(given)
        if values.dtype.kind in "US":  # NumPy turns the numbers and gaps among text into text
            values = np.array(given, object)
        if not is_listing(given) or values.ndim != 1 or not len(values):
            raise ValueError(
                f"{self} needs a flat list of at least one value in custom_values; got {given!r}."
            )
        is_gap = factorize(values.tolist(), str(self)).codes < 0
        return self._axis_of(values, is_gap | np.ma.getmask(given))

    def even_axis(self, resolution: int, percentiles: Any) -> Axis:
        """Returns scikit-learn's grid: the column's values if it has few, and otherwise even steps
        between two percentiles."""
        (numbers := self.numbers()).sort()
        n_present = int(numbers.searchsorted(np.nan)) if numbers.dtype.kind == "f" else len(numbers)
        some = numbers[: n_present + 1]  # with at most one gap
        if np.count_nonzero(is_new := some[1:] != some[:-1]) + 1 < resolution:
            return self.axis_at(np.append(some[0], some[1:][is_new]))
        low, high = _quantiles(numbers[:n_present], percentiles)
        if not -np.inf < low < high < np.inf:
            # One value fills nearly all rows, so the grid spans the distinct values instead.
            distinct = np.unique(numbers[np.isfinite(numbers)])
            if len(distinct) < 2:
                return self.axis_at(np.unique(some))
            ends = [*_quantiles(distinct, percentiles), *filter(np.isfinite, (low, high))]
            low, high = min(ends), max(ends)
        return self.axis_at(np.linspace(low, high, resolution))

    def axis_of_rows(self, rows: Indices) -> Axis:
        """Returns the axis that has these rows' cells, exactly as the table holds them."""
        chosen = self.table.take(rows).on_host()
        cells = _cells_of(chosen, self.column)
        return axis_at(self.table, self.column, np.asarray(cells), cells)


class Numbers(Variable):
    """A column that can hold any number."""

    def numbers(self) -> NDArray[Any]:
        cells = self.table.values(self.column)
        if cells.dtype not in (np.float32, np.float64):
            return cells.astype(cells.dtype if cells.dtype.kind in "iu" else np.float64)
        with Copier(preparing_threads(), len(cells) * abs(cells.strides[0])) as copier:
            copier.concatenate([cells[None]], numbers := np.empty(len(cells), cells.dtype))
        return numbers

    def axis_at(self, numbers: NDArray[Any]) -> Axis:
        return axis_at(self.table, self.column, numbers)

    def _axis_of(self, values: NDArray[Any], is_gap: Flags) -> Axis:
        values = _with_gaps_as_nan(values, is_gap)
        if values.dtype == object and all(isinstance(cell, Number) for cell in values):
            values = values.astype(np.float64)  # such as decimals
        if values.dtype.kind not in "biuf":
            raise ValueError(
                f"{self} holds numbers, but its custom_values are {values[:3]}. Pass numbers, with "
                "None for a missing value."
            )
        return self.axis_at(values)


@dataclass(frozen=True, eq=False)
class Labels(Variable):
    """A categorical column, whose grid has the labels that occur. Its numbers are their ranks."""

    gaps_are_none: bool = False  # whether the training data had None for gaps, and not NaN

    @cached_property
    def _segments(self) -> Segments:
        return find_segments(self.table.column(self.column), self.table.n_rows, str(self))

    @cached_property
    def _every_label(self) -> Axis:
        """Each label that occurs, in order, and then any gap."""
        labels, counts, of_row = self._segments
        rows = np.zeros(len(counts), np.int64)
        rows[of_row] = np.arange(self.table.n_rows)
        points = self.table.take(rows).on_host()
        if _kind(self.table, self.column) in ("plain", "number"):
            numbers = points.values(self.column)
            # A nullable column gives floats, which cannot hold the largest integers.
            if all(a is None or a == b for a, b in zip(labels, numbers.tolist(), strict=True)):
                labels = numbers
        return Axis(self.column, labels, points)

    def whole_axis(self) -> Axis:
        return self.axis_at(np.arange(len(self._every_label)))

    def numbers(self) -> Floats:
        labels, _, of_row = self._segments
        return np.where([label is None for label in labels], np.nan, range(len(labels)))[of_row]

    def axis_at(self, numbers: NDArray[Any]) -> Axis:
        whole = self._every_label
        places = np.nan_to_num(numbers, nan=len(whole) - 1).astype(np.int64)
        return Axis(self.column, whole.values[places], whole.points.take(places))

    def _axis_of(self, values: NDArray[Any], is_gap: Flags) -> Axis:
        """Spells a user's values as X does, since a model can tell 1 from 1.0 and None from NaN."""
        labels, points = self._segments.labels, self._every_label.points
        cells = np.where(is_gap, np.array(None), values.astype(object))
        holds_text = self.column in self.table.label_columns
        values = cells.copy() if holds_text else _with_gaps_as_nan(values, is_gap)
        place_of = {label: place for place, label in enumerate(labels)}
        if None not in (places := list(map(place_of.get, cells))):
            return Axis(self.column, values, points.take(np.array(places)))
        if not holds_text:
            is_whole = is_integer(labels[0]) and values.dtype.kind == "f" and not any(values % 1)
            cells = values.astype(np.int64) if is_whole else values
        elif None in place_of:
            cells[is_gap] = np.asarray(_cells_of(points, self.column), object)[-1]
        elif not (self.gaps_are_none or isinstance(self.table, NarwhalsTable)):
            cells[is_gap] = np.nan
        return axis_at(self.table, self.column, values, cells)


class Booleans(Labels):
    """A column of True and False, which are labels that have an order."""


class Dates(Variable):
    """A column of dates or durations, which a pipeline converts.

    Its grid has only values that occur, so that days stay whole. Its numbers are the values' ranks.
    """

    @cached_property
    def _ranks(self) -> Floats:
        if _kind(self.table, self.column) == "objects":
            return Labels(self.table, self.column).numbers()
        series = nw.from_native(self.table.column(self.column), series_only=True)
        return series.rank("dense").cast(nw.Float64).to_numpy()

    def numbers(self) -> Floats:
        return self._ranks.copy()

    def axis_at(self, numbers: NDArray[Any]) -> Axis:
        ranks, rows = np.unique(self._ranks, return_index=True)
        return self.axis_of_rows(rows[np.unique(ranks.searchsorted(numbers.round()))])

    def _axis_of(self, values: NDArray[Any], is_gap: Flags) -> Axis:
        sample = self.table.take(slice(1)).column(self.column)
        try:
            if values.dtype.kind in "biuf" and not is_gap.all():
                raise ValueError("A number has no unit of time.")
            listed = [None if gap else value for value, gap in zip(values, is_gap, strict=True)]
            if isinstance(self.table, PandasTable):
                cells = sys.modules["pandas"].Series(listed, dtype=sample.dtype)
            elif isinstance(self.table, NarwhalsTable):
                like, array = nw.from_native(sample, series_only=True), np.asarray(sample)
                made = nw.new_series("", np.array(listed, array.dtype), backend=like.implementation)
                cells = made.cast(like.dtype).to_native()
            else:
                cells = np.array(listed, object)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{self} holds dates or durations, but its custom_values are {values[:3]}. Pass "
                f"values of its own type. {error}"
            ) from None
        return axis_at(self.table, self.column, np.asarray(cells), cells)


def kind_of_variable(table: Table, column: int) -> type[Variable]:
    """Returns the kind that the column's type implies. A model may yet treat numbers as labels."""
    if column in table.label_columns:
        return Labels
    kind = _kind(table, column)
    if kind == "objects":
        first = next(cell for cell in table.values(column) if cell is not None)
        if isinstance(first, _DATE_TYPES):
            return Dates
        return Booleans if is_flag(first) else Numbers if isinstance(first, Number) else Labels
    dtype = getattr(cells := table.take(slice(1)).column(column), "dtype", None)
    if isinstance(table, NarwhalsTable):
        dtype = nw.from_native(cells, series_only=True).dtype
        is_boolean, is_date = dtype == nw.Boolean, dtype in (nw.Date, nw.Datetime, nw.Duration)
    else:
        assert dtype is not None
        is_boolean, is_date = dtype.kind == "b", dtype.kind in "mM" or dtype.name[:6] == "period"
    if is_boolean or is_date:
        return Booleans if is_boolean else Dates
    return Labels if kind == "unusable" else Numbers


def check_grid_options(resolution: Any, percentiles: Any) -> None:
    if resolution is not None and not (is_integer(resolution) and resolution > 1):
        raise ValueError(f"grid_resolution must be None, or 2 or more; got {resolution!r}.")
    bounds = np.asarray(percentiles)
    if (
        bounds.shape != (2,)
        or bounds.dtype.kind not in "iuf"
        or not 0 <= bounds[0] < bounds[1] <= 1
    ):
        raise ValueError(
            f"percentiles must be two rising numbers from 0 to 1; got {percentiles!r}."
        )


def _kind(table: Table, column: int) -> str:
    return table.kinds[column] if isinstance(table, FrameTable) else "plain"


def _cells_of(table: Table, column: int) -> Any:
    """Returns the column with its gaps as written. ``ObjectTable.column`` would make them None."""
    return table.source[:, column] if isinstance(table, ObjectTable) else table.column(column)


def _with_gaps_as_nan(values: NDArray[Any], is_gap: Flags) -> NDArray[Any]:
    if values.dtype.kind in "mM" or not (is_gap.any() or values.dtype == object):
        return values
    cells = np.where(is_gap, np.nan, values.astype(object))
    return cells if any(isinstance(cell, str) for cell in cells) else np.array(cells.tolist())


def _quantiles(in_order: NDArray[Any], shares: Any) -> list[Any]:
    with np.errstate(invalid="ignore"):  # between infinities
        return [
            np.quantile(in_order[int(place) : int(place) + 2], place % 1)
            for place in np.multiply(shares, len(in_order) - 1.0)
        ]
