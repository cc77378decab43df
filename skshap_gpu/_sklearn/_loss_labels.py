"""The labels that ``loss_values`` is given, as the loss takes them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import RegressorMixin

from skshap_gpu._forest import PROBABILITY
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._wrappers._support import tree_models
from skshap_gpu._sklearn._training._targets import as_target


def loss_classes(ensemble: Ensemble, estimator: Any, classes: Any) -> list[Any] | None:
    """None for a regressor. A booster's classes are their positions."""
    is_regressor = classes is None and (
        not ensemble.gives_probabilities
        or any(isinstance(m, RegressorMixin) for m in tree_models(estimator))
    )
    names = {term.link.name for term in ensemble.terms}
    is_one_target = ensemble.n_outputs == 1 or not (
        is_regressor
        or names & {"logistic per class", "logistic per target"}
        or any(len(term.outputs) < ensemble.n_outputs for term in ensemble.terms)
        or (classes is not None and np.ndim(classes[0]))
        or (names == {PROBABILITY.name} and getattr(estimator, "multilabel_", False))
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


def loss_labels(y: Any, n_rows: int, classes: list[Any] | None) -> NDArray[Any]:
    """Numbers for a regressor, and otherwise positions among ``classes``."""
    if y is None:
        raise ValueError("loss_values needs y, with a label for each row of X.")
    target = as_target(y, n_rows)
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
