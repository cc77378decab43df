"""Finds the first steps of a pipeline that make no use of y, so that folds can keep them as fitted.

Such a step cannot leak a label. Fitted again, it could give its columns another meaning, as PCA's
axes turn, a vocabulary shifts, and a column that is constant in a fold is dropped.
"""

from __future__ import annotations

import copy
import hashlib
import pickle
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator

from skshap_gpu._common import is_sklearn
from skshap_gpu._models._pipelines._steps import Steps, is_skipped, private_copy
from skshap_gpu._models._unwrap import layers
from skshap_gpu._training._estimators import fresh_copy, spread_seed
from skshap_gpu._training._train import TrainingSet, divide_params


class KeptStep(FrozenEstimator):
    """A step of the model of all the rows, inside a fold's pipeline. It may have no fitted
    attributes, which ``FrozenEstimator`` would refuse."""

    def fit(self, X: Any, y: Any = None) -> KeptStep:
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_clone__(self) -> KeptStep:
        """Folds run on several threads, and a step may write to itself as it transforms."""
        return KeptStep(copy.deepcopy(self.estimator))


def find_steps_to_keep(estimator: Any, trained: Any, training: TrainingSet) -> Steps:
    """Returns the leading steps of ``trained`` whose output stays the same when y is shuffled."""
    if not is_sklearn(estimator, "Pipeline") or training.target is None:
        return []
    # An argument of a step's fit, such as a weight, could carry the labels too.
    if divide_params(estimator, training.fit_params)[0]:
        return []
    fitted = next(layer for layer in layers(trained) if is_sklearn(layer, "Pipeline"))
    shuffled = np.random.default_rng(0).permutation(training.target)
    X, kept = private_copy(training.table), []
    for (name, step), (_, done) in zip(estimator.steps[:-1], fitted.steps, strict=False):
        if hasattr(step, "fit_resample"):
            break
        if not is_skipped(step):
            try:
                digest = _digest(_made_by(step, X, shuffled))
                X = _made_by(step, X, training.target)
                if digest != _digest(X):
                    break
            except Exception:  # a step that fails the trial is fitted again, which is always safe
                break
        kept.append((name, done if is_skipped(step) else KeptStep(done)))
    return kept


def with_kept_steps(estimator: Any, kept: Steps) -> Any:
    if not kept:
        return estimator
    pipeline = copy.copy(estimator)
    pipeline.steps = [*kept, *estimator.steps[len(kept) :]]
    return pipeline


def _made_by(step: Any, X: Any, y: Any) -> Any:
    """This calls ``transform``, as a fold will. A target encoder's ``fit_transform`` hides y."""
    step = fresh_copy(step)
    spread_seed(step, 0)
    step.fit(copy.deepcopy(X), y.copy())
    return step.transform(copy.deepcopy(X))


def _digest(made: Any) -> bytes:
    return hashlib.sha256(pickle.dumps(made)).digest()
