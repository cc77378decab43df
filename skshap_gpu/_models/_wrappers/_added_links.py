"""The links that wrappers put after a member's own: calibrators, target transforms and the like."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.metaestimators import available_if

from skshap_gpu._common import Floats
from skshap_gpu._forest._links import (
    EXPIT,
    LOG,
    LOGIT,
    SOFTMAX,
    Affine,
    Clip,
    Inverse,
    Link,
    Normalize,
    Polyline,
    Stages,
    trace,
)
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._foreign_calls import silenced

_N_TRIAL_ROWS = 200
_TOLERANCE = 1e-5
_ADDED_BEFORE_LOG = 1e-12  # by the first versions of temperature scaling


def followed_by(name: str, inner: Link, stages: Stages) -> Link:
    return Link.other(name, _after(inner, stages), ends_in_probability=inner.gives_probabilities)


def inverse_link(name: str, transformer: Any, inner: Ensemble) -> Link:
    if inner.n_outputs > 1:  # the transformer may mix the targets
        return Link.other(f"{name}, for several targets")
    return Link.other(name, _after(inner.link, (Inverse(copy.deepcopy(transformer)),)))


def _after(inner: Link, stages: Stages) -> Stages | None:
    return None if inner.stages is None else inner.stages + stages


def calibrated_link(name: str, fold: Any, inner: Ensemble) -> Link:
    """Returns the link from a member's raw output to one fold's calibrated probabilities.

    A calibrator's input may be a margin, a probability or a logit, depending on the member and on
    scikit-learn's version. So each candidate link is compared with the fold itself, on made-up raw
    outputs, and the best one is kept if it agrees.
    """
    to_probability = inner.link.stages
    if to_probability is None or not inner.link.gives_probabilities:
        # A member that has a decision function needs no probabilities.
        if len(inner.terms) > 1 or not hasattr(fold.estimator, "decision_function"):
            return Link.other(name, ends_in_probability=True)
        to_probability = (EXPIT,)
    raw = _trial_outputs(inner.n_outputs, are_shares=not to_probability)
    # XGBoost's probabilities are float32, and scikit-learn clips them according to their type.
    dtype = np.float32 if all(member.sums_in_float32 for member in inner.members) else np.float64
    trial = copy.copy(fold)
    trial.estimator = _GivenOutputs(fold.estimator, to_probability, dtype)
    with silenced():
        theirs = trial.predict_proba(raw)
    theirs = theirs[:, 1:] if theirs.shape[1] == 2 else theirs

    def errors(stages: Stages) -> Floats:
        return np.nan_to_num(np.abs(trace(stages, raw)[-1] - theirs), nan=1)

    best = None
    if theirs.shape == raw.shape:  # the shapes differ if the fold has not seen every class
        inputs = list(_calibrator_inputs(to_probability, float(np.finfo(dtype).eps)))
        candidates = [first + last for first in inputs for last in _calibrators(fold, raw.shape[1])]
        best = min(candidates, key=lambda stages: errors(stages).mean(), default=None)
    # Rounding may put a few rows on the other side of an isotonic step.
    agrees = best is not None and np.quantile(errors(best), 0.97) < _TOLERANCE
    return Link.other(name, best if agrees else None, ends_in_probability=True)


def _trial_outputs(n_outputs: int, are_shares: bool) -> Floats:
    rng = np.random.default_rng(0)
    raw = rng.uniform(-4, 4, (_N_TRIAL_ROWS, n_outputs))
    raw[:20] = np.where(np.arange(20)[:, None] % (n_outputs + 1) == np.arange(n_outputs), 50, -50)
    return trace(SOFTMAX if n_outputs > 1 else (EXPIT,), raw)[-1] if are_shares else raw


def _calibrator_inputs(to_probability: Stages, eps: float) -> Iterator[Stages]:
    yield ()
    yield to_probability
    for least in (eps, _ADDED_BEFORE_LOG):
        if to_probability[-1:] == (EXPIT,):  # a probability near 1 would lose the logit's digits
            yield (
                *to_probability[:-1],
                Clip(scipy.special.logit(least), -scipy.special.logit(least)),
            )
        else:
            yield (*to_probability, Clip(least, 1 - least), LOGIT)
    yield (*to_probability, Clip(eps, 1 - eps), LOG)
    # A forest's probabilities are either zero or far above this constant, so a clip gives the same
    # values as the addition, and has a gentler slope at zero.
    lifted = Affine(1.0, _ADDED_BEFORE_LOG) if to_probability else Clip(_ADDED_BEFORE_LOG, 2.0)
    yield (*to_probability, lifted, LOG)


def _calibrators(fold: Any, n_outputs: int) -> Iterator[Stages]:
    parts, normalize = fold.calibrators, (Normalize(),) * (n_outputs > 1)
    if fold.method == "sigmoid":
        scale, shift = -np.array([(part.a_, part.b_) for part in parts], np.float64).T
        yield (Affine(scale, shift), EXPIT, *normalize)
    elif fold.method == "isotonic":
        corners = [np.array([p.X_thresholds_, p.y_thresholds_], np.float64) for p in parts]
        yield (Polyline(tuple((xs, ys) for xs, ys in corners)), *normalize)
    elif fold.method == "temperature" and n_outputs > 1:
        yield (Affine(float(parts[0].beta_)), *SOFTMAX)
    elif fold.method == "temperature":  # the two classes' logits are 0 and x, or -x and x
        yield from ((Affine(times * float(parts[0].beta_)), EXPIT) for times in (1, 2))


class _GivenOutputs(ClassifierMixin, BaseEstimator):
    """A stand-in for ``model`` that takes raw outputs as its X, and predicts from those."""

    def __init__(self, model: Any, to_probability: Stages, dtype: Any) -> None:
        self.model, self.to_probability, self.dtype = model, to_probability, dtype
        self.classes_ = model.classes_

    @available_if(lambda self: hasattr(self.model, "decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, X: Floats) -> Floats:
        return (X[:, 0] if X.shape[1] == 1 else X).astype(self.dtype)

    def predict_proba(self, X: Floats) -> Floats:
        shares = trace(self.to_probability, X)[-1]
        return (np.hstack([1 - shares, shares]) if X.shape[1] == 1 else shares).astype(self.dtype)
