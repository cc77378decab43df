"""The supported wrappers, which are models made of other models, and how each blends its members.

To support another wrapper, write a function that returns its ``Blend``, and add an entry to
``_WRAPPERS``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from skshap_gpu._common import Floats, Indices, class_names
from skshap_gpu._forest._links import Link, LinkKind, Normalize, logistic
from skshap_gpu._forest._rules import Labels
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._unwrap import WEIGHTED_SUM, load_if_saved
from skshap_gpu._models._wrappers._added_links import calibrated_link, followed_by, inverse_link


@dataclass(frozen=True)
class Blend:
    """How a fitted wrapper combines its members into its prediction."""

    members: Sequence[Any]
    # "pool" averages the raw outputs, "mean" the predictions, and "vote" the predicted classes.
    # With "side by side", each member gives different outputs.
    # A "sum" is a mean whose weights are taken as they are, and a "stack" ends in a linear model.
    how: Literal["pool", "mean", "vote", "side by side", "sum", "stack"] = "mean"
    weights: Sequence[float] | None = None  # which need not add up to 1
    # Returns the link that replaces a member's link, given the member's position and ensemble.
    member_link: Callable[[int, Ensemble], Link] | None = None
    link: Callable[[Ensemble], Link] | None = None  # returns the link for the blended ensemble
    output_labels: Labels | None = None
    # The columns that each member sees, if the wrapper turns the table into an array.
    columns: Sequence[Indices] | None = None

    # The remaining fields serve ``check_blend``. ``method`` names the wrapper's method that
    # predicts, if it has one. Where a link hides the raw output, that method's result must equal
    # ``finish`` of the blend of the same method's results for ``predictors``, or else for the
    # members.
    method: str | None = "predict"
    predictors: Sequence[Any] | None = None
    finish: Callable[[Floats], Any] = np.asarray

    @property
    def shares(self) -> list[float]:
        weights = np.ones(len(self.members)) if self.weights is None else np.array(self.weights)
        return (weights / (1 if self.how == "sum" else weights.sum())).tolist()


def _calibrated(model: Any) -> Blend:
    folds = model.calibrated_classifiers_
    name = f"{type(model).__name__}'s {model.method} calibration"
    members = [fold.estimator for fold in folds]
    return Blend(
        members,
        member_link=lambda place, inner: calibrated_link(name, folds[place], inner),
        method="predict_proba",
        predictors=folds,
    )


def _threshold(model: Any) -> Blend:
    return Blend([getattr(model, "estimator_", model.estimator)], "pool", method="predict_proba")


def _transformed_target(model: Any) -> Blend:
    function = getattr(model.transformer_, "func", None)
    name = getattr(function, "__name__", type(model.transformer_).__name__)
    name = f"{type(model).__name__}'s inverse of {name}"
    return Blend(
        [model.regressor_],
        member_link=lambda _, inner: inverse_link(name, model.transformer_, inner),
        finish=model.transformer_.inverse_transform,
    )


def _several_targets(model: Any) -> Blend:
    return Blend(model.estimators_, "side by side")


def _several_classifiers(model: Any) -> Blend:
    labels = tuple(
        f"{target}_{label}"
        for target, classes in enumerate(model.classes_)
        for label in (classes[1:] if len(classes) == 2 else classes)
    )
    return Blend(model.estimators_, "side by side", output_labels=labels, method="predict_proba")


def _one_against_rest(model: Any) -> Blend:
    if len(model.estimators_) == 1:
        return Blend(model.estimators_, "pool", method="predict_proba")

    def finish(both_classes: Floats) -> Floats:
        shares = both_classes[:, 1::2]
        totals = 1 if model.multilabel_ else shares.sum(axis=1, keepdims=True)
        return shares / np.where(totals == 0, 1, totals)

    def normalized(inner: Ensemble) -> Link:
        return followed_by(
            f"{type(model).__name__}'s normalization", inner.link, (Normalize(keeps_zeros=True),)
        )

    link = None if model.multilabel_ else normalized
    return Blend(
        model.estimators_, "side by side", link=link, method="predict_proba", finish=finish
    )


def _voting(model: Any) -> Blend:
    weights = model.weights
    if weights is not None:
        weights = [w for (_, m), w in zip(model.estimators, weights, strict=True) if m != "drop"]
    return Blend(model.estimators_, weights=weights, method=_mean_method(model))


def _bagging(model: Any) -> Blend:
    columns, method = model.estimators_features_, _mean_method(model)
    return Blend(model.estimators_, columns=columns, method=method)


def _adaboost(model: Any) -> Blend:
    count = int(model.n_classes_)
    return Blend(
        model.estimators_,
        "vote",
        weights=model.estimator_weights_[: len(model.estimators_)],
        link=lambda _: logistic() if count == 2 else Link(LinkKind.SOFTMAX, 1 / max(count - 1, 1)),
        method="decision_function",
    )


def _stacking(model: Any) -> Blend:
    method = "decision_function" if hasattr(model, "classes_") else "predict"
    return Blend(model.estimators_, "stack", method=method)


def _weighted_sum(model: Any) -> Blend:
    return Blend(load_if_saved(model.models), "sum", list(model.weights), method=None)


def _mean_method(model: Any) -> str:
    return "predict_proba" if hasattr(model, "classes_") else "predict"


def _inner(parameter: str) -> Callable[[Any], list[Any]]:
    return lambda model: [getattr(model, parameter)]


def _tree_by_default(model: Any) -> list[Any]:
    from sklearn.tree import DecisionTreeClassifier

    return [DecisionTreeClassifier() if model.estimator is None else model.estimator]


def _named(model: Any) -> list[Any]:
    return [member for _, member in model.estimators if member != "drop"]


@dataclass(frozen=True)
class Wrapper:
    """What is known about one class of wrapper, before and after it is fitted."""

    blend: Callable[[Any], Blend]  # describes a fitted wrapper
    # Returns the models that the user gave the wrapper, which need not be fitted.
    given: Callable[[Any], Iterable[Any]] = _inner("estimator")  # noqa: RUF009
    makes_array: bool = False  # whether it turns the table into an array for its members


# Each key is the package that defines a class, and the name of the class.
_WRAPPERS = {
    "sklearn.CalibratedClassifierCV": Wrapper(_calibrated),
    "sklearn.FixedThresholdClassifier": Wrapper(_threshold),
    "sklearn.TunedThresholdClassifierCV": Wrapper(_threshold),
    "sklearn.TransformedTargetRegressor": Wrapper(_transformed_target, _inner("regressor")),
    "sklearn.MultiOutputRegressor": Wrapper(_several_targets),
    "sklearn.MultiOutputClassifier": Wrapper(_several_classifiers),
    "sklearn.OneVsRestClassifier": Wrapper(_one_against_rest),
    "sklearn.VotingRegressor": Wrapper(_voting, _named),
    "sklearn.VotingClassifier": Wrapper(_voting, _named),
    "sklearn.BaggingRegressor": Wrapper(_bagging, _tree_by_default, makes_array=True),
    "sklearn.BaggingClassifier": Wrapper(_bagging, _tree_by_default, makes_array=True),
    "sklearn.AdaBoostClassifier": Wrapper(_adaboost, _tree_by_default, makes_array=True),
    "sklearn.StackingRegressor": Wrapper(_stacking, _named),
    "sklearn.StackingClassifier": Wrapper(_stacking, _named),
    WEIGHTED_SUM: Wrapper(_weighted_sum, lambda model: model.models),
    "econml.MultiOutputGRF": Wrapper(
        lambda model: Blend(model.estimators_, "side by side", method=None)
    ),
    "lightgbm.CVBooster": Wrapper(
        lambda folds: Blend(folds.boosters, "pool", method=None), lambda f: f.boosters
    ),
    "builtins.list": Wrapper(lambda models: Blend(models, "pool", method=None), list),
    "builtins.tuple": Wrapper(lambda models: Blend(models, "pool", method=None), list),
}


def wrapper_of(model: Any) -> Wrapper | None:
    return next(filter(None, map(_WRAPPERS.get, class_names(model))), None)


def is_subclass_of_wrapper(model: Any) -> bool:
    return class_names(model)[0] not in _WRAPPERS
