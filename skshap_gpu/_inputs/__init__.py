"""Arrays, frames, sparse matrices and GPU arrays, turned into what the engines read."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_into_dataframe, is_polars_lazyframe
from scipy import sparse

from skshap_gpu._forest._rules import Holder
from skshap_gpu._inputs._arrays import ArrayTable, SparseTable
from skshap_gpu._inputs._arrow import plain_table
from skshap_gpu._inputs._narwhals import NarwhalsTable
from skshap_gpu._inputs._pandas import PandasTable
from skshap_gpu._inputs._records import ObjectTable
from skshap_gpu._inputs._table import Table

__all__ = ["Table", "array_module", "as_cupy", "as_table", "to_host"]

_DLPACK_CUDA_DEVICES = (2, 13)  # device memory and managed memory


def as_table(X: Any) -> Table:
    """Wraps a user's table, without a copy where possible."""
    if type(X) is np.ndarray:
        return _from_array(X)
    if "pandas" in sys.modules and isinstance(X, sys.modules["pandas"].DataFrame):
        return PandasTable(X)
    if sparse.issparse(X):
        _check_array(X)
        return SparseTable(X)
    if is_polars_lazyframe(X) or hasattr(X, "__dask_graph__"):
        raise TypeError(
            f"X is a lazy {type(X).__name__}. Collect it first or, to transform a Dask collection, "
            "use skshap_gpu.dask.transform."
        )
    if type(X).__module__.startswith("pyspark"):
        raise TypeError("X is a Spark frame. Collect it first, or use skshap_gpu.spark.transform.")
    if "pyarrow" in sys.modules and isinstance(X, sys.modules["pyarrow"].RecordBatch):
        X = sys.modules["pyarrow"].Table.from_batches([X])
    if "pyarrow" in sys.modules and isinstance(X, sys.modules["pyarrow"].Table):
        X = plain_table(X)
    if is_into_dataframe(X):
        return NarwhalsTable(nw.from_native(X, eager_only=True))
    if (on_gpu := as_cupy(X)) is not None:
        _check_array(on_gpu)
        return ArrayTable(on_gpu, sys.modules["cupy"])
    if isinstance(X, str | bytes):
        raise TypeError(
            "X is a single text, and not a table. If it is JSON, pass json.loads(X). If it is a "
            "path, read the file first."
        )
    if (array := _as_numpy(X)).ndim == 1:
        raise _shape_error(X, array)
    return _from_array(array, "list" if isinstance(X, list | tuple) else "array")


def array_module(array: Any) -> ModuleType:
    return np if isinstance(array, np.ndarray) else sys.modules["cupy"]


def to_host(value: Any) -> Any:
    """Returns a GPU array as a NumPy array, and anything else as it is."""
    on_gpu = as_cupy(value)
    return value if on_gpu is None else on_gpu.get()


def as_cupy(X: Any) -> Any:
    """Returns a view of any library's GPU array, or None for anything else."""
    try:
        by_dlpack = X.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
    # An Arrow array has __dlpack_device__, but the method fails unless the array holds numbers.
    except (AttributeError, BufferError, TypeError):
        by_dlpack = False
    if not by_dlpack and not hasattr(X, "__cuda_array_interface__"):
        return None
    try:
        import cupy
    except ImportError as error:
        raise TypeError(
            "X is on a GPU, but CuPy is not installed. Install the cuda12 or cuda13 extra, or "
            "move X to the host."
        ) from error
    if isinstance(X, cupy.ndarray):
        return X
    if not by_dlpack:
        return cupy.asarray(X)
    # DLPack makes CuPy's current stream on that device wait for the owner's.
    with cupy.cuda.Device(X.__dlpack_device__()[1]):
        return cupy.from_dlpack(X.detach() if getattr(X, "requires_grad", False) else X)


def _as_numpy(X: Any) -> Any:
    if isinstance(X, np.ma.MaskedArray):
        if X.dtype.kind in "biuf":
            return np.asarray(np.ma.filled(X.astype(np.result_type(X.dtype, np.float32)), np.nan))
        return np.where(np.ma.getmaskarray(X), np.array(None), X.data.astype(object))
    try:
        array = np.asarray(X)
    except ValueError as error:
        raise ValueError(
            f"X must be a table whose rows all have the same length: {error}"
        ) from None
    if array.ndim == 0 and array.dtype == object:
        raise TypeError(
            f"X is a {type(X).__name__}, which is not a table that can be read. Pass an array, a "
            "list of rows, a data frame or a sparse matrix."
        )
    # NumPy turns the numbers in a list into text if any cell is text.
    return (
        np.array(X, object) if array.dtype.kind in "US" and isinstance(X, list | tuple) else array
    )


def _from_array(array: Any, holder: Holder = "array") -> Table:
    _check_array(array)
    return ArrayTable(array, np, holder) if array.dtype.kind in "biuf" else ObjectTable(array)


def _shape_error(X: Any, array: Any) -> ValueError:
    if hasattr(X, "iloc"):
        remedy = "Pass frame.iloc[[i]] for a single row, or X.to_frame() for a single feature."
    elif hasattr(X, "to_frame"):
        remedy = "Pass frame[i : i + 1] for a single row, or X.to_frame() for a single feature."
    elif not isinstance(X, list | tuple):
        remedy = (
            "Reshape your data with X.reshape(1, -1) if it is a single row, or X.reshape(-1, 1) "
            "if it is a single feature."
        )
    elif X:
        remedy = "Reshape your data as [X] for a single row, or [[x] for x in X] for one feature."
    else:
        remedy = "The list is empty, so give it a row."
    is_list = array.ndim == 1 and array.dtype.kind in "OUT" and array.size
    if is_list and all(isinstance(cell, str) for cell in array[:100]):
        remedy += (
            " If these are documents, the estimator must be a Pipeline that starts with a step "
            "such as TfidfVectorizer."
        )
    return ValueError(f"Expected a 2D table, got {array.ndim}D input instead. {remedy}")


def _check_array(array: Any) -> None:
    if array.ndim != 2:
        raise _shape_error(array, array)
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported. Pass the real and imaginary parts apart.")
    if array.dtype.kind in "mMV":
        raise TypeError(f"X holds {array.dtype} values. Convert them to plain numbers first.")
