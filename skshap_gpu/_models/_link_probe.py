"""The check that the trees, through their links, give the user's own prediction.

Readers check raw outputs only. A link is known from a name, and a subclass may do more after it.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from skshap_gpu._basics._warnings import warn
from skshap_gpu._forest import Floats
from skshap_gpu._inputs import Table, as_table
from skshap_gpu._models._classes import package_of
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._features import stated_columns
from skshap_gpu._models._pipelines._steps import private_copy
from skshap_gpu._models._pipelines._unwrap import layers, unwrap
from skshap_gpu._models._readers import library_of, may_skip_trees, may_sort_outputs
from skshap_gpu._models._readers._agreement import find_difference
from skshap_gpu._models._wrappers._kinds import is_collection
from skshap_gpu._models._wrappers._probe import by_output, made_up_rows
from skshap_gpu._models._wrappers._support import tree_models

Units = Literal["probability", "response"]

_N_ROWS = 128
_TOLERANCE = 1e-4  # of the largest prediction
_RAW_ROUNDING = 1e-5  # of the largest raw output; libraries may add their trees in float32
_N_NUDGES = 8
_KNOWN_PACKAGES = {"sklearn", "imblearn", "xgboost", "lightgbm", "catboost", "pyspark"}


@dataclass(frozen=True)
class Predictor:
    """A user's object with what was read from it, and the same for the models inside it."""

    estimator: Any
    ensemble: Ensemble
    inner: tuple[Predictor, ...] = ()


def check_predictions(predictor: Predictor, table: Table | None, units: Units) -> None:
    """Raises ``ValueError`` if the outermost object that can predict disagrees with its trees."""
    estimator = predictor.estimator
    if is_collection(estimator):
        for member in predictor.inner:
            check_predictions(member, table, units)
        return
    has_shares = units == "probability" and hasattr(estimator, "predict_proba")
    method = "predict_proba" if has_shares else "predict"
    is_own = any(_has_own(layer, method) for layer in layers(estimator))
    has_stages = all(term.link.stages is not None for term in predictor.ensemble.terms)
    if has_stages and _can_predict(estimator):
        for rows in _rows_to_try(predictor.ensemble, table, is_own):
            if _compare(predictor, method, rows, units):
                return
    if is_own:
        warn(
            f"This {type(estimator).__name__} has a {method} of its own, which could not be run to "
            "check that the values add up to it. Pass a few rows that it takes to fit, or compare "
            "the sums yourself."
        )
    for member in predictor.inner:
        check_predictions(member, None, units)


def _has_own(model: Any, method: str) -> bool:
    """Whether the method comes from elsewhere than a library whose ways are known."""
    owner = next((base for base in type(model).__mro__ if method in vars(base)), None)
    is_foreign = owner is not None and package_of(owner) not in _KNOWN_PACKAGES
    return is_foreign or method in getattr(model, "__dict__", ())


def _can_predict(estimator: Any) -> bool:
    """Spark's models take no table. Of a model that skips trees, its reader has warned."""
    return not any(library_of(m) == "pyspark" or may_skip_trees(m) for m in tree_models(estimator))


def _rows_to_try(ensemble: Ensemble, table: Table | None, tries_steps: bool) -> Iterator[Table]:
    """The model's library may take fewer kinds of table than we do, so there are several."""
    made_up = made_up_rows(ensemble)
    # Where we read labels, a library that is given another kind of frame may read codes.
    has_labels = any(member.rules.labels for member in ensemble.members)
    if made_up is not None and has_labels:
        yield made_up
    if table is not None and table.n_rows:
        spaced = np.linspace(0, table.n_rows - 1, min(table.n_rows, _N_ROWS)).astype(np.int64)
        yield table.take(spaced).on_host()
    if made_up is not None:
        yield made_up
    elif tries_steps and (columns := stated_columns(ensemble)) is not None:
        numbers = np.random.default_rng(0).normal(size=(_N_ROWS, columns.n_columns))
        pandas = sys.modules.get("pandas") if columns.names else None
        yield as_table(
            pandas.DataFrame(numbers, columns=list(columns.names or ())) if pandas else numbers
        )


def _compare(predictor: Predictor, method: str, rows: Table, units: Units) -> bool:
    """False if these rows give nothing to compare."""
    estimator, ensemble = predictor.estimator, predictor.ensemble
    theirs = None
    # The user's code and each library have error types of their own.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), suppress(Exception):
        raw = list(ensemble.raw_by_term(rows))
        theirs = by_output(_predict(estimator, method, rows, units), ensemble.n_outputs)
    if theirs is None or len(theirs) != rows.n_rows:
        return False
    ours = ensemble.through_links(raw)
    if method == "predict" and ensemble.link.name == "softmax" and theirs.shape[1] == 1:
        return False  # it gives the class
    if ensemble.n_outputs > 1 and any(map(may_sort_outputs, tree_models(estimator))):
        ours, theirs = np.sort(ours), np.sort(theirs)
    tolerance = _tolerance(ensemble, raw, ours)
    if (difference := find_difference(ours, theirs, tolerance)) is None:
        return True
    if ours.shape == theirs.shape and any(t.link.ends_in_probability for t in ensemble.terms):
        # A calibrator may be given float32 probabilities, which keep few digits near 1.
        is_wrong = (np.abs(ours - theirs) > tolerance).any(axis=1)
        if is_wrong.mean() < 0.25:
            return True
    raise ValueError(
        f'The trees of this {type(estimator).__name__}, through the link "{ensemble.link.name}", '
        f"do not reproduce its {method} (on a test row, they give {difference}), so values in "
        f"those units would be wrong. {_cause_and_remedy(estimator, ensemble, method)}"
    )


def _predict(estimator: Any, method: str, rows: Table, units: Units) -> Any:
    X, model = private_copy(rows), unwrap(estimator)[1]
    library = library_of(model)
    if library == "catboost" and (units, method) == ("probability", "predict"):
        return estimator.predict(X, prediction_type="Probability")
    if library == "xgboost" and not hasattr(model, "get_booster"):
        matrix = sys.modules["xgboost"].DMatrix(X, enable_categorical=True, nthread=1)
        return estimator.predict(matrix, validate_features=False)
    return getattr(estimator, method)(X)


def _tolerance(ensemble: Ensemble, raw: list[Floats], predicted: Floats) -> Floats:
    """For each prediction. Where a link is steep, rounding in the raw output moves it far."""
    rng, moved = np.random.default_rng(0), np.zeros_like(predicted)
    bases = [max(np.abs(m.forest.base).max() for m in term.members) for term in ensemble.terms]
    steps = [_RAW_ROUNDING * (np.abs(own).max() + b) for own, b in zip(raw, bases, strict=True)]
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for _ in range(_N_NUDGES // 2):
            nudges = [s * rng.choice([-1, 1], own.shape) for own, s in zip(raw, steps, strict=True)]
            for sign in (-1, 1):
                nudged = [own + sign * nudge for own, nudge in zip(raw, nudges, strict=True)]
                with suppress(ValueError):  # a target's transform may refuse what is out of range
                    moved = np.fmax(moved, np.abs(ensemble.through_links(nudged) - predicted))
    largest = np.abs(predicted[np.isfinite(predicted)]).max(initial=0)
    return 2 * np.nan_to_num(moved, posinf=0) + _TOLERANCE * largest


def _cause_and_remedy(estimator: Any, ensemble: Ensemble, method: str) -> str:
    model = unwrap(estimator)[1]
    if library_of(model) == "catboost" and type(model).__name__ == "CatBoost":
        linked = (
            'set model_output="probability"'
            if ensemble.gives_probabilities
            else ("pass catboost.to_regressor(model), whose predict applies the link")
        )
        return f'A plain CatBoost predicts its raw output. Set model_output="raw", or {linked}.'
    remedy = (
        "Explain its members one by one"
        if ensemble.why_no_raw_output
        else 'Explain the sum of its trees, with model_output="raw"'
    )
    if method == "predict":
        remedy += ", or put a transform of the target in a TransformedTargetRegressor"
    return f"Its class, or that of a model inside it, predicts in a way of its own. {remedy}."
