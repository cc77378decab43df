"""Reasons and summaries as long frames of X's library, or of pandas if X is not a frame."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Bunch

from skshap_gpu._common import Indices
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._selection import Selection, name_columns
from skshap_gpu._explain._shown import ShownColumns
from skshap_gpu._inputs._frames import FrameTable
from skshap_gpu._inputs._narwhals import NarwhalsTable
from skshap_gpu._inputs._records import DocumentTable
from skshap_gpu._inputs._table import Table

_Cells = dict[str, NDArray[Any]]
# Every library has a column type for these. Other labels, such as intervals, are given as text.
_NATIVE_LABELS = (str, bytes, int, float, Decimal, date, time, timedelta)


def reasons_frame(
    explainer: Explainer, table: Table, runtime: Runtime, k: int, direction: str, exclude: Any
) -> Any:
    """Returns a row for each of the table's rows' largest values, by row, output and rank."""
    selection = explainer.selection
    positions = range(len(selection.group_names))
    groups, values = (
        np.atleast_3d(found).swapaxes(1, 2)
        for found in explainer.top(table, runtime, k, direction, exclude, positions)
    )
    rows, outputs, ranks = reasons = np.nonzero(~np.isnan(values))
    groups = groups[reasons].astype(np.int64)
    shown = ShownColumns(explainer.ensemble, selection, table)
    cells = {
        "rank": ranks + 1,
        "feature": _objects(selection.group_names)[groups],
        "feature_value": _feature_values(shown, rows, groups),
        "shap_value": values[reasons],
    } | _output_column(selection, outputs)
    if isinstance(table, NarwhalsTable):  # these libraries have no index
        return _native_frame(table, {"row": rows} | cells)
    return _pandas_frame(cells, table.given.index[rows] if hasattr(table.given, "iloc") else rows)


def summary_frame(summary: Bunch, selection: Selection, table: Table) -> Any:
    """Returns ``Explainer.summary`` with a row for each segment, output and feature."""
    names = name_columns(selection.columns, selection.group_names, None)
    shape = np.size(summary.count), selection.columns.n_outputs, len(names)
    segments, outputs, features = np.indices(shape).reshape(3, -1)
    cells = {"segment": _typed(summary.segments)[segments]} if "segments" in summary else {}
    cells["feature"] = _objects([name.removeprefix("shap_") for name in names])[features]
    cells |= _output_column(selection, outputs)
    cells |= {moment: summary[moment].ravel() for moment in ("mean", "mean_abs", "std")}
    cells["count"] = np.atleast_1d(summary.count)[segments]
    return _native_frame(table, cells) if isinstance(table, NarwhalsTable) else _pandas_frame(cells)


def _output_column(selection: Selection, outputs: Indices) -> _Cells:
    if selection.columns.n_outputs == 1:
        return {}
    return {"output": _typed(selection.output_labels or ())[outputs]}


def _feature_values(shown: ShownColumns, rows: Indices, groups: Indices) -> NDArray[Any]:
    """Returns each reason's value in X.

    The type depends on X's columns and not on the reasons, so that all calls' frames can be joined.
    """
    table = shown.table
    has_labels = isinstance(table, DocumentTable) or (
        isinstance(table, FrameTable) and not {"plain", "number"}.issuperset(table.kinds)
    )
    found = np.full(len(rows), None, object if has_labels else np.float64)
    order = np.argsort(groups, kind="stable")
    distinct, starts = np.unique(groups[order], return_index=True)
    for group, reasons in zip(distinct.tolist(), np.split(order, starts[1:]), strict=False):
        if (column := shown.values(group)) is not None:
            if column.dtype == object:  # a pipeline may make labels of numbers
                found = found.astype(object, copy=False)
            found[reasons] = column[rows[reasons]]
    return found


def _objects(values: Sequence[Any]) -> NDArray[np.object_]:
    return np.fromiter(values, object, len(values))


def _typed(labels: Sequence[Any]) -> NDArray[Any]:
    """Returns labels as an array of numbers if they are all of one such type, or of objects."""
    is_plain = set(map(type, labels)) in ({bool}, {int}, {float})
    return np.array(list(labels)) if is_plain else _objects(labels)


def _pandas_frame(cells: _Cells, index: Any = None) -> Any:
    try:
        import pandas
    except ImportError as error:
        raise ImportError(
            "as_frame=True gives a pandas frame unless X is a frame of another library. Run "
            "`pip install pandas`, or leave as_frame out."
        ) from error
    frame = pandas.DataFrame(cells)
    if "feature_value" in cells:  # pandas would infer a type for text, if the reasons have no other
        values = cells["feature_value"]
        frame["feature_value"] = pandas.Series(values, dtype=values.dtype)
    return frame if index is None else frame.set_axis(index)


def _native_frame(table: NarwhalsTable, cells: _Cells) -> Any:
    """A column of these libraries has one type, so values of mixed types are given as text."""
    backend = nw.get_native_namespace(table.source)

    def series(name: str, values: NDArray[Any]) -> nw.Series[Any]:
        if values.dtype != object:
            return nw.new_series(name, values, backend=backend)
        labels = [value for value in values if value is not None] if name == "segment" else []
        if len(set(map(type, labels))) == 1 and isinstance(labels[0], _NATIVE_LABELS):
            return nw.new_series(name, values.tolist(), backend=backend)
        texts = [None if value is None or value != value else str(value) for value in values]
        return nw.new_series(name, texts, nw.String, backend=backend)

    columns = {name: series(name, values) for name, values in cells.items()}
    # Without the schema, an older narwhals gives a pyarrow table of no rows no types.
    schema = {name: column.dtype for name, column in columns.items()}
    return nw.from_dict(columns, schema, backend=backend).to_native()
