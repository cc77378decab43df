"""SHAP values of Dask arrays and DataFrames."""

from __future__ import annotations

import math
import os
import sys
from typing import Any, TypeVar

import numpy as np

from skshap_gpu._sklearn._transformer import ShapTransformer
from skshap_gpu._workers import Snapshot, check_transformer, input_names, listing, load

try:
    import cloudpickle
    import dask.array as da
    import dask.dataframe as dd
    import pandas as pd
    from dask.delayed import delayed
except ImportError as error:
    raise ImportError(
        f"skshap_gpu.dask needs Dask with its arrays and DataFrames ({error}). Install them with "
        'the dask extra: pip install ".[dask]" in a clone.'
    ) from error

__all__ = ["transform"]


_Collection = TypeVar("_Collection", bound="da.Array | dd.DataFrame")  # the result is of X's kind


def transform(t: ShapTransformer, X: _Collection, /) -> _Collection:
    """Return the SHAP values of a Dask array or DataFrame, as a lazy collection of that kind.

    Each worker receives the model once and prepares it once. Each task uses one thread, and the
    worker's own GPU (the first in its ``CUDA_VISIBLE_DEVICES``) unless ``t.device`` is "cpu".

    Parameters
    ----------
    t : ShapTransformer
        A fitted transformer. It is copied, so later changes to it do not affect the result.
    X : dask.array.Array or dask.dataframe.DataFrame of shape (n_samples, n_features)
        With the columns that ``fit`` saw, in the same order. The row counts of its chunks need
        not be known.

    Returns
    -------
    values : dask.array.Array or dask.dataframe.DataFrame of shape (n_samples, n_columns)
        The columns of ``t.transform``: float32 if all of X is float32, and otherwise float64. An
        array keeps X's row chunks, and a DataFrame its index and divisions.

    Examples
    --------
    >>> import dask.dataframe as dd
    >>> import skshap_gpu
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> t = skshap_gpu.ShapTransformer().fit(X, y)
    >>> skshap_gpu.dask.transform(t, dd.from_pandas(X, npartitions=4)).compute().shape
    (442, 10)
    """
    check_transformer(t)
    if isinstance(X, da.Array):
        return _transform_array(t, X)
    if isinstance(X, dd.DataFrame):
        return _transform_frame(t, X)
    kind = f"{type(X).__module__.partition('.')[0]} {type(X).__name__}"
    raise TypeError(
        f"X must be a Dask array or DataFrame; got a {kind}. For a table in memory, call the "
        "transformer's own transform. For a Dask Series, pass X.to_frame()."
    )


def _transform_array(t: ShapTransformer, X: Any) -> Any:
    if X.ndim != 2:
        raise ValueError(f"X must be 2D, but it is {X.ndim}D. Reshape it to (rows, features).")
    if math.isnan(X.shape[1]):
        raise ValueError("X's number of columns is unknown. Call X.compute_chunk_sizes() first.")
    _check_width(t, X.shape[1])
    snapshot, n_columns = Snapshot(t, cloudpickle.dumps), len(t.get_feature_names_out())
    dtype = snapshot.output_dtype(np.empty((0, X.shape[1]), X.dtype))
    on_gpu = hasattr(X._meta, "__cuda_array_interface__")
    return X.rechunk({1: -1}).map_blocks(
        _shap_block,
        _as_task(snapshot),
        snapshot.token,
        dtype.name,
        chunks=(X.chunks[0], (n_columns,)),
        meta=X._meta.astype(dtype) if on_gpu else np.empty((0, 0), dtype),
    )


def _transform_frame(t: ShapTransformer, X: Any) -> Any:
    if not isinstance(X._meta, pd.DataFrame):
        raise TypeError('X\'s partitions must be pandas frames. Pass X.to_backend("pandas").')
    _check_names(t, list(X.columns))
    _check_width(t, len(X.columns))
    snapshot, names = Snapshot(t, cloudpickle.dumps), t.get_feature_names_out().tolist()
    dtype = snapshot.output_dtype(X._meta)
    meta = pd.DataFrame(np.empty((0, len(names)), dtype), X._meta.index, names)
    return X.map_partitions(
        _shap_partition, _as_task(snapshot), snapshot.token, dtype.name, meta=meta
    )


def _check_width(t: ShapTransformer, width: int) -> None:
    if width != t.n_features_in_:
        raise ValueError(
            f"X has {width} columns, but the transformer was fitted on {t.n_features_in_}. Pass "
            "the columns that fit saw."
        )


def _check_names(t: ShapTransformer, names: list[Any]) -> None:
    expected = input_names(t, names)
    if expected is None or names == expected or not any(isinstance(n, str) for n in names):
        return
    present, wanted = set(names), set(expected)
    if missing := [name for name in expected if name not in present]:
        raise ValueError(f"X lacks columns that fit saw: {listing(missing)}. Add or rename them.")
    extra = [name for name in names if name not in wanted]
    problem = f"columns that fit did not see: {listing(extra)}" if extra else "another column order"
    raise ValueError(f"X has {problem}. Pass X[list(t.feature_names_in_)].")


def _as_task(snapshot: Snapshot) -> Any:
    """Returns the snapshot as one key that every task depends on.

    Dask copies the key to each worker once. Unlike scattered data, a key is part of the graph, so
    it survives the loss of any worker.
    """
    return delayed(snapshot.payload, name=f"shap-model-{snapshot.token}", traverse=False)


def _shap_block(rows: Any, payload: bytes, token: str, dtype: str) -> Any:
    # Dask already runs a task on each of the worker's threads.
    return load(token, payload).transform(
        rows, dtype, most_threads=1, assigned_gpus=_assigned_gpus()
    )


def _shap_partition(rows: Any, payload: bytes, token: str, dtype: str) -> Any:
    values = _shap_block(rows, payload, token, dtype)
    return pd.DataFrame(values, rows.index, load(token, payload).column_names, copy=False)


def _assigned_gpus() -> list[int]:
    """Returns the GPUs that are assigned to this worker.

    Dask-CUDA lists a worker's GPU first in CUDA_VISIBLE_DEVICES, and the machine's others after it.
    """
    if not os.environ.get("CUDA_VISIBLE_DEVICES") or "distributed" not in sys.modules:
        return []
    try:
        sys.modules["distributed"].get_worker()
    except ValueError:  # a local scheduler, where the user's own numbering holds
        return []
    return [0]
