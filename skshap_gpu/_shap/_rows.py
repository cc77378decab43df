"""The kinds of X and of ``data`` that shap takes, as tables that the core reads."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from skshap_gpu._common import Floats, class_names
from skshap_gpu._explain._targets import checked_weights
from skshap_gpu._forest._rules import Header
from skshap_gpu._forest._trees import LEAF
from skshap_gpu._inputs._records import with_inferred_types
from skshap_gpu._models._ensemble import Ensemble, Member


@dataclass(frozen=True)
class Rows:
    """A call's table, with the names, offset and bins that a DMatrix or a Pool held beside it."""

    source: Any
    is_single: bool = False  # whether X was one row, so that results have no axis for rows
    names: Header | None = None  # the column names, where the source is an array
    offset: Floats | None = None  # as (rows, outputs)
    offset_for: str | None = None  # the library whose models take the offset
    cuts: list[Floats] | None = None  # by column, the edges of a QuantileDMatrix's bins


def as_rows(X: Any, takes_documents: bool = False) -> Rows:
    kinds = set(class_names(X))
    if "xgboost.DMatrix" in kinds:
        return _with_offset(_from_dmatrix(X), X.get_base_margin(), "xgboost")
    if "catboost.Pool" in kinds:
        return _with_offset(_from_pool(X), X.get_baseline(), "catboost")
    if isinstance(X, Mapping):
        return Rows([X], is_single=True)
    if takes_documents:
        return Rows(X)
    if "pandas.Series" in kinds:
        return Rows(with_inferred_types(X.to_frame().T), is_single=True)
    if "polars.Series" in kinds:  # which has no labels for its cells
        X = X.to_numpy() if X.dtype.is_numeric() else X.to_list()
    if isinstance(X, list | tuple):
        is_row = len(X) > 0 and all(cell is None or np.isscalar(cell) for cell in X)
        return Rows([X] if is_row else X, is_row)
    if getattr(X, "ndim", None) == 1 and hasattr(X, "reshape"):
        return Rows(X.reshape(1, -1), is_single=True)
    return Rows(X)


def has_offset(X: Any) -> bool:
    kinds = class_names(X)
    if "xgboost.DMatrix" in kinds:
        return len(X.get_base_margin()) > 0
    return "catboost.Pool" in kinds and np.size(X.get_baseline()) > 0


def _with_offset(rows: Rows, offset: Any, library: str) -> Rows:
    if not np.size(offset):
        return rows
    by_row = np.asarray(offset, np.float64).reshape(len(rows.source), -1)
    return replace(rows, offset=by_row, offset_for=library)


def check_bins(rows: Rows, ensemble: Ensemble) -> None:
    """Raises ``ValueError`` if the rows were rounded to bins, and some split lies inside a bin."""
    if (cuts := rows.cuts) is not None and not all(_splits_at(m, cuts) for m in ensemble.members):
        raise ValueError(
            "This QuantileDMatrix keeps only each value's bin, and its bins are not those that the "
            "model was trained with. Pass the table that it was made from, or make it with "
            "ref= the training matrix."
        )


def _splits_at(member: Member, cuts: list[Floats]) -> bool:
    forest = member.forest
    if member.steps is not None or len(cuts) != forest.n_features:
        return False
    is_numeric = (forest.left != LEAF) & ~forest.is_categorical & np.isfinite(forest.threshold)
    # XGBoost sends a value left if it is below an edge, so a threshold is the float32 before one.
    edges = np.nextafter(forest.threshold.astype(np.float32), np.float32(np.inf))
    features, starts, nodes = forest.splits_by_feature
    return all(
        np.isin(edges[splits[is_numeric[splits]]], cuts[feature]).all()
        for feature, splits in zip(features, np.split(nodes, starts[1:-1]), strict=False)
    )


def _from_dmatrix(matrix: Any) -> Rows:
    from xgboost.core import XGBoostError

    try:
        stored, cuts = sparse.coo_matrix(matrix.get_data()), None
    except XGBoostError as error:
        raise TypeError(
            "XGBoost cannot hand back the values of a matrix in external memory. Pass the batches "
            "that it was made from, one at a time."
        ) from error
    if "xgboost.QuantileDMatrix" in class_names(matrix):
        starts, edges = matrix.get_quantile_cut()
        cuts = np.split(edges, starts[1:-1].astype(np.int64))
    values = np.full(stored.shape, np.nan, np.float32)  # a cell that is not stored is missing
    values[stored.row, stored.col] = stored.data
    names = tuple(matrix.feature_names or ()) or None
    if not (levels := _dmatrix_levels(matrix)):
        return Rows(values, names=names, cuts=cuts)
    import pandas as pd

    # The matrix's codes refer to its levels, which need not be the model's training levels.
    frame = pd.DataFrame(values)
    for column, labels in levels.items():
        codes = np.nan_to_num(values[:, column], nan=-1).astype(np.int64)
        frame[column] = pd.Categorical.from_codes(codes, labels)
    return Rows(frame.set_axis(names or frame.columns, axis=1), cuts=cuts)


def _dmatrix_levels(matrix: Any) -> dict[int, list[Any]]:
    """Returns the levels of each categorical column. XGBoost keeps them from 3.1, and only for a
    DMatrix that was made from a frame."""
    if "c" not in (matrix.feature_types or ()) or not hasattr(matrix, "get_categories"):
        return {}
    if matrix.get_categories().empty():
        return {}
    try:
        listed = matrix.get_categories(export_to_arrow=True).to_arrow()
        return {c: labels.to_pylist() for c, (_, labels) in enumerate(listed) if labels is not None}
    except (ImportError, ValueError) as error:
        raise TypeError(
            "The categories of this DMatrix cannot be read back"
            f"{'' if 'pyarrow' in sys.modules else ' without pyarrow'}. Pass the frame that it "
            "was made from."
        ) from error


def _from_pool(pool: Any) -> Rows:
    from catboost import CatBoostError

    try:
        values = pool.get_features()
    except CatBoostError as error:
        raise TypeError(
            "CatBoost cannot hand back the values of a Pool that is quantized, or that has columns "
            "other than numbers. Pass the frame or array that it was made from."
        ) from error
    names = pool.get_feature_names()
    return Rows(values, names=tuple(names) if names and all(names) else None)


def as_background(data: Any, takes_documents: bool) -> tuple[Rows, Floats | None]:
    """Returns a copy of the background's rows, and their weights unless all are equal."""
    kinds = set(class_names(data))
    weights = None
    if "shap.Masker" in kinds:
        data = _from_masker(data, kinds)
    elif "shap.DenseData" in kinds:
        data, weights = _from_summary(data)
    elif isinstance(data, Mapping) and "mean" in data and data.keys() <= {"mean", "cov"}:
        data = data["mean"]
    elif np.isscalar(data) or callable(data):
        raise TypeError(
            f"data must be a table of background rows, a masker or the result of shap.kmeans; got "
            f"{data!r}. To draw rows, pass shap.sample(X, 100)."
        )
    return copy.deepcopy(as_rows(data, takes_documents)), weights


def _from_masker(masker: Any, kinds: set[str]) -> Any:
    is_grouped = any(getattr(masker, n, None) is not None for n in ("clustering", "partition"))
    if "shap.Independent" not in kinds or is_grouped:
        raise TypeError(
            f"Tree SHAP masks each feature apart, which this {type(masker).__name__} masker does "
            "not. Pass shap.maskers.Independent(X), or the background rows themselves."
        )
    return _named(masker.data, getattr(masker, "feature_names", None))


def _from_summary(summary: Any) -> tuple[Any, Floats | None]:
    if summary.transposed or any(len(group) != 1 for group in summary.groups):
        raise ValueError(
            "This summary is transposed or groups its columns. Pass one with a column for each "
            "feature, as shap.kmeans makes."
        )
    weights = checked_weights(summary.weights, len(summary.data), "data.weights")
    names = list(summary.group_names)
    is_numbered = names == [str(column) for column in range(len(names))]
    rows = _named(summary.data, None if is_numbered else names)
    return rows, None if (weights == weights[0]).all() else weights / weights.sum()


def _named(values: Any, names: Any) -> Any:
    """Returns the values as a frame, if they have column names.

    shap keeps a frame as an array, and in an array a category's labels would be taken for codes.
    """
    if names is None:
        return values
    import pandas as pd  # which shap requires

    return with_inferred_types(
        pd.DataFrame(values, columns=names, dtype=getattr(values, "dtype", None))
    )
