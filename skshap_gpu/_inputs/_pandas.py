"""Reads pandas frames as tables."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Flags, Indices
from skshap_gpu._forest._rules import InputRules, is_all_text
from skshap_gpu._inputs._arrays import ArrayRows, checked
from skshap_gpu._inputs._arrow import plain_series
from skshap_gpu._inputs._frames import FrameTable, Kind, memo_of_cells, memo_of_text
from skshap_gpu._inputs._labels import Coded
from skshap_gpu._inputs._records import LabelledCells, are_none, factorize, plain_label
from skshap_gpu._inputs._table import FLOAT32, EncodedRows, Table, exact_float, is_long_integer

_FEW_ROWS = 32


class PandasTable(FrameTable):
    """A pandas frame, with columns of NumPy's types, pandas' own types or Arrow's."""

    memo_kinds = ("category", "text", "objects")

    def __init__(self, frame: Any) -> None:
        self.source, self._dtypes = frame, frame.dtypes.tolist()
        for column, dtype in enumerate(self._dtypes):
            if hasattr(dtype, "pyarrow_dtype"):
                self._make_plain(column)
        self.n_rows, self.n_columns = frame.shape
        self.header = header = tuple(frame.columns.tolist())
        self.names = header if is_all_text(header) else None

    def _make_plain(self, column: int) -> None:
        series = self.source.iloc[:, column]
        if (plain := plain_series(series)) is not series:
            self.source, self._dtypes[column] = self.source.copy(deep=False), plain.dtype
            self.source.isetitem(column, plain.array)

    @cached_property
    def kinds(self) -> Sequence[Kind]:
        pandas = sys.modules["pandas"]

        def kind(dtype: Any) -> Kind:
            if dtype.kind in "biuf":
                return "plain" if isinstance(dtype, np.dtype) else "number"
            if isinstance(dtype, pandas.CategoricalDtype):
                return "category"
            if dtype.kind in "cmM" or isinstance(dtype, pandas.PeriodDtype | pandas.IntervalDtype):
                return "unusable"
            return "text" if isinstance(dtype, pandas.StringDtype) else "objects"

        return [kind(dtype) for dtype in self._dtypes]

    @property
    def is_float32(self) -> bool:
        return all(getattr(dtype, "numpy_dtype", dtype) == FLOAT32 for dtype in self._dtypes)

    def take(self, rows: slice | Indices) -> Table:
        return PandasTable(self.source.iloc[rows])

    def encode(
        self, rules: InputRules, used: Indices, read_elsewhere: Sequence[int] = ()
    ) -> EncodedRows:
        if not rules.labels and set(self.kinds) == {"plain"} and len(set(self._dtypes)) == 1:
            # Columns that pandas keeps in one block can be read as one array, in place.
            top = self.source.iloc[:1]
            if np.may_share_memory(top.to_numpy(), top.to_numpy()):
                array = self.source.to_numpy()
                is_narrow = is_long_integer(array.dtype) and self._rounds_integers_once(rules)
                rows = ArrayRows(
                    array, np, FLOAT32 if is_narrow else exact_float(array.dtype), used
                )
                return checked(rows, self, rules, used, encode=False)
        if self.n_rows <= _FEW_ROWS and self._is_exact_as_objects():
            return _ShortPandasTable(self).encode(rules, used, read_elsewhere)
        return super().encode(rules, used, read_elsewhere)

    def _is_exact_as_objects(self) -> bool:
        """Returns whether converting the frame to an array of objects keeps every value exact.

        Integer categories with gaps would be converted to floats on the way.
        """
        return all(
            kind in ("plain", "number", "text", "objects")
            or (kind == "category" and dtype.categories.dtype.kind == "O")
            for kind, dtype in zip(self.kinds, self._dtypes, strict=True)
        )

    def is_ordered(self, column: int) -> bool:
        return self.kinds[column] == "category" and bool(self._dtypes[column].ordered)

    def _whole_series(self, column: int) -> Any:
        return self.source.iloc[:, column]

    column = _whole_series

    def _memo(self, series: Any, kind: Kind) -> object:
        array = series.array
        if kind == "category":
            return memo_of_cells(array.codes)
        if isinstance(array, sys.modules["pandas"].arrays.ArrowExtensionArray):
            return memo_of_text(array.__arrow_array__())
        is_in_place = kind == "text" or series.dtype == np.dtype(object)
        return memo_of_cells(np.asarray(array)) if is_in_place else None

    def _dtype_name(self, column: int) -> str:
        return str(self._dtypes[column])

    def _numbers(self, column: int) -> NDArray[Any]:
        series = self._series(column)
        if self.kinds[column] == "plain":
            return series.to_numpy()
        return series.to_numpy(np.float64, na_value=np.nan)

    def _is_integer(self, column: int) -> bool:
        return self._dtypes[column].kind in "iu"

    def _present_integers(self, column: int) -> NDArray[Any]:
        return self._series(column).dropna().to_numpy(f"{self._dtypes[column].kind}8")

    def _has_common_float_type(self) -> bool:
        # Boolean and nullable columns make scikit-learn convert the frame column by column.
        kinds = {dtype.kind for dtype in self._dtypes}
        return "f" in kinds and "b" not in kinds and "number" not in self.kinds

    def _coded(self, column: int) -> Coded:
        series = self._series(column)
        if self.kinds[column] == "category":
            return Coded(series.array.codes, series.array.categories.tolist())
        try:
            codes, labels = series.factorize()
        except (TypeError, NotImplementedError):
            return factorize(series.tolist(), self.describe(column))
        return Coded(codes, [plain_label(label) for label in labels.tolist()])

    def _is_none(self, column: int) -> Flags:
        return are_none(np.asarray(self._series(column)))


class _ShortPandasTable(LabelledCells):
    """A short pandas frame, read in one call: pandas takes far longer to hand out each column."""

    def __init__(self, frame: PandasTable) -> None:
        super().__init__(frame.source.to_numpy(object).tolist(), frame.n_columns)
        self._frame, self.kinds, self._dtypes = frame, frame.kinds, frame._dtypes
        self.header, self.names = frame.header, frame.names

    def _numbers(self, column: int) -> NDArray[Any]:
        if self.kinds[column] == "plain":
            return self.source[:, column].astype(self._dtypes[column])
        return super()._numbers(column)

    def _is_integer(self, column: int) -> bool:
        return self._frame._is_integer(column)

    def _present_integers(self, column: int) -> NDArray[Any]:
        return self._frame._present_integers(column)

    def _has_common_float_type(self) -> bool:
        return self._frame._has_common_float_type()
