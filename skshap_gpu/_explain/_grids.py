"""The values at which one of a table's columns is tried, for an effect's curve."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices, is_integer, is_listing
from skshap_gpu._inputs._replace import with_column
from skshap_gpu._inputs._segments import find_segments
from skshap_gpu._inputs._table import Table
from skshap_gpu._machine._resources import Copier


@dataclass(frozen=True)
class Axis:
    column: int
    values: NDArray[Any]
    points: Table  # rows like the table's, with those values in that column

    def __len__(self) -> int:
        return len(self.values)

    def put_into(self, table: Table, point: int) -> Table:
        """Returns the table with the value of one point in every row."""
        cells = self.points.take(np.full(table.n_rows, point)).column(self.column)
        return with_column(table, self.column, cells)


def axis_at(table: Table, column: int, values: NDArray[Any]) -> Axis:
    # As in scikit-learn, the model sees what a column of floats can hold.
    dtype = table.take(slice(1)).values(column).dtype
    cells = values.astype(dtype) if dtype.kind == values.dtype.kind == "f" else values
    template = table.take(np.zeros(len(values), np.int64))
    return Axis(column, values, with_column(template, column, cells))


def custom_axis(table: Table, column: int, given: Any) -> Axis:
    has_text = is_listing(given) and any(cell is None or isinstance(cell, str) for cell in given)
    values = np.array(given, object if has_text else None)
    if values.ndim != 1 or not len(values):
        raise ValueError(
            f"{table.describe(column)} needs a flat list of at least one value in custom_values; "
            f"got {given!r}."
        )
    return axis_at(table, column, values)


def label_axis(table: Table, column: int) -> Axis:
    """Has each label that occurs, in order, and then any gap."""
    labels, counts, of_row = find_segments(table.column(column), table.n_rows)
    rows = np.zeros(len(counts), np.int64)
    rows[of_row] = np.arange(table.n_rows)
    if column not in table.label_columns:
        labels = table.take(rows).values(column)
    return Axis(column, labels, table.take(rows).on_host())


def even_axis(table: Table, column: int, resolution: int, percentiles: Any, n_threads: int) -> Axis:
    """scikit-learn's grid: a column's values if it has few, and else even steps between two
    percentiles."""
    (numbers := numbers_in(table, column, n_threads)).sort()
    n_present = int(numbers.searchsorted(np.nan)) if numbers.dtype.kind == "f" else len(numbers)
    some = numbers[: n_present + 1]  # of the gaps, one
    if np.count_nonzero(is_new := some[1:] != some[:-1]) + 1 < resolution:
        return axis_at(table, column, np.append(some[0], some[1:][is_new]))
    low, high = (
        np.quantile(numbers[int(place) : min(int(place) + 2, n_present)], place % 1)
        for place in np.multiply(percentiles, n_present - 1.0)
    )
    if not np.isfinite(high - low) or np.allclose(low, high):
        raise ValueError(
            f"{table.describe(column)} runs from {low:g} to {high:g} between those percentiles, "
            "which makes no grid. Choose other percentiles, or pass custom_values."
        )
    return axis_at(table, column, np.linspace(low, high, resolution))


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


def numbers_in(table: Table, column: int, n_threads: int = 1) -> NDArray[Any]:
    """Returns a copy of a column that is not one of labels, with NaN for gaps."""
    cells = table.values(column)
    if cells.dtype not in (np.float32, np.float64):
        return cells.astype(cells.dtype if cells.dtype.kind in "iu" else np.float64)
    with Copier(n_threads, len(cells) * abs(cells.strides[0])) as copier:
        copier.concatenate([cells[None]], numbers := np.empty(len(cells), cells.dtype))
    return numbers


def quantile_bins(
    numbers: NDArray[Any], weights: Floats | None, n_bins: int
) -> tuple[NDArray[Any], Indices]:
    """Returns the edges, and each row's bin, which holds its upper edge. The edges are values that
    occur, so no bin is empty. Rows that count for nothing get the bin after the last."""
    counts = np.isfinite(numbers) & (True if weights is None else weights > 0)
    if not counts.any():
        return numbers[:0], np.zeros(len(numbers), np.int64)
    if weights is None:
        in_order = np.sort(numbers[counts])
        totals = np.arange(1.0, len(in_order) + 1)
    else:
        order = np.argsort(numbers[counts])
        in_order, totals = numbers[counts][order], np.cumsum(weights[counts][order])
    # A share that is reached exactly must not hang on the rounding of a sum.
    wanted = np.linspace(0, totals[-1], min(n_bins, len(totals)) + 1) * (1 - 1e-12)
    edges = np.unique(in_order[totals.searchsorted(wanted)])
    bins = (edges.searchsorted(numbers) - 1).clip(0)
    return edges, np.where(counts, bins, len(edges) - 1)
