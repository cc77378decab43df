"""The loss that a regressor was trained with, as each library states it.

A loss is known by its slope, which is all that a custom objective gives.
"""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from skshap_gpu._common import Floats, is_sklearn
from skshap_gpu._forest._links import IDENTITY, LinkKind
from skshap_gpu._models._ensemble import Ensemble, FittedModel
from skshap_gpu._models._readers import supported_library
from skshap_gpu._models._unwrap import unwrap

# Takes targets and predictions of one shape, and returns the loss's slope in the predictions.
Slope = Callable[[Floats, Floats], Floats]
Rescaling = Callable[[Floats], Floats]

# By the link that undoes it, what a library does to the target before it trains.
_RESCALINGS: dict[LinkKind, Rescaling] = {
    LinkKind.SQUARE_ROOT: lambda y: np.sign(y) * np.sqrt(np.abs(y)),
    LinkKind.LOG1P: np.log1p,
}


def _squared(y: Floats, at: Floats) -> Floats:
    return 2 * (at - y)


def _absolute(y: Floats, at: Floats) -> Floats:
    return np.sign(at - y)


def _pinball(level: float, y: Floats, at: Floats) -> Floats:
    return np.heaviside(at - y, 0.5) - level


def _expectile(level: float, y: Floats, at: Floats) -> Floats:
    return 2 * np.where(y > at, level, 1 - level) * (at - y)


def _huber(reach: float, y: Floats, at: Floats) -> Floats:
    return np.clip(at - y, -reach, reach)


def _pseudo_huber(reach: float, y: Floats, at: Floats) -> Floats:
    return (at - y) / np.hypot(1, (at - y) / reach)


def _fair(reach: float, y: Floats, at: Floats) -> Floats:
    return reach * (at - y) / (np.abs(at - y) + reach)


def _power(exponent: float, y: Floats, at: Floats) -> Floats:
    return exponent * np.sign(at - y) * np.abs(at - y) ** (exponent - 1)


def _percentage(y: Floats, at: Floats) -> Floats:
    return np.sign(at - y) / np.maximum(np.abs(y), 1)


def _squared_log(y: Floats, at: Floats) -> Floats:
    at = np.maximum(at, -1 + 1e-6)  # as XGBoost does
    return 2 * (np.log1p(at) - np.log1p(y)) / (1 + at)


def _deviance(power: float, y: Floats, at: Floats) -> Floats:
    """Of Tweedie's family, in which Poisson's power is 1 and gamma's is 2."""
    return 2 * (at - y) / at**power


def _by_objective(gradient: Callable[[Floats, Floats], Any]) -> Slope:
    """A user's function takes flat arrays, and may write to them."""
    return lambda y, at: np.reshape(gradient(y.flatten(), at.flatten()), y.shape)


def _of_lightgbm(model: Any) -> Slope | None:
    if callable(model.objective):
        return _by_objective(lambda y, at: _custom_lightgbm(model.objective, y, at))
    saved = dict(re.findall(r"^\[(\w+): (.*)\]$", model.booster_.model_to_string(1), re.MULTILINE))
    known: dict[str, Slope | None] = {
        **dict.fromkeys(("regression", "poisson", "binary", "cross_entropy")),
        "cross_entropy_lambda": None,
        "regression_l1": _absolute,
        "mape": _percentage,
        "quantile": partial(_pinball, float(saved["alpha"])),
        "huber": partial(_huber, float(saved["alpha"])),
        "fair": partial(_fair, float(saved["fair_c"])),
        "gamma": partial(_deviance, 2),
        "tweedie": partial(_deviance, float(saved["tweedie_variance_power"])),
    }
    return _look_up(known, saved["objective"])


def _custom_lightgbm(objective: Any, y: Floats, at: Floats) -> Any:
    # LightGBM gives weights, and then groups, to a function that has parameters for them.
    count = len(inspect.signature(objective).parameters)
    return objective(*(y, at, np.ones(len(y)), None)[:count])[0]


def _of_xgboost(model: Any) -> Slope | None:
    if callable(model.objective):
        return _by_objective(lambda y, at: model.objective(y, at)[0])
    objective = json.loads(model.get_booster().save_config())["learner"]["objective"]
    name = objective.pop("name")
    settings = {key: text for part in objective.values() for key, text in part.items()}

    def number(key: str) -> float:
        return float(settings.get(key, "nan").strip("[]()"))

    known: dict[str, Slope | None] = {
        **dict.fromkeys(("reg:squarederror", "count:poisson", "reg:logistic", "binary:logistic")),
        "reg:absoluteerror": _absolute,
        "reg:squaredlog1perror": None,
        "reg:squaredlogerror": _squared_log,
        "reg:quantileerror": partial(_pinball, number("quantile_alpha")),
        "reg:expectileerror": partial(_expectile, number("expectile_alpha")),
        "reg:pseudohubererror": partial(_pseudo_huber, number("huber_slope")),
        "reg:gamma": partial(_deviance, 2),
        "reg:tweedie": partial(_deviance, number("tweedie_variance_power")),
    }
    return _look_up(known, name)


def _of_catboost(model: Any) -> Slope | None:
    if derivatives := getattr(model.get_params().get("loss_function"), "calc_ders_range", None):
        return _by_objective(lambda y, at: -np.array(derivatives(at, y, None))[:, 0])
    name, _, listed = model.get_all_params()["loss_function"].partition(":")
    settings = dict(setting.split("=") for setting in listed.split(";") if setting)
    level = float(settings.get("alpha", 0.5))
    known: dict[str, Slope | None] = {
        **dict.fromkeys(("RMSE", "Poisson", "Logloss", "CrossEntropy")),
        "MAE": _absolute,
        "MAPE": _percentage,
        "LogCosh": lambda y, at: np.tanh(at - y),
        "LogLinQuantile": lambda y, at: _pinball(level, y, np.exp(at)) * np.exp(at),
        "Quantile": partial(_pinball, level),
        "Expectile": partial(_expectile, level),
        "Huber": partial(_huber, float(settings.get("delta", "nan"))),
        "Lq": partial(_power, float(settings.get("q", "nan"))),
        "Tweedie": partial(_deviance, float(settings.get("variance_power", "nan"))),
    }
    return _look_up(known, name)


def _of_scikit_learn(model: Any) -> Slope | None:
    if not hasattr(model, "loss"):  # a tree or a forest
        criteria: dict[str, Slope] = {"absolute_error": _absolute, "poisson": partial(_deviance, 1)}
        return criteria.get(model.criterion)
    level = model.alpha if hasattr(model, "alpha") else model.quantile
    if model.loss == "huber":  # whose reach the last round set, and no public attribute holds
        return partial(_huber, float(model._loss.closs.delta))
    known: dict[str, Slope | None] = {
        **dict.fromkeys(("squared_error", "poisson")),
        "absolute_error": _absolute,
        "quantile": partial(_pinball, level),
        "gamma": partial(_deviance, 2),
    }
    return _look_up(known, model.loss)


def _look_up(known: dict[str, Slope | None], name: Any) -> Slope | None:
    if name not in known:
        raise ValueError(
            f"ShapSelector goes by the model's own loss on each row, and cannot work out {name!r}. "
            "Select with an objective for regression, such as the squared error."
        )
    return known[name]


_READERS: dict[str, Callable[[Any], Slope | None]] = {
    "lightgbm": _of_lightgbm,
    "gpboost": _of_lightgbm,  # which it is a fork of
    "xgboost": _of_xgboost,
    "catboost": _of_catboost,
    "sklearn": _of_scikit_learn,
}


def find_slope(model: FittedModel) -> Slope | None:
    """Returns None for the usual loss of the model's link, and for a classifier.

    Members with losses of their own are scored by the mean of those.
    """
    if model.classes is not None:
        return None
    slopes = [
        _READERS.get(supported_library(each).package, lambda _: None)(each)
        for each in _tree_models(model)
    ]
    if not any(slopes):
        return None
    return lambda y, at: reduce(np.add, ((s or _squared)(y, at) for s in slopes)) / len(slopes)


def _tree_models(model: FittedModel) -> Iterator[Any]:
    if not model.parts:
        yield unwrap(model.estimator)[1]
    for part in model.parts:
        yield from _tree_models(part)


def as_trained(model: FittedModel) -> tuple[Ensemble, Rescaling]:
    """A model of a transformed target has its loss in those units. Returns the ensemble that
    predicts in them, and the function that takes a target there."""
    whole = model.ensemble
    (term, *others), link = whole.terms, whole.link
    steps: list[Rescaling] = []
    while not others and len(model.parts) == 1:
        wrapper = unwrap(model.estimator)[1]
        # The part of a pipeline or a search may be that same wrapper.
        is_inner = unwrap(model.parts[0].estimator)[1] is not wrapper
        if is_inner and is_sklearn(wrapper, "TransformedTargetRegressor"):
            steps.append(partial(_transformed, wrapper.transformer_))
            link = model.parts[0].ensemble.link
        model = model.parts[0]
    if not others and link.kind in _RESCALINGS:
        steps.append(_RESCALINGS[link.kind])
        link = IDENTITY
    terms = (replace(term, link=link), *others) if steps else (term, *others)
    return replace(whole, terms=terms), lambda y: reduce(lambda v, step: step(v), steps, y)


def _transformed(transformer: Any, y: Floats) -> Floats:
    return np.asarray(transformer.transform(y[:, None].copy()), np.float64).ravel()
