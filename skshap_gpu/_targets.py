"""Checks a target, and codes its classes for models that cannot take them as they are."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import column_or_1d


def as_target(y: Any, n_rows: int, name: str = "y") -> NDArray[Any]:
    if y is None:
        raise ValueError(
            f"ShapTransformer requires {name} to be passed, but the target {name} is None. Pass "
            f"{name} to train the model, or give an estimator that is already fitted."
        )
    target = np.asarray(y.get() if hasattr(y, "__cuda_array_interface__") else y)
    if target.ndim == 2 and target.shape[1] == 1:
        target = column_or_1d(target, warn=True)
    if target.ndim not in (1, 2) or len(target) != n_rows:
        raise ValueError(
            f"{name} has shape {target.shape}, but needs one entry for each of {n_rows} rows."
        )
    if target.dtype == object:
        cells = target.ravel().tolist()
        if all(isinstance(cell, str) for cell in cells):
            return target
        numeric = all(isinstance(cell, int | float | np.number | np.bool_) for cell in cells)
        target = np.array(target.tolist()) if numeric else np.full(target.shape, np.nan)
    if target.dtype.kind == "f" and not np.isfinite(target).all():
        raise ValueError(
            f"{name} contains missing values (NaN), infinity, or a mix of text and numbers. Drop "
            "or correct those rows."
        )
    return target


def find_classes(target: NDArray[Any]) -> NDArray[Any]:
    classes = np.unique(target)
    if len(classes) < 2:
        raise ValueError(
            f"y holds only 1 class ({classes.tolist()[0]!r}), so there is nothing to learn. Pass "
            "rows of at least two classes."
        )
    return classes


def class_codes(target: NDArray[Any], classes: NDArray[Any]) -> NDArray[np.intp]:
    if not (known := np.isin(target, classes)).all():
        raise ValueError(
            f"y_val holds the class {target[~known].tolist()[0]!r}, which y lacks. Split the rows "
            "so that every class is in y."
        )
    return classes.searchsorted(target)
