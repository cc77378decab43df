"""The kinds of ``data`` that shap takes: tables, maskers and weighted summaries."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from skshap_gpu._forest import Floats
from skshap_gpu._inputs._records import with_own_types
from skshap_gpu._models._classes import class_names
from skshap_gpu._shap._rows import Rows, as_rows


def as_background(data: Any, takes_documents: bool) -> tuple[Rows, Floats | None]:
    """A copy of its rows, and their weights unless those are all alike."""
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
    weights = np.array(summary.weights, np.float64)
    is_valid = np.isfinite(weights).all() and (weights >= 0).all() and weights.sum() > 0
    if weights.shape != (len(summary.data),) or not is_valid:
        raise ValueError(
            "This summary needs one finite weight for each row, none negative and not all zero. "
            "Make it again with shap.kmeans."
        )
    names = list(summary.group_names)
    is_numbered = names == [str(column) for column in range(len(names))]
    rows = _named(summary.data, None if is_numbered else names)
    return rows, None if (weights == weights[0]).all() else weights / weights.sum()


def _named(values: Any, names: Any) -> Any:
    """shap keeps a frame as an array, whose labels would be taken for codes."""
    if names is None:
        return values
    import pandas as pd  # which shap requires

    return with_own_types(pd.DataFrame(values, columns=names, dtype=getattr(values, "dtype", None)))
