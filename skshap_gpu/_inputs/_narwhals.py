"""polars, pyarrow and other frames, read through Narwhals."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Flags, Indices
from skshap_gpu._forest._rules import InputRules
from skshap_gpu._inputs._arrow import code_dictionary
from skshap_gpu._inputs._frames import FrameTable, Kind, memo_of_text
from skshap_gpu._inputs._labels import Coded
from skshap_gpu._inputs._records import factorize
from skshap_gpu._inputs._table import Table

_PLAIN = (
    nw.Float32,
    nw.Float64,
    nw.Int8,
    nw.Int16,
    nw.Int32,
    nw.Int64,
    nw.UInt8,
    nw.UInt16,
    nw.UInt32,
)


class NarwhalsTable(FrameTable):
    """A frame of polars, pyarrow or another library that Narwhals supports."""

    memo_kinds = ("category", "text")

    def __init__(self, frame: nw.DataFrame[Any]) -> None:
        self._frame, self.source = frame, frame.to_native()
        self.n_rows, self.n_columns = frame.shape
        self.header = self.names = tuple(frame.columns)
        self._dtypes = frame.schema.dtypes()

    @cached_property
    def kinds(self) -> Sequence[Kind]:
        def kind(column: int, dtype: Any) -> Kind:
            if isinstance(dtype, _PLAIN) and not self._frame[:, column].null_count():
                return "plain"
            if dtype.is_numeric() or dtype == nw.Boolean:
                return "number"
            if dtype == nw.Enum:
                return "category"
            # A polars Categorical counts as text, because its list of levels depends on what else
            # the process has loaded.
            if dtype in (nw.String, nw.Categorical):
                return "text"
            return "objects" if dtype in (nw.Object, nw.Unknown) else "unusable"

        return [kind(column, dtype) for column, dtype in enumerate(self._dtypes)]

    @property
    def is_float32(self) -> bool:
        return all(dtype == nw.Float32 for dtype in self._dtypes)

    def take(self, rows: slice | Indices) -> Table:
        return NarwhalsTable(self._frame[rows, :])

    def converted_columns(self, rules: InputRules) -> int:
        # A plain column is copied if it comes in several chunks.
        return super().converted_columns(rules) + self.kinds.count("plain")

    def _whole_series(self, column: int) -> nw.Series[Any]:
        return self._frame[:, column]

    def column(self, column: int) -> Any:
        return self._whole_series(column).to_native()

    def _memo(self, series: Any, kind: Kind) -> object:
        return memo_of_text(series.to_native())

    def _dtype_name(self, column: int) -> str:
        return str(self._dtypes[column])

    def _numbers(self, column: int) -> NDArray[Any]:
        series = self._series(column)
        is_ready = self.kinds[column] == "plain" or series.dtype.is_float()
        return (series if is_ready else series.cast(nw.Float64)).to_numpy()

    def _is_integer(self, column: int) -> bool:
        return isinstance(self._dtypes[column], nw.Int64 | nw.UInt64)

    def _present_integers(self, column: int) -> NDArray[Any]:
        return self._series(column).drop_nulls().to_numpy()

    def _has_common_float_type(self) -> bool:
        is_polars = self._frame.implementation.is_polars()
        return is_polars and any(dtype.is_float() for dtype in self._dtypes)

    def _coded(self, column: int) -> Coded:
        series = self._series(column)
        if self.kinds[column] == "objects":
            return factorize(series.to_list(), self.describe(column))
        return code_text(series, self.describe(column))

    def _is_none(self, column: int) -> Flags:
        return self._series(column).is_null().to_numpy()


def code_text(series: nw.Series[Any], what: str) -> Coded:
    """Returns the codes and labels of a series of text or categories.

    Only Arrow's categories can hold values other than text.
    """
    if series.implementation.is_pyarrow() and series.dtype == nw.Categorical:
        return code_dictionary(series.to_native(), what)
    declared = getattr(series.dtype, "categories", None)
    if series.null_count() == len(series):
        return Coded(np.full(len(series), -1), declared or ())
    series = series.cast(nw.String)
    labels = list(declared or series.drop_nulls().unique().to_list())
    codes = series.replace_strict(labels, list(range(len(labels))), return_dtype=nw.Int32)
    return Coded(codes.fill_null(-1).to_numpy(), labels)
