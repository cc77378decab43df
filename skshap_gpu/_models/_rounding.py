"""The tables that a library rounds to float32 as a whole, although its trees compare in float64."""

from __future__ import annotations

import narwhals.stable.v2 as nw
import numpy as np

from skshap_gpu._common import Indices
from skshap_gpu._forest._rules import Holder, InputRules
from skshap_gpu._inputs._arrays import ArrayRows
from skshap_gpu._inputs._frames import FrameTable
from skshap_gpu._inputs._narwhals import NarwhalsTable
from skshap_gpu._inputs._pandas import PandasTable
from skshap_gpu._inputs._records import LabelledCells, ObjectTable
from skshap_gpu._inputs._table import FLOAT32, EncodedRows, Table

# A reader lists these kinds of table in ``InputRules.integers_as_float32`` if its library converts
# such a table to one array, and rounds the array to float32 unless it holds floats already.
PANDAS_FRAME: Holder = "pandas frame"
OTHER_FRAME: Holder = "other frame"
OBJECT_ARRAY: Holder = "object array"


def is_rounded(table: Table, rules: InputRules) -> bool:
    if not isinstance(table, FrameTable):
        return False
    rounded = rules.integers_as_float32
    if isinstance(table, PandasTable | LabelledCells):
        if PANDAS_FRAME not in rounded:
            return False
        # A Boolean column beside a column of any other type makes pandas give an array of objects.
        return "b" in (kinds := _kinds(table)) or "f" not in kinds
    if isinstance(table, NarwhalsTable) and OTHER_FRAME in rounded:
        dtypes = nw.from_native(table.source, eager_only=True).schema.dtypes()
        return all(dtype.is_integer() for dtype in dtypes) and "number" not in table.kinds
    return isinstance(table, ObjectTable) and OBJECT_ARRAY in rounded and not table.label_columns


def _kinds(table: Table) -> set[str]:
    """Returns the NumPy kinds of the columns. Records count as the frame that pandas would make."""
    if isinstance(table, PandasTable):
        return {dtype.kind for dtype in table.source.dtypes}
    return {np.dtype(kind).kind for kind in set(map(type, table.source.flat))}


def rounded_rows(table: Table, rules: InputRules, used: Indices) -> EncodedRows:
    exact = table.encode(rules, used).used_values(used)
    with np.errstate(over="ignore"):
        rounded = exact.astype(np.float32)
    if isinstance(table, PandasTable) and "b" not in _kinds(table):
        changed = (np.abs(rounded - exact) > 0).any(axis=0)
        if changed.any() and _has_missing_label(table, rules):
            raise ValueError(
                f"{table.describe(int(used[changed.argmax()]))} holds integers that GPBoost rounds "
                "to float32 unless some row of the batch lacks a category, so a row has no one "
                'prediction. Convert the column with astype("float64"), for the model too.'
            )
    return ArrayRows(rounded, np, FLOAT32)


def _has_missing_label(table: FrameTable, rules: InputRules) -> bool:
    return any(np.isnan(table.encoded_column(column, rules)).any() for column in rules.labels)
