"""Checks the labels and weights that come with a table's rows."""

from __future__ import annotations

from decimal import Decimal
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.utils.validation import column_or_1d

from skshap_gpu._common import Floats, warn
from skshap_gpu._forest._links import LinkKind
from skshap_gpu._inputs import to_host
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._wrappers._support import tree_models

MOST_CLASSES = 20  # with more distinct numbers than this, a target is taken to be continuous


def as_target(y: Any, n_rows: int, name: str = "y") -> NDArray[Any]:
    if y is None:
        raise ValueError(
            f"ShapTransformer requires {name} to be passed, but the target {name} is None. Pass "
            f"{name} to train the model, or give an estimator that is already fitted."
        )
    # In a list, NumPy would turn a NaN among text into the class "nan".
    target = np.asarray(to_host(y), object if isinstance(y, list | tuple) else None)
    if target.ndim == 2 and target.shape[1] == 1:
        target = column_or_1d(target, warn=True)
    if target.ndim not in (1, 2) or len(target) != n_rows:
        raise ValueError(
            f"{name} has shape {target.shape}, but needs one entry for each of {n_rows} rows."
        )
    if target.dtype == object:
        target = _from_objects(target.ravel().tolist()).reshape(target.shape)
    if target.dtype.kind in "cmM":
        raise TypeError(f"{name} holds {target.dtype} values. Convert them to numbers or text.")
    has_masked = np.ma.isMaskedArray(y) and np.ma.is_masked(y)
    if has_masked or (target.dtype.kind == "f" and not np.isfinite(target).all()):
        raise ValueError(
            f"{name} contains missing values (NaN), infinity, or a mix of text and numbers. Drop "
            "or correct those rows."
        )
    return target


def _from_objects(cells: list[Any]) -> NDArray[Any]:
    """Returns numbers or text, or NaN if the cells are neither throughout."""
    kinds = set(map(type, cells))
    if all(issubclass(kind, Number | np.bool_) for kind in kinds):
        return np.array(cells, float if Decimal in kinds else None)
    # Intervals, as pandas.cut makes them, are classes that no library takes as they are.
    if all(issubclass(kind, str) or kind.__name__ == "Interval" for kind in kinds):
        return np.array(list(map(str, cells)), object)
    return np.full(len(cells), np.nan)


def find_classes(target: NDArray[Any]) -> NDArray[Any]:
    classes = np.unique(target)
    if classes.dtype.kind == "f" and len(classes) > MOST_CLASSES and (classes % 1).any():
        raise ValueError(
            f"y is continuous, with {len(classes)} distinct values, but the model is a classifier. "
            'Use a regressor or task="regression", or divide y into classes.'
        )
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


def loss_classes(
    ensemble: Ensemble, estimator: Any, classes: Any, by_objective: bool
) -> list[Any] | None:
    """Returns the classes of a log loss, or None for a regressor. A booster's are numbers."""
    is_regressor = classes is None and (
        not ensemble.gives_probabilities
        or (not by_objective and any(isinstance(m, RegressorMixin) for m in tree_models(estimator)))
    )
    if not is_regressor and ensemble.total_weight is not None:
        raise ValueError(
            "This WeightedSum has a negative weight, or weights that do not add up to 1, so its "
            "output is no probability and has no log loss. Explain each model's loss on its own."
        )
    kinds = {link.kind for link in ensemble.final_links}
    is_side_by_side = any(len(term.outputs) < ensemble.n_outputs for term in ensemble.terms)
    is_one_target = ensemble.n_outputs == 1 or not (
        is_regressor
        or kinds & {LinkKind.LOGISTIC_PER_CLASS, LinkKind.LOGISTIC_PER_TARGET}
        or (is_side_by_side and ensemble.combiner is None)
        or (classes is not None and np.ndim(classes[0]))
        or (kinds == {LinkKind.PROBABILITY} and getattr(estimator, "multilabel_", False))
    )
    if not is_one_target:
        raise ValueError(
            f"loss_values explains one loss, but this model's {ensemble.n_outputs} outputs are "
            "separate targets, or probabilities that do not sum to 1. Explain a model of one "
            "target."
        )
    if is_regressor:
        return None
    return (
        list(range(max(2, ensemble.n_outputs))) if classes is None else np.asarray(classes).tolist()
    )


def are_shares(y: Any) -> bool:
    """Returns whether the labels lie from 0 to 1, with some of them in between."""
    values = np.asarray(to_host(y))
    is_within = values.dtype.kind == "f" and ((values >= 0) & (values <= 1)).all()
    return bool(is_within and (values % 1).any())


def check_index(table: Table, column: Any, name: str) -> None:
    """Raises ``ValueError`` if the column has the labels of X's index in another order.

    Rows are matched by position, but pandas would match them by the index. Here both ways make
    sense and give different answers, so only the user knows which is meant.
    """
    if not _has_other_index(table, column):
        return
    if column.index.isin(table.index).all() and table.index.isin(column.index).all():
        raise ValueError(
            f"{name} has the labels of X's index in another order, so it is unclear which of its "
            f"entries belongs to which row. To match them by the index, pass {name}.loc[X.index]. "
            f"If the order is right as it is, pass {name}.to_numpy()."
        )


def warn_of_other_index(table: Table, column: Any, name: str) -> None:
    """Checks the index, and also warns if it has other labels than X's, which suggests a mix-up."""
    check_index(table, column, name)
    if _has_other_index(table, column):
        warn(
            f"{name} has another index than X, but their rows are matched by position. To match "
            f"them by the index, pass {name}.loc[X.index]. If the order is right, pass "
            f"{name}.to_numpy()."
        )


def _has_other_index(table: Table, column: Any) -> bool:
    is_comparable = table.index is not None and hasattr(column, "iloc")
    return is_comparable and len(column) == table.n_rows and not column.index.equals(table.index)


def as_weights(sample_weight: Any, table: Table) -> Floats | None:
    """Returns a weight for each row, with a sum of 1."""
    if sample_weight is None:
        return None
    warn_of_other_index(table, sample_weight, "sample_weight")
    weights = checked_weights(sample_weight, table.n_rows)
    weights /= weights.max()  # or their sum could overflow
    return weights / weights.sum()


def checked_weights(given: Any, n_rows: int, name: str = "sample_weight") -> Floats:
    """Returns a float64 copy of the weights, or raises ``ValueError`` if they are unusable."""
    try:
        weights = np.ma.array(to_host(given), np.float64, copy=True).filled(np.nan)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold numbers, with no text and no missing values.") from None
    if weights.shape != (n_rows,):
        raise ValueError(
            f"{name} has shape {weights.shape}, but needs one weight for each of {n_rows} rows."
        )
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise ValueError(
            f"{name} must be finite, with none negative and not all zero. Correct those weights, "
            "or leave their rows out."
        )
    return weights


def loss_labels(y: Any, table: Table, classes: list[Any] | None) -> NDArray[Any]:
    """Returns numbers for a regressor, and otherwise positions among ``classes``."""
    if y is None:
        raise ValueError("loss_values needs y, with a label for each row of X.")
    warn_of_other_index(table, y, "y")
    target = as_target(y, table.n_rows)
    if target.ndim != 1:
        raise ValueError(f"y has shape {target.shape}, but needs one label for each row.")
    if classes is None:
        if target.dtype.kind not in "biuf":
            raise TypeError(
                "y holds text, but the model is a regressor. Pass its target's numbers."
            )
        return target.astype(np.float64)
    distinct, place = np.unique(target, return_inverse=True)
    positions = {label: position for position, label in enumerate(classes)}
    if unknown := [label for label in distinct.tolist() if label not in positions]:
        raise ValueError(
            f"y holds {unknown[0]!r}, but the model's classes are {classes}. Give the labels as "
            "the model knows them, and leave out rows of other classes."
        )
    return np.array([positions[label] for label in distinct.tolist()], np.intp)[place]
