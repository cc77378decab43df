"""Reads the linear model that ends a stack: its coefficients, its intercept and its link."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from skshap_gpu._common import Floats, is_sklearn
from skshap_gpu._forest._links import (
    EXPIT,
    IDENTITY,
    Affine,
    Clip,
    Link,
    LinkKind,
    Normalize,
    logistic,
    trace,
)
from skshap_gpu._models._ensemble import Combiner
from skshap_gpu._models._foreign_calls import silenced
from skshap_gpu._models._unwrap import unwrap

_OTHER_LINEAR_MODELS = ("LinearSVC", "LinearSVR", "LinearDiscriminantAnalysis")
_SCALERS = ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler")
# A scaler's slope is measured over a step so long that its shift costs the slope no digits.
_LONG_STEP = 2.0**100
_REGRESSION_LINKS = (IDENTITY, Link(LinkKind.LOG))
_N_TRIAL_ROWS = 200
_TOLERANCE = 1e-6


def check_stack(stack: Any) -> None:
    """Raises ``TypeError`` unless the stack, fitted or not, is linear in its members' outputs."""
    name = type(stack).__name__
    if stack.passthrough:
        raise TypeError(
            f"{name} with passthrough=True cannot be explained: its final estimator also reads the "
            "columns of X, which no tree holds. Set passthrough=False."
        )
    if (final := getattr(stack, "final_estimator_", stack.final_estimator)) is None:
        return
    steps, model = unwrap(final)
    odd = [step for _, step in steps if not _is_scaler(step)] + [model] * (not _is_linear(model))
    if odd:
        raise TypeError(
            f"This {name} cannot be explained: its final estimator has to be one of scikit-learn's "
            f"linear models, after scalers at most, and {type(odd[0]).__name__} is neither. Use "
            "one such as RidgeCV or LogisticRegression, or explain the members one by one."
        )


def _is_scaler(step: Any) -> bool:
    return is_sklearn(step, *_SCALERS) and not getattr(step, "clip", False)


def _is_linear(model: Any) -> bool:
    modules = (base.__module__ for base in type(model).__mro__)
    is_listed = any(module.startswith("sklearn.linear_model.") for module in modules)
    # RANSAC is listed with the linear models, but wraps a model of any kind.
    return is_sklearn(model, *_OTHER_LINEAR_MODELS) or (
        is_listed and not is_sklearn(model, "RANSACRegressor")
    )


def linear_map(final: Any) -> tuple[Floats, Floats]:
    """Returns the coefficients as (inputs, outputs) and the intercept, with scalers folded in."""
    steps, model = unwrap(final)
    coefficients = model.coef_.toarray() if sparse.issparse(model.coef_) else model.coef_
    coefficients = np.array(coefficients, np.float64, ndmin=2).T
    intercept = np.zeros(coefficients.shape[1]) + np.ravel(model.intercept_)
    for _, scaler in reversed(steps):
        ends = np.outer([0, _LONG_STEP], np.ones(len(coefficients)))
        with silenced():
            shift, far = np.asarray(scaler.transform(ends))
        intercept = intercept + shift @ coefficients
        coefficients = ((far - shift) / _LONG_STEP)[:, None] * coefficients
    return coefficients, intercept


def read_final_estimator(final: Any, is_classifier: bool) -> Combiner:
    """Returns the linear model, with the link that gives its prediction on made-up inputs."""
    (coefficients, intercept), name = linear_map(final), type(unwrap(final)[1]).__name__
    if not (np.isfinite(coefficients).all() and np.isfinite(intercept).all()):
        raise ValueError(f"The coefficients of this stack's {name} are not finite. Train it again.")
    method = "predict_proba" if is_classifier else "predict"
    if not hasattr(final, method):
        return Combiner(coefficients, intercept, Link.other(f"{name}'s choice of a class"))
    # These inputs give raw outputs near zero, where every link differs from the others.
    wanted = np.random.default_rng(0).uniform(-2, 2, (_N_TRIAL_ROWS, len(intercept)))
    inputs = (wanted - intercept) @ np.linalg.pinv(coefficients, 1e-6)
    raw = inputs @ coefficients + intercept
    with silenced():
        theirs = np.asarray(getattr(final, method)(inputs), np.float64).reshape(len(raw), -1)
    theirs = theirs[:, -len(intercept) :]
    for link in _class_links(name, len(intercept)) if is_classifier else _REGRESSION_LINKS:
        assert link.stages is not None
        error = np.abs(trace(link.stages, raw)[-1] - theirs).max()
        if error <= _TOLERANCE * max(1, np.abs(theirs).max()):
            return Combiner(coefficients, intercept, link)
    raise ValueError(
        f"The coefficients of this stack's {name} do not reproduce its {method}, so the values "
        "would be wrong. Use one of scikit-learn's own linear models as the final estimator."
    )


def _class_links(name: str, n_outputs: int) -> Iterator[Link]:
    normalize = (Normalize(),) * (n_outputs > 1)
    if n_outputs == 1:
        yield from (logistic(), logistic(2.0))  # the second is a softmax of -x and x
    else:
        yield Link(LinkKind.SOFTMAX)
        yield Link.other(f"{name}'s normalized logistic", (EXPIT, *normalize), True)
    yield Link.other(f"{name}'s modified Huber", (Affine(0.5, 0.5), Clip(0, 1), *normalize), True)
