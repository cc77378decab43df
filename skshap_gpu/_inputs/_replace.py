"""Copies a table, with other values in one of its columns."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from skshap_gpu._inputs import as_table
from skshap_gpu._inputs._frames import FrameTable
from skshap_gpu._inputs._narwhals import NarwhalsTable
from skshap_gpu._inputs._pandas import PandasTable
from skshap_gpu._inputs._table import Table


def with_column(table: Table, column: int, cells: Any) -> Table:
    """Returns a copy of the table on the host, with ``cells`` in the given column.

    ``cells`` is an array, or the result of ``Table.column`` for a table of the same kind. A column
    of labels keeps its type.
    """
    table = table.on_host()
    has_labels, source = column in table.label_columns, table.source
    if isinstance(table, PandasTable):
        frame, dtype = source.copy(deep=False), source.dtypes.iloc[column]
        if isinstance(cells, np.ndarray) and has_labels:
            _check_levels(table, column, cells)
            cells = sys.modules["pandas"].Series(cells, dtype=dtype)
        frame.isetitem(
            column, cells if isinstance(cells, np.ndarray) else cells.set_axis(frame.index)
        )
        return PandasTable(frame)
    if isinstance(table, NarwhalsTable):
        frame = nw.from_native(source, eager_only=True)
        name = frame.columns[column]
        if isinstance(cells, np.ndarray):
            _check_levels(table, column, cells)
            given, dtype = (cells.tolist(), frame.schema[name]) if has_labels else (cells, None)
            series = nw.new_series(name, given, dtype, backend=frame.implementation)
        else:
            series = nw.from_native(cells, series_only=True).alias(name)
        return NarwhalsTable(frame.with_columns(series))
    if sparse.issparse(source):
        parts = [source[:, :column], sparse.csr_matrix(cells[:, None]), source[:, column + 1 :]]
        return as_table(sparse.hstack(parts, "csr"))
    array = source.astype(
        object if source.dtype.kind not in "biuf" else np.result_type(source, cells)
    )
    array[:, column] = cells
    return as_table(array)


def with_labels_replaced(table: FrameTable, column: int, new: Mapping[Hashable, Hashable]) -> Table:
    """Returns a copy with other text for some of a column's labels, and the gaps as they were."""
    coded, is_category = table.coded_labels(column), table.kinds[column] == "category"
    cells = replace(coded, labels=[new.get(label, label) for label in coded.labels]).decoded()
    if isinstance(table, NarwhalsTable):
        frame = nw.from_native(table.source, eager_only=True)
        series = nw.new_series("", cells.tolist(), nw.String, backend=frame.implementation)
        return with_column(
            table, column, (series.cast(nw.Categorical) if is_category else series).to_native()
        )
    is_gap = coded.codes < 0
    if isinstance(table, PandasTable):
        old = table.column(column)
        cells[is_gap] = old.to_numpy(object)[is_gap]
        dtype = "category" if is_category else old.dtype
        return with_column(table, column, sys.modules["pandas"].Series(cells, dtype=dtype))
    cells[is_gap] = table.source[is_gap, column]
    return with_column(table, column, cells)


def _check_levels(table: Table, column: int, cells: Any) -> None:
    """Raises ``ValueError`` for a cell that is not a level, which the dtype would make a gap."""
    if (levels := table.declared_levels(column)) is None:
        return
    for cell in cells.tolist():
        if cell not in levels and cell is not None and cell == cell:
            raise ValueError(
                f"{table.describe(column)} has no category {cell!r}. Use some of its own, such as "
                f"{levels[0]!r}."
            )
